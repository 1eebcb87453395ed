// Decode and training speed of the tuned kernels beside the portable ones, on a model with random weights.
#include <ATen/core/grad_mode.h>

#include <chrono>
#include <cmath>
#include <cstdio>

#include "native/device.h"
#include "native/engine_thread.h"

namespace cohort {
namespace {

struct Workload {
  int64_t layers, vocabulary, prompts, rowsPerPrompt, promptTokens, completionTokens;
};

// The layers are those of Qwen2.5-0.5B. A GPU gets all of that model.
constexpr Workload kForGpu{24, 151936, 4, 8, 256, 64}, kForOthers{2, 8192, 2, 4, 32, 16};

ModelSpec specOf(const Workload& work) {
  ModelSpec spec;
  spec.vocabulary = work.vocabulary, spec.layers = work.layers, spec.context = 4096;
  spec.width = 896, spec.mlpWidth = 4864, spec.heads = 14, spec.keyHeads = 2, spec.headSize = 64;
  spec.qkvBias = spec.tiedHead = true;
  for (int pair = 0; pair < 32; ++pair) spec.frequencies.push_back(std::pow(1e6f, -pair / 32.0f));
  return spec;
}

Batch sample(Engine& engine, const Workload& work) {
  Batch batch;
  batch.offsets = batch.promptOffsets = {0};
  std::vector<SampleRequest> requests(work.prompts);
  for (int64_t id = 0; id < work.prompts; ++id) {
    SampleRequest& request = requests[id];
    request.id = id, request.key = {id}, request.members = {0, work.rowsPerPrompt};
    request.maxTokens = work.completionTokens;
    request.prompt = toVector<int32_t>(at::randint(work.vocabulary, {work.promptTokens}));
    std::ranges::copy(request.prompt, std::back_inserter(batch.promptTokens));
    batch.promptOffsets.push_back(batch.promptTokens.size());
  }
  for (engine.submit(std::move(requests)); engine.sampling();) {
    for (const Completion& row : engine.advanceSampler()) {
      std::ranges::copy(row.tokens, std::back_inserter(batch.tokens));
      batch.offsets.push_back(batch.tokens.size());
      batch.promptOfRow.push_back(row.request);
    }
  }
  return batch;
}

/// Of a second run. Both kinds of work end with a read from the device, so nothing is still queued.
double secondsOf(const std::function<void()>& work) {
  work();
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void measure(const EngineOptions& options) {
  const Workload& work = options.placement.device.is_cuda() ? kForGpu : kForOthers;
  Engine engine(specOf(work), options);
  const Buckets& weights = engine.part(Part::Weights);
  for (int64_t bucket = 0; bucket < weights.count(); ++bucket) weights.local(bucket).normal_(0, 0.02);
  engine.publishWeights();

  Batch batch;
  const double sampling = secondsOf([&] { batch = sample(engine, work); });
  LossTargets targets;
  targets.advantages.assign(batch.rows(), 1);
  targets.weights = targets.advantages;
  const double training = secondsOf([&] { engine.forwardBackward(batch, targets, {}, 1); });
  std::printf("%15.0f %17.0f  %s\n", batch.tokens.size() / sampling,
              (batch.promptTokens.size() + batch.tokens.size()) / training, engine.kernels().describe().c_str());
}

void run(const std::string& deviceName, const std::string& dtype) {
  require(dtype == "float32" || dtype == "bfloat16", "usage: native_bench [cpu|cuda|cuda:N|mps] [float32|bfloat16]");
  prepareComputeThreads(0);
  const at::NoGradGuard noGrad;
  EngineOptions options;
  options.placement.device = useDevice(deviceName);
  options.placement.dtype = dtype == "float32" ? at::kFloat : at::kBFloat16;
  std::printf("%s, %s\ndecode tokens/s training tokens/s  kernels\n", deviceName.c_str(), dtype.c_str());
  measure(options);
  options.kernels = std::make_shared<Kernels>();
  measure(options);
}

}  // namespace
}  // namespace cohort

int main(int argc, char** argv) {
  try {
    cohort::run(argc > 1 ? argv[1] : "cpu", argc > 2 ? argv[2] : "float32");
  } catch (const std::invalid_argument& mistake) {
    std::fprintf(stderr, "%s\n", mistake.what());
    return 2;
  }
}
