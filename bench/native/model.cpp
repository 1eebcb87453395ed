// Whole decode steps and whole updates, on a model with random weights.
#include "bench/native/bench.h"
#include "native/model/layouts.h"

namespace cohort::bench {
namespace {

constexpr int64_t kPrompt = 128, kGroup = 8;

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
  auto engine = std::make_unique<Engine>(bench.spec, options);
  const Buckets& weights = engine->part(Part::Weights);
  for (int64_t bucket = 0; bucket < weights.count(); ++bucket) {
    weights.local(bucket).copy_(bench.random(weights.local(bucket).sizes(), at::kFloat)).mul_(0.02);
  }
  engine->syncFromMasterWeights();
  return engine;
}

std::vector<SampleRequest> requestsFor(const ModelSpec& spec, int64_t rows, int64_t tokens) {
  std::vector<SampleRequest> requests(rows / kGroup);
  for (int64_t id = 0; SampleRequest & request : requests) {
    request.id = id++, request.key = {request.id}, request.members = {0, kGroup}, request.maxTokens = tokens;
    request.prompt = toVector<int32_t>(at::randint(spec.vocabulary, {kPrompt}));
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

/// The median time of a decode step after prefill, including sampling.
double secondsOfDecodeStep(const Bench& bench, Engine& engine, int64_t rows, int64_t steps) {
  engine.submit(requestsFor(bench.spec, rows, steps + 1));
  engine.advanceSampler();
  std::vector<double> seconds;
  while (!engine.sampler().idle()) seconds.push_back(bench.secondsOf([&] { engine.advanceSampler(); }));
  engine.advanceSampler();
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

}  // namespace

void measureDecode(Bench& bench) {
  constexpr int64_t kSteps = 64;
  const ModelSpec& spec = bench.spec;
  const TokenFlops flops(spec);
  const double weightBytes = (flops.layers + flops.head) / 2 * at::elementSize(bench.placement.dtype);
  const AttentionSpec& heads = attentionOf(spec.layers);
  const double keyBytes =
      2.0 * spec.depth() * heads.keyHeads * heads.headSize * at::elementSize(bench.placement.activationType());
  const auto tuned = openEngine(bench, bench.tuned, 0), plain = openEngine(bench, bench.plain, 0);
  for (const int64_t rows : {8, 16, 64}) {
    const std::string name = c10::str("whole decode step, ", rows, " rows");
    if (!bench.wants(name)) continue;
    const Work work{rows * (flops.layers + flops.head + flops.perKey * (kPrompt + kSteps / 2)),
                    weightBytes + keyBytes * (rows / kGroup * kPrompt + rows * kSteps / 2)};
    double fastest = INFINITY;
    for (int run = 0; run < 3; ++run) fastest = std::min(fastest, secondsOfDecodeStep(bench, *tuned, rows, kSteps));
    // A few steps are enough. They have fewer keys, which favours libtorch.
    bench.rows.push_back({name, work, fastest, secondsOfDecodeStep(bench, *plain, rows, 5)});
  }
}

void measureUpdate(Bench& bench) {
  const std::string name = "whole update, 2 x 8 x (128 + 128)";
  if (!bench.wants(name)) return;
  constexpr int64_t kRows = 16, kCompletion = 128, kPrompts = kRows / kGroup;
  constexpr int64_t kTokens = kPrompts * kPrompt + kRows * (kCompletion - 1);
  const TokenFlops flops(bench.spec);
  const double pairs = kPrompts * kPrompt * kPrompt / 2 + kRows * (kCompletion - 1) * (kPrompt + kCompletion / 2);
  const double layers = kTokens * flops.layers + pairs * flops.perKey, head = kRows * kCompletion * flops.head;

  auto engine = openEngine(bench, bench.tuned, kTokens);
  const Batch batch = sample(*engine, requestsFor(bench.spec, kRows, kCompletion));
  LossTargets targets;
  targets.advantages.assign(kRows, 1);
  targets.weights = targets.advantages;
  const auto secondsOfUpdate = [&] {
    engine->reserve();
    return bench.secondsOf([&] {
      engine->forwardBackward(batch, targets, {}, 1);
      engine->step({});
    });
  };
  const double reusing = secondsOfUpdate(), afresh = secondsOfUpdate();
  engine.reset();
  engine = openEngine(bench, bench.plain, 0);
  bench.rows.push_back({name, {3 * layers + 3 * head}, afresh, secondsOfUpdate(), true});
  bench.rows.push_back({"the same, from sampling's activations",
                        {2 * layers + 3 * head},
                        reusing,
                        bench.rows.back().portableSeconds,
                        true});
}

}  // namespace cohort::bench
