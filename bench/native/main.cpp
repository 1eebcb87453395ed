// Microbenchmarks of the engine. They need no Node, so they also run on a box that has only PyTorch.
#include <ATen/core/grad_mode.h>

#include <cstdio>
#include <fstream>

#include "bench/native/bench.h"
#include "native/device.h"
#include "native/engine_thread.h"

namespace cohort::bench {
namespace {

constexpr char kUsage[] = "usage: native_bench [cpu|cuda|cuda:N|mps] [float32|bfloat16] [JSON_FILE] [NAME_PART]";

ModelSpec specFor(at::Device device) {
  ModelSpec spec;
  if (device.is_cuda()) {
    spec.vocabulary = 151936, spec.width = 2048;
    spec.layers.assign(28, {AttentionSpec{16, 8, 128, true}, MlpSpec{6144}});
  } else {
    spec.vocabulary = 49152, spec.width = 576;
    spec.layers.assign(30, {AttentionSpec{9, 3, 64}, MlpSpec{1536}});
  }
  spec.context = 4096, spec.tiedHead = true;
  const float pairs = attentionOf(spec.layers).headSize / 2;
  for (int pair = 0; pair < pairs; ++pair) spec.frequencies.push_back(std::pow(1e6f, -pair / pairs));
  return spec;
}

/// A row's speed against whichever limit bounds it: compute or memory bandwidth.
struct Rating {
  double rate, share;
  const char* unit;

  Rating(const Row& row, const Limits& limits) {
    const double flopLimit = row.isAgainstLargeGemm ? limits.largeGemmFlops : limits.flops;
    const double arithmetic = row.work.flops / flopLimit;
    const double memory = row.work.bytes / (row.work.writes ? limits.updates : limits.reads);
    rate = (arithmetic > memory ? row.work.flops : row.work.bytes) / row.seconds / 1e9;
    share = std::max(arithmetic, memory) / row.seconds;
    unit = arithmetic > memory ? "GFLOP/s" : "GB/s";
  }
};

void printTable(const Bench& bench, const Limits& limits) {
  std::printf("Limits: %.0f GFLOP/s (best large GEMM %.0f), %.1f GB/s reading, %.1f GB/s reading and writing\n\n",
              limits.flops / 1e9, limits.largeGemmFlops / 1e9, limits.reads / 1e9, limits.updates / 1e9);
  std::printf("| %-44s | %15s | %14s | %8s |\n|---|--:|--:|--:|\n", "Work", "Speed", "Times libtorch", "Of limit");
  for (const Row& row : bench.rows) {
    const Rating rating(row, limits);
    char ratio[16] = "";
    if (row.portableSeconds) std::snprintf(ratio, sizeof ratio, "%.1f", *row.portableSeconds / row.seconds);
    std::printf("| %-44s | %7.1f %-7s | %14s | %7.0f%% |\n", row.name.c_str(), rating.rate, rating.unit, ratio,
                100 * rating.share);
  }
  std::printf(
      "\nOn a CPU, whole steps and updates are set beside this engine on its portable kernels. An update's limit\n"
      "is the best large GEMM. Collectives are libtorch's own.\n");
}

void writeJson(const Bench& bench, const Limits& limits, std::ostream& out) {
  out << R"({"kernels":")" << bench.tuned->describe() << R"(","threads":)" << at::get_num_threads()
      << R"(,"limits":{"flops":)" << limits.flops << R"(,"largeGemmFlops":)" << limits.largeGemmFlops
      << R"(,"readBytesPerSecond":)" << limits.reads << R"(,"updateBytesPerSecond":)" << limits.updates
      << R"(},"rows":[)";
  for (const Row& row : bench.rows) {
    const Rating rating(row, limits);
    out << (&row == bench.rows.data() ? "" : ",") << R"({"name":")" << row.name << R"(","seconds":)" << row.seconds
        << R"(,"rate":)" << rating.rate << R"(,"unit":")" << rating.unit << R"(","shareOfLimit":)" << rating.share
        << R"(,"timesLibtorch":)" << (row.portableSeconds ? c10::str(*row.portableSeconds / row.seconds) : "null")
        << "}";
  }
  out << "]}\n";
}

/// Returns false if any benchmark failed.
bool run(const std::string& deviceName, const std::string& dtype, const std::string& jsonFile,
         const std::string& only) {
  require(dtype == "float32" || dtype == "bfloat16", kUsage);
  std::ofstream json(jsonFile);
  require(jsonFile.empty() || json.good(), "the JSON file cannot be written");
  prepareComputeThreads(0);
  const at::NoGradGuard noGrad;
  Placement placement;
  placement.device = useDevice(deviceName);
  placement.dtype = dtype == "float32" ? at::kFloat : at::kBFloat16;
  Bench bench{placement, specFor(placement.device), kernelsFor(placement.device), std::make_shared<Kernels>(), only};
  std::printf("%s, %s, %d threads, kernels: %s\n", deviceName.c_str(), dtype.c_str(), at::get_num_threads(),
              bench.tuned->describe().c_str());
  std::fflush(stdout);

  const Limits before = measureLimits(bench);
  bool isWhole = true;
  for (const auto measure : {measureGemms, measureAttention, measureRowKernels, measureBlocks, measureCollectives,
                             measureDecode, measureUpdate}) {
    // GPU time is expensive, so one failure must not lose the other results.
    try {
      measure(bench);
    } catch (const c10::Error& error) {
      std::fprintf(stderr, "Some rows are left out: %s\n", error.what_without_backtrace());
      isWhole = false;
    }
  }
  require(!bench.rows.empty(), "no benchmark has that in its name");
  // A shared machine's speed drifts, and a limit measured too low would inflate every row's share.
  const Limits after = measureLimits(bench);
  Limits limits;
  for (const auto limit : {&Limits::flops, &Limits::largeGemmFlops, &Limits::reads, &Limits::updates}) {
    limits.*limit = std::max(before.*limit, after.*limit);
  }
  printTable(bench, limits);
  writeJson(bench, limits, json);
  return isWhole;
}

}  // namespace
}  // namespace cohort::bench

int main(int argc, char** argv) {
  const auto argument = [&](int index, const char* fallback) { return index < argc ? argv[index] : fallback; };
  try {
    return !cohort::bench::run(argument(1, "cpu"), argument(2, "float32"), argument(3, ""), argument(4, ""));
  } catch (const std::invalid_argument& mistake) {
    std::fprintf(stderr, "%s\n", mistake.what());
    return 2;
  }
}
