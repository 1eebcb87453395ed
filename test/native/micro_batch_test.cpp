// Forward and backward: the gradient is correct, and does not depend on the split into micro-batches.
#include "test/native/check.h"
#include "test/native/models.h"

namespace cohort::test {
namespace {

struct Problem {
  Batch batch;
  LossTargets targets;
};

Problem randomProblem(Engine& engine) {
  Problem problem;
  auto& [batch, targets] = problem;
  addPrompt(batch, randomTokens(9), {randomTokens(30), randomTokens(1), {}, randomTokens(12)});
  addPrompt(batch, randomTokens(1), {randomTokens(7), randomTokens(19)});
  addPrompt(batch, randomTokens(21), {randomTokens(1)});
  const int64_t tokens = std::ssize(batch.tokens);
  batch.mask = toVector<uint8_t>(at::rand({tokens}) < 0.8);
  const Tensor logprobs = toTensor(engine.score(batch, 0.8, false).logprobs, at::kCPU);
  targets.advantages = toVector<float>(at::randn({batch.rows()}));
  targets.weights = toVector<float>(at::rand({batch.rows()}));
  targets.old = toVector<float>(logprobs + 0.2 * at::randn({tokens}));
  targets.reference = toVector<float>(logprobs + 0.3 * at::randn({tokens}));
  targets.entropyWeights = toVector<float>(at::rand({tokens}) * 0.1);
  return problem;
}

Tensor statisticsOf(Engine& engine, const Problem& problem, const LossSettings& settings) {
  return toTensor(engine.forwardBackward(problem.batch, problem.targets, settings, 0.8).statistics, at::kCPU)
      .view({problem.batch.rows(), -1});
}

TEST("the gradient of every parameter agrees with finite differences") {
  for (const ModelSpec& spec : {rotarySpec(), learnedPositionSpec(), adapted(rotarySpec(), 0.3),
                                adapted(learnedPositionSpec()), hybridSpec(), adapted(hybridSpec())}) {
    const auto engine = randomEngine(spec);
    Problem problem = randomProblem(*engine);
    if (const int64_t experts = routeShapeOf(spec.layers).experts; experts > 0) {
      // Fixed routes, because the loss jumps where a token changes its experts.
      const BatchRoutes routes = engine->route(problem.batch);
      problem.batch.promptRoutes = routes.ofPrompts, problem.batch.routes = routes.ofRows;
      problem.targets.balancing = toVector<float>(at::rand({problem.batch.rows(), experts}) * 0.2);
    }
    // Smooth, unlike the clipped surrogate.
    const LossSettings settings{.surrogate = Surrogate::Sapo, .beta = 0.3};
    const auto loss = [&] {
      const Tensor sums = statisticsOf(*engine, problem, settings).sum(0);
      return (sums[0] + sums[static_cast<int>(RowStatistic::Balancing)]).item<double>();
    };
    loss();
    const std::vector<BucketLayout> layouts = *trainedLayoutOf(spec);
    Parameters gradients;
    for (size_t i = 0; i < layouts.size(); ++i) {
      gradients.push_back(layouts[i].view(engine->part(Part::Gradients).local(i).clone()));
    }
    for (size_t bucket = 0; bucket < layouts.size(); ++bucket) {
      for (const Parameter& parameter : layouts[bucket].entries()) {
        const Tensor& weight = engine->part(Part::Weights).views()[bucket][parameter.slot];
        const Tensor& gradient = gradients[bucket][parameter.slot];
        const double slope = gradient.norm().item<double>(), step = std::min(2e-3, 1.5e-3 / std::sqrt(slope));
        const Tensor start = weight.clone();
        weight.copy_(start + gradient * (step / slope));
        const double above = loss();
        weight.copy_(start - gradient * (step / slope));
        const double measured = (above - loss()) / (2 * step);
        weight.copy_(start);
        const Context context(parameter.slot, " of bucket ", bucket, ": ", measured, " against ", slope);
        EXPECT(std::abs(measured / slope - 1) < 0.01);
      }
    }
  }
}

TEST("a layer saves and caches exactly what its blocks declare") {
  for (const ModelSpec& spec : {rotarySpec(), learnedPositionSpec(), hybridSpec()}) {
    const Kernels portable;
    const Decoder decoder(spec, portable, at::kCPU, at::kBFloat16);
    const Buckets stored(layoutOf(spec), nullptr, at::kBFloat16, at::kCPU, false);
    const std::vector<Declaration> declared = decoder.declare();
    const auto matches = [](const Tensor& actual, const PerToken& expected) {
      return actual.sizes().slice(1) == expected.shape && (actual.element_size() == 4) == expected.isFloat32;
    };
    std::vector<std::vector<Tensor>> pools(spec.depth());
    PackedTokens tokens = PackedTokens::dummy();
    tokens.cache = [&](int64_t layer) {
      for (const PerToken& cached : declared[layer + 1].cached) {
        pools[layer].push_back(at::full(cached.shape, NAN, at::kBFloat16).unsqueeze(0));
      }
      return CachePools{pools[layer], at::zeros({1}, at::kLong)};
    };
    tokens.runs = {{{0, 1}, 0, -1, 0}};
    std::vector<Tensor> state;
    tokens.state = [&](int64_t layer) {
      state.clear();
      for (const auto& [shape, isFloat32] : declared[layer + 1].state)
        state.push_back(at::full(shape, NAN, isFloat32 ? at::kFloat : at::kBFloat16).unsqueeze(0));
      // A first token leaves the older rows of the history alone.
      pools[layer] = {state[0][0][0], state[1]};
      return CachePools{state, {}};
    };
    Weights weights(stored, nullptr, false);
    Tape tape;
    decoder.forward(weights, tokens, &tape);
    for (int64_t layer = 0; layer < spec.depth(); ++layer) {
      EXPECT(pools[layer].size() == 2 && std::ranges::equal(tape.layers[layer], declared[layer + 1].saved, matches));
      for (const Tensor& written : pools[layer]) EXPECT(!written.isnan().any().item<bool>());
    }
  }
}

DEVICE_TEST("micro-batch size, logit chunk size and activation checkpointing change nothing") {
  for (const LossSettings& settings :
       {LossSettings{.beta = 0.1}, LossSettings{.ratioLevel = RatioLevel::RowMean},
        LossSettings{.surrogate = Surrogate::Vespo}, LossSettings{.offPolicyThreshold = 0}}) {
    const auto whole = randomEngine(rotarySpec());
    const Problem problem = randomProblem(*whole);
    const Tensor expected = statisticsOf(*whole, problem, settings);
    // A budget of 1 gives every row its own micro-batch and copy of the prompt, so nothing is shared.
    for (const MicroBatchLimits& limits :
         {MicroBatchLimits{1, 512, false}, {45, 7, false}, {4096, 1, true}, {60, 20, true}}) {
      const Context context(limits.tokens, " tokens, slices of ", limits.headSlice);
      EngineOptions options;
      options.microBatch = limits;
      const auto cut = randomEngine(rotarySpec(), options);
      checkClose(statisticsOf(*cut, problem, settings), expected);
      checkClose(flatten(cut->part(Part::Gradients)), flatten(whole->part(Part::Gradients)));
    }
  }
}

DEVICE_TEST("dropout follows its seed, however the batch is split") {
  const ModelSpec spec = adapted(rotarySpec(), 0.3);
  Problem problem = randomProblem(*randomEngine(spec));
  const auto gradientUnder = [&](const MicroBatchLimits& limits) {
    EngineOptions options;
    options.microBatch = limits;
    const auto engine = randomEngine(spec, options);
    statisticsOf(*engine, problem, {});
    return flatten(engine->part(Part::Gradients));
  };
  const Tensor expected = gradientUnder({});
  checkClose(gradientUnder({1, 7, true}), expected);
  ++problem.targets.dropoutSeed;
  EXPECT(((gradientUnder({}) - expected).norm() / expected.norm()).item<double>() > 0.1);
}

DEVICE_TEST("an adapter's reference is its base, and its scores have no dropout") {
  const auto plain = randomEngine(rotarySpec()), engine = randomEngine(adapted(rotarySpec(), 0.5));
  const Batch batch = randomProblem(*plain).batch;
  EXPECT(engine->score(batch, 1, true).logprobs == plain->score(batch, 1, false).logprobs);
  EXPECT(engine->score(batch, 1, false).logprobs ==
         randomEngine(adapted(rotarySpec()))->score(batch, 1, false).logprobs);
  EXPECT(engine->score(batch, 1, false).logprobs != plain->score(batch, 1, false).logprobs);
}

TEST("a prompt is computed once, and micro-batches keep to the token budget") {
  Batch batch;
  addPrompt(batch, randomTokens(20), {randomTokens(11), randomTokens(11), randomTokens(11)});
  addPrompt(batch, randomTokens(5), {randomTokens(3), randomTokens(3)});
  const auto sizes = [&](int64_t budget) {
    std::vector<size_t> tokens;
    for (const MicroBatch& microBatch : planMicroBatches(batch, rotarySpec(), {.tokens = budget, .minSharedTokens = 4}))
      tokens.push_back(microBatch.tokens.ids.size());
    return tokens;
  };
  EXPECT((sizes(100) == std::vector<size_t>{20 + 30 + 5 + 4}));
  EXPECT((sizes(40) == std::vector<size_t>{20 + 20, 20 + 10 + 5 + 4}));
}

TEST("masked tokens add nothing, even where exp would overflow") {
  const auto clean = randomEngine(rotarySpec()), poisoned = randomEngine(rotarySpec());
  Problem problem = randomProblem(*clean);
  const Tensor expected = statisticsOf(*clean, problem, {.beta = 0.1});
  for (size_t token = 0; token < problem.batch.mask.size(); ++token) {
    if (!problem.batch.mask[token]) problem.targets.old[token] = -1e4, problem.targets.reference[token] = 1e4;
  }
  EXPECT(at::equal(statisticsOf(*poisoned, problem, {.beta = 0.1}), expected));
  EXPECT(at::equal(flatten(poisoned->part(Part::Gradients)), flatten(clean->part(Part::Gradients))));
}

DEVICE_TEST("a batch that is all masked has no loss and no gradient") {
  const auto engine = randomEngine(rotarySpec());
  Problem problem = randomProblem(*engine);
  std::ranges::fill(problem.batch.mask, 0);
  EXPECT(!statisticsOf(*engine, problem, {.beta = 0.1}).any().item<bool>());
  const StepResult step = engine->step({});
  EXPECT(step.applied && step.gradientNorm == 0);
}

DEVICE_TEST("an overflow at a live token is reported and kept out of the weights") {
  const auto engine = randomEngine(rotarySpec());
  Problem problem = randomProblem(*engine);
  problem.batch.mask.clear();
  problem.targets.reference[3] = 1e4;
  const Tensor before = flatten(engine->part(Part::Weights));
  statisticsOf(*engine, problem, {.beta = 0.1});
  EXPECT(!engine->step({.update = {.learningRate = 1}}).applied);
  EXPECT(at::equal(flatten(engine->part(Part::Weights)), before));
  for (const Part part : {Part::Gradients, Part::FirstMoments, Part::SecondMoments}) {
    EXPECT(!flatten(engine->part(part)).any().item<bool>());
  }
}

DEVICE_TEST("an interrupted engine skips its micro-batches") {
  const EngineOptions options;
  const auto engine = randomEngine(rotarySpec(), options);
  const Problem problem = randomProblem(*engine);
  *options.microBatch.interrupted = true;
  EXPECT(!statisticsOf(*engine, problem, {}).any().item<bool>());
  EXPECT(std::ranges::count(engine->score(problem.batch, 1, false).logprobs, 0) == std::ssize(problem.batch.tokens));
}

TEST("a malformed batch is refused before it is used") {
  const auto engine = randomEngine(rotarySpec());
  const Problem good = randomProblem(*engine);
  const auto refuses = [&](const char* text, const std::function<void(Problem&)>& spoil) {
    Problem problem = good;
    spoil(problem);
    checkRefused([&] { statisticsOf(*engine, problem, {.beta = 0.1}); }, text);
  };
  refuses("vocabulary", [](Problem& p) { p.batch.tokens[0] = 53; });
  refuses("vocabulary", [](Problem& p) { p.batch.promptTokens[0] = -1; });
  refuses("offsets", [](Problem& p) { p.batch.offsets[1] = 9999; });
  refuses("no prompt", [](Problem& p) { p.batch.promptOfRow[0] = 3; });
  refuses("mask", [](Problem& p) { p.batch.mask.pop_back(); });
  refuses("advantage", [](Problem& p) { p.targets.advantages.pop_back(); });
  refuses("per-token", [](Problem& p) { p.targets.old.pop_back(); });
  refuses("reference", [](Problem& p) { p.targets.reference.clear(); });
}

}  // namespace
}  // namespace cohort::test
