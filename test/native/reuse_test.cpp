// Compares training from activations kept during sampling with training that runs its own forward pass.
#include "test/native/check.h"
#include "test/native/models.h"

namespace cohort::test {
namespace {

/// The last repeats the first one's prompt. Stop tokens make the lengths uneven, down to a single token.
std::vector<SampleRequest> requestsOf(bool keeps = true) {
  at::manual_seed(9);
  std::vector<SampleRequest> requests;
  for (const auto& [promptLength, maxTokens] : {std::pair{7, 40}, {1, 1}, {30, 25}, {7, 70}}) {
    SampleRequest& request = requests.emplace_back();
    request.id = std::ssize(requests) - 1, request.key = {request.id}, request.members = {0, 5};
    request.prompt = request.id == 3 ? requests[0].prompt : randomTokens(promptLength);
    request.maxTokens = maxTokens, request.stopTokens = {3, 4}, request.filters.temperature = 1.5;
    request.keepsActivations = keeps;
  }
  return requests;
}

/// `between` runs after each token.
Batch sample(Engine& engine, const std::vector<SampleRequest>& requests, const std::function<void()>& between = [] {}) {
  std::vector<std::vector<std::vector<int32_t>>> rows(requests.size());
  for (engine.submit(requests); engine.sampling(); between()) {
    for (const Completion& row : engine.advanceSampler()) rows[row.request].push_back(row.tokens);
  }
  Batch batch;
  for (const SampleRequest& request : requests) addPrompt(batch, request.prompt, rows[request.id]);
  return batch;
}

BatchLoss train(Engine& engine, const Batch& batch) {
  LossTargets targets;
  for (int64_t row = 0; row < batch.rows(); ++row) targets.advantages.push_back(row % 3 - 0.7f);
  targets.weights.assign(batch.rows(), 0.1f);
  targets.entropyWeights.assign(batch.tokens.size(), 0.01f);
  return engine.forwardBackward(batch, targets, {}, 1.5);
}

std::unique_ptr<Engine> keepingEngine(const ModelSpec& spec, SamplerLimits limits, int64_t passTokens = 4096,
                                      bool recompute = false) {
  EngineOptions options;
  options.sampler = limits;
  options.microBatch.tokens = passTokens;
  options.microBatch.recompute = recompute;
  return randomEngine(spec, options);
}

/// Returns the share of the tokens that were reused.
double checkAgainstPlain(Engine& engine, const ModelSpec& spec, const Batch& batch) {
  const auto plain = randomEngine(spec);
  const BatchLoss actual = train(engine, batch), expected = train(*plain, batch);
  checkClose(toTensor(actual.logprobs, at::kCPU), toTensor(expected.logprobs, at::kCPU));
  checkClose(flatten(engine.part(Part::Gradients)), flatten(plain->part(Part::Gradients)), 1e-4);
  EXPECT(expected.reusedTokens == 0);
  return static_cast<double>(actual.reusedTokens) / actual.tokens;
}

DEVICE_TEST("kept activations give the gradient of a forward pass, whole or as inputs, in micro-batches of any size") {
  for (const ModelSpec& spec : {rotarySpec(), learnedPositionSpec(), adapted(rotarySpec()), hybridSpec()}) {
    for (const auto& [rows, passTokens, onlyInputs] : {std::tuple{256, 4096, false}, {3, 50, false}, {7, 1, true}}) {
      const Context context(rows, " rows, micro-batches of ", passTokens);
      const auto engine = keepingEngine(spec, {.rows = rows, .keptTokens = 800}, passTokens, onlyInputs);
      Batch batch = sample(*engine, requestsOf());
      batch.mask = toVector<uint8_t>(at::rand({std::ssize(batch.tokens)}) < 0.8);
      EXPECT(checkAgainstPlain(*engine, spec, batch) == 1);
    }
  }
}

TEST("a shared prefix goes backward once past the budget, but only in memory that kept activations leave free") {
  std::vector<SampleRequest> requests = requestsOf();
  const std::vector<int32_t> system = randomTokens(64);
  for (SampleRequest& request : requests) {
    request.prompt.insert(request.prompt.begin(), system.begin(), system.end());
    request.maxTokens = 6;
  }
  const auto tokensWith = [&](int64_t keptTokens, int64_t passTokens) {
    const auto engine = keepingEngine(rotarySpec(), {.keptTokens = keptTokens}, passTokens);
    const BatchLoss loss = train(*engine, sample(*engine, requests));
    EXPECT(loss.reusedTokens == loss.tokens);
    return loss.tokens;
  };
  const int64_t once = tokensWith(256, 4096);
  EXPECT(tokensWith(1000, 120) == once && tokensWith(256, 120) >= once + 64);
}

TEST("rows whose activations were not kept get a normal forward pass, at any capacity") {
  int partlyReused = 0;
  for (int64_t room = 0; room < 600; room += 47) {
    const Context context("room for ", room);
    const auto engine = keepingEngine(rotarySpec(), {.rows = 4 + room % 13, .keptTokens = room});
    const double share = checkAgainstPlain(*engine, rotarySpec(), sample(*engine, requestsOf()));
    partlyReused += share > 0 && share < 1;
  }
  EXPECT(partlyReused >= 3);
}

DEVICE_TEST("a row that was changed after sampling is not taken for the one that was kept") {
  const auto engine = keepingEngine(rotarySpec(), {.keptTokens = 800});
  Batch batch = sample(*engine, requestsOf());
  batch.tokens[0] = (batch.tokens[0] + 1) % 53;
  batch.promptTokens[batch.promptOffsets[2]] = (batch.promptTokens[batch.promptOffsets[2]] + 1) % 53;
  const double share = checkAgainstPlain(*engine, rotarySpec(), batch);
  EXPECT(share > 0 && share < 1);
}

DEVICE_TEST("activations are kept only on request, and not past a change of the weights") {
  const auto engine = keepingEngine(rotarySpec(), {.keptTokens = 800});
  EXPECT(train(*engine, sample(*engine, requestsOf(false))).reusedTokens == 0);
  const std::function<void()> changes[] = {[&] { engine->step({.update = {.learningRate = 0.1}}); },
                                           [&] { engine->syncFromMasterWeights(); }};
  for (const auto& change : changes) {
    const Batch batch = sample(*engine, requestsOf());
    EXPECT(train(*engine, batch).reusedTokens > 0);
    change();
    EXPECT(train(*engine, batch).reusedTokens == 0);
  }
}

DEVICE_TEST("rows in flight when the activations are freed are not reused") {
  const auto engine = keepingEngine(rotarySpec(), {.rows = 7, .keptTokens = 800});
  int steps = 0;
  const Batch batch = sample(*engine, requestsOf(), [&] {
    if (++steps == 3) engine->sampler().kept().clear();
  });
  const double share = checkAgainstPlain(*engine, rotarySpec(), batch);
  EXPECT(share > 0 && share < 1);
}

}  // namespace
}  // namespace cohort::test
