// Whole decode steps and whole updates, on a model with random weights.
#include "bench/native/bench.h"
#include "native/model/layouts.h"

namespace cohort::bench {
namespace {

constexpr int64_t kGroup = 8;

struct Sizes {
  int64_t prompt, decodeSteps, completion, updateRows;
  std::vector<int64_t> decodeRows;
  /// On a GPU the portable kernels would take minutes, and activations are not kept.
  bool onCpu;

  static Sizes of(const Bench& bench) {
    if (bench.placement.device.is_cuda()) return {256, 256, 256, 256, {8, 64, 256}, false};
    return {128, 64, 128, 16, {1, 8, 16, 64}, true};
  }
};

/// The FLOPs of one token's forward pass, at two per multiply-add.
struct TokenFlops {
  double layers, head, perKey;

  explicit TokenFlops(const ModelSpec& spec)
      : layers(2.0 * spec.depth() * layoutOf(spec)->back().matrixEnd()),
        head(2.0 * spec.vocabulary * spec.width),
        perKey(spec.depth() * declarationsOf(spec).back().flopsPerKey) {}
};

std::unique_ptr<Engine> openEngine(const Bench& bench, std::shared_ptr<const Kernels> kernels, int64_t keptTokens) {
  EngineOptions options;
  options.placement = bench.placement;
  options.kernels = std::move(kernels);
  options.sampler.keptTokens = keptTokens;
  if (bench.placement.device.is_cuda()) {
    // The plan that `train()` makes for an 80 GB card.
    options.sampler.cacheTokens = 1 << 17, options.sampler.prefillTokens = 8192;
    options.microBatch.tokens = 16128, options.microBatch.headSlice = 1766;
  }
  auto engine = std::make_unique<Engine>(bench.spec, options);
  const Buckets& weights = engine->part(Part::Weights);
  for (int64_t bucket = 0; bucket < weights.count(); ++bucket) {
    weights.local(bucket).copy_(bench.random(weights.local(bucket).sizes(), at::kFloat)).mul_(0.02);
  }
  engine->syncFromMasterWeights();
  return engine;
}

std::vector<SampleRequest> requestsFor(const Bench& bench, int64_t rows, int64_t tokens) {
  const int64_t group = std::min(rows, kGroup);
  std::vector<SampleRequest> requests(rows / group);
  for (int64_t id = 0; SampleRequest & request : requests) {
    request.id = id++, request.key = {request.id}, request.members = {0, group}, request.maxTokens = tokens;
    request.prompt = toVector<int32_t>(at::randint(bench.spec.vocabulary, {Sizes::of(bench).prompt}));
    request.keepsActivations = true;
  }
  return requests;
}

Batch sample(Engine& engine, const std::vector<SampleRequest>& requests) {
  Batch batch;
  batch.offsets = batch.promptOffsets = {0};
  for (const SampleRequest& request : requests) {
    std::ranges::copy(request.prompt, std::back_inserter(batch.promptTokens));
    batch.promptOffsets.push_back(batch.promptTokens.size());
  }
  for (engine.submit(requests); engine.sampling();) {
    for (const Completion& row : engine.advanceSampler()) {
      std::ranges::copy(row.tokens, std::back_inserter(batch.tokens));
      batch.offsets.push_back(batch.tokens.size());
      batch.promptOfRow.push_back(row.request);
    }
  }
  return batch;
}

/// The mean time of a decode step after prefill, including sampling.
double secondsOfDecodeStep(const Bench& bench, Engine& engine, int64_t rows, int64_t steps) {
  engine.submit(requestsFor(bench, rows, steps + 1));
  engine.advanceSampler();
  const double seconds = bench.secondsOf([&] {
    while (!engine.sampler().idle()) engine.advanceSampler();
  });
  engine.advanceSampler();
  return seconds / steps;
}

}  // namespace

void measureDecode(Bench& bench) {
  const Sizes sizes = Sizes::of(bench);
  const int64_t prompt = sizes.prompt, steps = sizes.decodeSteps;
  const ModelSpec& spec = bench.spec;
  const TokenFlops flops(spec);
  const double weightBytes = (flops.layers + flops.head) / 2 * at::elementSize(bench.placement.dtype);
  const AttentionSpec& heads = attentionOf(spec.layers);
  const double keyBytes = 2.0 * spec.depth() * heads.keyHeads * heads.headSize * at::elementSize(bench.placement.dtype);
  std::unique_ptr<Engine> tuned, plain;
  for (const int64_t rows : sizes.decodeRows) {
    const std::string name = c10::str("whole decode step, ", rows, rows == 1 ? " row" : " rows");
    if (!bench.wants(name)) continue;
    if (!tuned) tuned = openEngine(bench, bench.tuned, 0);
    if (!plain && sizes.onCpu) plain = openEngine(bench, bench.plain, 0);
    const Work work{rows * (flops.layers + flops.head + flops.perKey * (prompt + steps / 2)),
                    weightBytes + keyBytes * ((rows + kGroup - 1) / kGroup * prompt + rows * steps / 2)};
    double fastest = INFINITY;
    for (int run = 0; run < 3; ++run) fastest = std::min(fastest, secondsOfDecodeStep(bench, *tuned, rows, steps));
    bench.rows.push_back({name, work, fastest});
    // A few steps are enough. They have fewer keys, which favours libtorch.
    if (plain) bench.rows.back().portableSeconds = secondsOfDecodeStep(bench, *plain, rows, 5);
  }
}

void measureUpdate(Bench& bench) {
  const Sizes sizes = Sizes::of(bench);
  const int64_t rows = sizes.updateRows, prompts = rows / kGroup, prompt = sizes.prompt, completion = sizes.completion;
  const std::string name = c10::str("whole update, ", prompts, " x 8 x (", prompt, " + ", completion, ")");
  if (!bench.wants(name)) return;
  const int64_t tokens = prompts * prompt + rows * (completion - 1);
  const TokenFlops flops(bench.spec);
  const double pairs = prompts * prompt * prompt / 2 + rows * (completion - 1) * (prompt + completion / 2);
  const double layers = tokens * flops.layers + pairs * flops.perKey, head = rows * completion * flops.head;

  auto engine = openEngine(bench, bench.tuned, sizes.onCpu ? tokens : 0);
  const Batch batch = sample(*engine, requestsFor(bench, rows, completion));
  LossTargets targets;
  targets.advantages.assign(rows, 1);
  targets.weights = targets.advantages;
  const auto secondsOfUpdate = [&] {
    engine->reserve();
    return bench.secondsOf([&] {
      engine->forwardBackward(batch, targets, {}, 1);
      engine->step({});
    });
  };
  const double reusing = secondsOfUpdate(), afresh = secondsOfUpdate();
  bench.rows.push_back({name, {3 * layers + 3 * head}, afresh, {}, true});
  if (!sizes.onCpu) return;
  engine.reset();
  engine = openEngine(bench, bench.plain, 0);
  bench.rows.back().portableSeconds = secondsOfUpdate();
  bench.rows.push_back({"the same, from sampling's activations",
                        {2 * layers + 3 * head},
                        reusing,
                        bench.rows.back().portableSeconds,
                        true});
}

}  // namespace cohort::bench
