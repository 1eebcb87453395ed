// Pictures and token weights inside the engine. test/vision compares the results with transformers'.
#include <ATen/core/grad_mode.h>

#include "test/native/oom.h"

namespace cohort::test {
namespace {

/// Both families' features at once.
ModelSpec visionSpec(bool trained, bool layerNorm = true) {
  ModelSpec spec = rotarySpec();
  TowerSpec& tower = spec.tower.emplace();
  tower.width = 32, tower.patch = 2;
  tower.layers.assign(2, {AttentionSpec{2, 2, 16, false, true, true}, MlpSpec{20, !layerNorm, true}});
  tower.norm.layerNorm = tower.patchBias = layerNorm;
  tower.window = 2, tower.fullLayers = {1}, tower.positionSide = 3, tower.deepstackLayers = {0};
  tower.frequencies = {1, 0.3, 0.1, 0.03}, tower.mean = tower.std = {0.5, 0.4, 0.3};
  tower.axes = {0, 1, 2, 0, 1, 2, 0, 0}, tower.placeholders = {51, 52};
  tower.trained = trained;
  return spec;
}

/// Always the same tokens: a three-frame video of 2 x 2 x 3 vision tokens, between two text tokens.
SampleRequest requestWith(int64_t id) {
  Visuals visuals;
  Picture& picture = visuals.pictures.emplace_back(Picture{std::to_string(id), 3, 8, 12, {}});
  for (int64_t i = 0; i < 3 * 8 * 12 * 3; ++i) picture.pixels.push_back(i * i * (2 * id + 1) % 251);
  for (int32_t token = 0; token < 14; ++token) {
    const bool isVisionToken = token > 0 && token < 13;
    if (isVisionToken) visuals.places.push_back(token);
    for (const int32_t axis : {token / 7, token / 3 % 2, token % 3})
      visuals.positions.push_back(isVisionToken ? 1 + axis : token / 3);
  }
  SampleRequest request;
  request.id = id, request.members = {0, 3}, request.key = {id}, request.maxTokens = 4;
  request.prompt.assign(14, 52), request.keepsActivations = true;
  request.visuals = std::make_shared<const Visuals>(std::move(visuals));
  return request;
}

Batch sample(Engine& engine) {
  const std::vector requests{requestWith(0), requestWith(1)};
  std::vector<std::vector<std::vector<int32_t>>> rows(2, std::vector<std::vector<int32_t>>(3));
  engine.submit(requests);
  while (engine.sampling()) {
    for (const Completion& row : engine.advanceSampler()) rows[row.request][row.member] = row.tokens;
  }
  Batch batch;
  for (const SampleRequest& request : requests) {
    addPrompt(batch, request.prompt, rows[request.id]);
    batch.visuals.push_back(request.visuals);
  }
  return batch;
}

BatchLoss train(Engine& engine, const Batch& batch) {
  LossTargets targets;
  targets.advantages = {1, 0, -1, 0.5, -0.5, 0.2}, targets.weights.assign(6, 0.1f);
  return engine.forwardBackward(batch, targets, {.tokenWeightSpan = 0.7}, 1);
}

std::unique_ptr<Engine> withRoomFor(int64_t pictureTokens, bool trained) {
  EngineOptions options;
  options.pictureTokens = pictureTokens;
  return randomEngine(visionSpec(trained), options);
}

Tensor gradientOf(Engine& engine) { return flatten(engine.part(Part::Gradients)).cpu(); }

TEST("ranks stay in lockstep when one runs out of memory with pictures") {
  const Batch batch = sample(*withRoomFor(0, true));
  checkRanksSurvive(visionSpec(true), 17, [&](Engine& engine, int) {
    train(engine, batch);
    return gradientOf(engine);
  });
}

TEST("ranks that sample from shards stay in lockstep when one runs out of memory with pictures") {
  EngineOptions fromShards;
  fromShards.gatherForSampling = false;
  checkRanksSurvive(
      visionSpec(false), 11, [](Engine& engine, int) { return toTensor(sample(engine).tokens, at::kCPU); }, fromShards);
}

DEVICE_TEST("a picture is encoded once while its tower stays the same, and again once it has no room") {
  for (const bool trained : {false, true}) {
    const auto engine = withRoomFor(24, trained);
    const Batch batch = sample(*engine);
    engine->score(batch, 1, false), train(*engine, batch);
    EXPECT(engine->features().encodedPictures() == 2);
    engine->step({.update = {.learningRate = 0.01}}), engine->score(batch, 1, false);
    EXPECT(engine->features().encodedPictures() == (trained ? 4 : 2));
  }
  const auto cramped = withRoomFor(23, false);
  cramped->score(sample(*cramped), 1, false);
  EXPECT(cramped->features().encodedPictures() == 3);
}

DEVICE_TEST("a picture that chunks cut is encoded once, and a prefix is shared only under the same picture") {
  EngineOptions chunked;
  chunked.sampler.prefillTokens = 12, chunked.sampler.pageSize = 2;
  const auto engine = randomEngine(visionSpec(false), chunked);
  EXPECT(sample(*engine).tokens == sample(*randomEngine(visionSpec(false))).tokens);
  EXPECT(engine->features().encodedPictures() == 2 && engine->sampler().counts().promptTokens == 28);

  SampleRequest again = requestWith(0);
  again.id = 1;
  for (engine->submit({requestWith(0), again}); engine->sampling();) engine->advanceSampler();
  EXPECT(engine->sampler().counts().promptTokens == 28 + 14 + 2);
}

DEVICE_TEST("kept activations are found by a prompt's pictures as well as its tokens") {
  EngineOptions keeping;
  keeping.sampler.keptTokens = 100;
  const auto plain = randomEngine(visionSpec(true)), reusing = randomEngine(visionSpec(true), keeping);
  Batch batch = sample(*reusing);
  const BatchLoss loss = train(*reusing, batch);
  // A GPU does not share prompts this short.
  EXPECT(loss.reusedTokens == loss.tokens && (loss.tokens == 46 || testDevice().is_cuda()));
  train(*plain, batch);
  checkClose(gradientOf(*reusing), gradientOf(*plain), 1e-4);

  sample(*reusing);
  std::swap(batch.visuals[0], batch.visuals[1]);
  EXPECT(train(*reusing, batch).reusedTokens == 0);
}

GPU_TEST("the tower and token weights match the CPU") {
  for (const bool layerNorm : {false, true}) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      const Context context(dtype, ", LayerNorm ", layerNorm);
      EngineOptions options;
      options.placement.dtype = dtype;
      options.placement.zeroStage = 3 * layerNorm, options.placement.offload = layerNorm;
      const auto cpu = randomEngine(visionSpec(true, layerNorm), {}, at::kCPU),
                 engine = randomEngine(visionSpec(true, layerNorm), options);
      const Batch batch = sample(*engine);
      const double tolerance = dtype == at::kFloat ? 1e-4 : 0.1;
      checkClose(toTensor(train(*engine, batch).logprobs, at::kCPU), toTensor(train(*cpu, batch).logprobs, at::kCPU),
                 tolerance);
      checkClose(gradientOf(*engine), gradientOf(*cpu), 2 * tolerance);
    }
  }
}

TEST("pictures that do not fit their prompt are refused") {
  const auto engine = randomEngine(visionSpec(false));
  const auto refused = [&](const std::function<void(Visuals&)>& change, const char* text) {
    SampleRequest request = requestWith(0);
    Visuals visuals = *request.visuals;
    change(visuals);
    request.visuals = std::make_shared<const Visuals>(visuals);
    checkRefused([&] { engine->submit({request}); }, text);
  };
  refused([](Visuals& visuals) { visuals.places.pop_back(); }, "one placeholder for each vision token");
  refused([](Visuals& visuals) { visuals.places.back() = 14; }, "lie in their prompt");
  refused([](Visuals& visuals) { visuals.positions.pop_back(); }, "three positions");
  refused([](Visuals& visuals) { visuals.pictures[0].pixels.pop_back(); }, "pixels do not match");
  refused([](Visuals& visuals) { visuals.pictures[0].width = 10; }, "twice the patch size");
  checkRefused([] { randomEngine(rotarySpec())->submit({requestWith(0)}); }, "takes no images");
}

TEST("token weights give the worked example of two rows and three tokens") {
  // By position: the second row ends after three.
  const Tensor logits =
      toTensor(std::vector<float>{1, 0, 0, 1, 0, 0, 2, 0, 0, 0, 2, 0, 0, 0, 1, 0, 1, 2, 0, 0, 3}, at::kCPU)
          .view({7, 3});
  const Tensor tokens = toTensor(std::vector<int64_t>{0, 0, 0, 1, 1, 2, 2}, at::kCPU);
  const Tensor losses = toTensor(std::vector<float>{-1, 0.5, -1, 0.5, -1, 0.5, -1}, at::kCPU) / 7;
  const GroupPositions group(std::array<int64_t, 2>{4, 3}, 0);
  const auto checkValues = [](const Tensor& actual, const std::vector<float>& wanted) {
    checkClose(actual.detach().flatten(), toTensor(wanted, at::kCPU), 5e-5);
  };

  const at::AutoGradMode record(true);
  const Tensor groupKls = group.groupKls(logits, {0, 4}, 1).requires_grad_(), weights = group.weights(groupKls, 0.7);
  checkValues(groupKls, {0, 1.086161, 0.098209, 1.210420});
  checkValues(weights, {1, 1, 1.628140, 1.628140, 1.056795, 1.056795, 1.7});
  const Tensor loss = (weights * losses).sum();
  checkValues(loss, {-0.506067});
  loss.backward();

  const Kernels plain;
  const Tensor detached =
      plain.scoreTokensBackward(logits, tokens, 1, plain.scoreTokens(logits, tokens, 1), weights.detach() * losses, {});
  const Tensor whole = detached + group.groupKlsBackward(logits, {0, 4}, 1, groupKls.grad());
  checkValues(detached[6], {0.010996, 0.010996, -0.021992});
  checkValues(whole[2], {-0.073818, 0.049045, 0.024773});
  checkValues(whole[6], {-0.011030, -0.011030, 0.022059});
}

TEST("a group of equal rows has weights of 1, whatever rounding does to its KL") {
  const GroupPositions group(std::array<int64_t, 2>{3, 3}, 3);
  EXPECT(group.weights(toTensor(std::vector<float>{1e-8, 0, 3e-8}, at::kCPU), 0.7).equal(at::ones({6})));
}

}  // namespace
}  // namespace cohort::test
