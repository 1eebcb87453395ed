// The engine and the CUDA back end on a GPU, compared with the CPU.
#include <unistd.h>

#include <filesystem>
#include <iostream>

#include "native/device.h"
#include "native/kernels/cuda/cuda_kernels.h"
#include "native/kernels/self_check.h"
#include "test/native/check.h"
#include "test/native/cuda/traffic.h"
#include "test/native/models.h"

namespace cohort::test {
namespace {

double distance(const Tensor& actual, const Tensor& expected) {
  return ((actual.cpu().to(at::kFloat) - expected).norm() / expected.norm()).item<double>();
}

SampleRequest requestOf(int64_t id, int64_t promptLength, int64_t rows, int64_t maxTokens) {
  SampleRequest request;
  request.id = id, request.members = {0, rows}, request.key = {id}, request.maxTokens = maxTokens;
  request.keepsActivations = true;
  for (int64_t i = 0; i < promptLength; ++i) request.prompt.push_back((7 * i + id) % 53);
  return request;
}

/// Two rounds of requests, so that the batch shrinks and the cache grows under rows that are running.
struct Rollout {
  std::vector<SampleRequest> requests{requestOf(0, 9, 7, 4), requestOf(1, 1, 3, 9), requestOf(2, 100, 2, 6)};
  Batch batch;
  std::vector<float> logprobs, values;
  int64_t steps = 0, reads = 0;

  explicit Rollout(Engine& engine) {
    const int64_t readsBefore = traffic.reads;
    engine.submit({requests[0], requests[1]});
    while (engine.sampling()) {
      if (steps == 5) engine.submit({requests[2]});
      steps += !engine.sampler().idle();
      for (const Completion& row : engine.advanceSampler()) {
        addPrompt(batch, requests[row.request].prompt, {row.tokens, row.tokens});
        for (int copy = 0; copy < 2; ++copy) {
          logprobs.insert(logprobs.end(), row.logprobs.begin(), row.logprobs.end());
          values.insert(values.end(), row.values.begin(), row.values.end());
        }
      }
    }
    reads = traffic.reads - readsBefore;
  }
};

BatchLoss train(Engine& engine, const Batch& batch) {
  LossTargets targets;
  for (int64_t row = 0; row < batch.rows(); ++row) targets.advantages.push_back(row % 3 - 0.7f);
  targets.weights.assign(batch.rows(), 0.1f);
  return engine.forwardBackward(batch, targets, {}, 1);
}

void checkSavesAndLoads(Engine& engine, const ModelSpec& spec, const EngineOptions& options, const Batch& batch) {
  std::string file = std::filesystem::temp_directory_path() / "cohort-XXXXXX";
  close(mkstemp(file.data()));
  const std::shared_ptr<void> remove(nullptr, [&](void*) { std::filesystem::remove(file); });
  std::vector<Region> regions;
  int64_t offset = 0;
  for (int64_t bucket = 0; bucket <= spec.depth(); ++bucket) {
    for (const Parameter& entry : engine.part(Part::Weights).layout(bucket).entries()) {
      regions.push_back({{{at::kFloat, file, offset}, entry.slot == "up"}, bucket, entry.slot, {0, entry.shape[0]}});
      offset += 4 * c10::multiply_integers(entry.shape);
    }
  }
  engine.write(Part::Weights, regions);
  Engine onCpu(spec, {}), again(spec, options);
  if (spec.adapter) {
    at::manual_seed(5);
    fillAtRandom(again.part(Part::Base));
  }
  onCpu.read(Part::Weights, regions);
  again.read(Part::Weights, regions);
  EXPECT(at::equal(flatten(onCpu.part(Part::Weights)), flatten(engine.part(Part::Weights)).cpu()));
  EXPECT(again.score(batch, 1, false).logprobs == engine.score(batch, 1, false).logprobs);
}

/// Samples, trains, steps, saves and loads, and compares with a float32 engine on the CPU.
void checkAgainstCpu(const ModelSpec& spec, const EngineOptions& options) {
  const Placement& placement = options.placement;
  const Context context(placement.device, ", ", placement.dtype, ", stage ", placement.zeroStage, ", rotary ",
                        spec.rotary());
  const bool exact = placement.dtype == at::kFloat;
  const TrafficCounter counter;
  const auto cpu = randomEngine(spec, {}, at::kCPU), engine = randomEngine(spec, options);

  const Rollout rollout(*engine);
  const Batch& batch = rollout.batch;
  // Routes are read too, and in float32 the number of each expert's rows.
  const bool readsMore = routeShapeOf(spec.layers).experts > 0;
  EXPECT(readsMore || rollout.reads == rollout.steps);
  if (exact) EXPECT(batch.tokens == Rollout(*cpu).batch.tokens);
  const Tensor logprobs = toTensor(cpu->score(batch, 1, false).logprobs, at::kCPU);
  const double sampled = distance(toTensor(rollout.logprobs, at::kCPU), logprobs);
  check(sampled < (exact ? 1e-5 : 0.02), c10::str("the sampler's log-probs are off by ", sampled));

  const int64_t readsBefore = traffic.reads;
  EXPECT((train(*engine, batch).reusedTokens > 0) == (options.sampler.keptTokens > 0));
  train(*cpu, batch);
  // One read for statistics and log-probs. Offloading also copies each bucket's gradient to the host.
  EXPECT(readsMore || traffic.reads - readsBefore == 1 + placement.offload * (spec.depth() + 1));
  const double gradient = distance(flatten(engine->part(Part::Gradients)), flatten(cpu->part(Part::Gradients)));
  check(gradient < (exact ? 1e-4 : 0.1), c10::str("the gradient is off by ", gradient));

  const Tensor start = flatten(cpu->part(Part::Weights));
  const StepSettings settings{.update = {.learningRate = 0.01, .epsilon = 0.01, .weightDecay = 0.1}};
  const int64_t readsBeforeStep = traffic.reads;
  EXPECT(engine->step(settings).applied && cpu->step(settings).applied);
  EXPECT(traffic.reads - readsBeforeStep == !placement.offload);
  const double update =
      distance(flatten(engine->part(Part::Weights)).cpu() - start, flatten(cpu->part(Part::Weights)) - start);
  check(update < (exact ? 1e-3 : 0.1), c10::str("the update is off by ", update));
  checkSavesAndLoads(*engine, spec, options, batch);
}

/// Without `kernels`, the tuned ones.
EngineOptions optionsIn(at::ScalarType dtype, std::shared_ptr<const Kernels> kernels = nullptr) {
  EngineOptions options;
  options.placement.device = testDevice(), options.placement.dtype = dtype;
  options.kernels = std::move(kernels);
  return options;
}

EngineOptions optionsOver(const cuda::Runtime& runtime) {
  return optionsIn(at::kBFloat16, std::make_shared<cuda::CudaKernels>(runtime));
}

/// Compares the value head (sampling, scoring and training) and the full-vocabulary KL with a float32 engine on the
/// CPU.
void checkPpoAgainstCpu(ModelSpec spec, const EngineOptions& options) {
  spec.valueHead = true;
  const Context context("PPO on ", options.placement.device, ", ", options.placement.dtype);
  const auto cpu = randomEngine(spec, {}, at::kCPU), engine = randomEngine(spec, options);
  const auto expectClose = [&](const Tensor& actual, const Tensor& expected, const char* what) {
    const double gap = distance(actual, expected);
    check(gap < (options.placement.dtype == at::kFloat ? 1e-4 : 0.1), c10::str(what, " are off by ", gap));
  };
  const Rollout rollout(*engine);
  const Batch& batch = rollout.batch;
  const BatchScores scores = cpu->score(batch, 1, false);
  const Tensor values = toTensor(scores.values, at::kCPU);
  expectClose(toTensor(rollout.values, at::kCPU), values, "the sampler's values");

  LossTargets targets;
  targets.advantages = targets.weights = std::vector<float>(batch.rows(), 0.1f);
  targets.tokenAdvantages = targets.valueTargets = scores.entropies, targets.oldValues = scores.values;
  const LossSettings settings{.valueWeight = 0.5};
  cpu->forwardBackward(batch, targets, settings, 1);
  expectClose(toTensor(engine->forwardBackward(batch, targets, settings, 1).values, at::kCPU), values, "the values");
  expectClose(flatten(engine->part(Part::Gradients)), flatten(cpu->part(Part::Gradients)), "the gradients");
  engine->discardGradient();
  EXPECT(!flatten(engine->part(Part::Gradients)).cpu().any().item<bool>());

  // A reference with zero weights predicts the uniform distribution.
  if (spec.adapter) return;
  engine->part(Part::Reference);
  expectClose(toTensor(engine->divergences(batch, 1), at::kCPU),
              std::log(spec.vocabulary) - toTensor(scores.entropies, at::kCPU), "the divergences");
}

void checkEveryPlacement(const std::shared_ptr<const Kernels>& kernels) {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    EngineOptions options = optionsIn(dtype, kernels);
    checkPpoAgainstCpu(learnedPositionSpec(), options);
    checkPpoAgainstCpu(adapted(rotarySpec()), options);
    checkAgainstCpu(rotarySpec(), options);
    EngineOptions reusing = options;
    reusing.sampler.keptTokens = 200;
    checkAgainstCpu(rotarySpec(), reusing);
    checkAgainstCpu(adapted(rotarySpec(), 0.2), options);
    options.placement.float32Head = options.microBatch.recompute = true;
    checkAgainstCpu(learnedPositionSpec(), options);
    options.placement.zeroStage = 3, options.placement.offload = true;
    options.gatherForSampling = dtype == at::kFloat;
    checkAgainstCpu(rotarySpec(), options);
    checkAgainstCpu(adapted(learnedPositionSpec()), options);
  }
}

void expectSelfCheckPasses(const Kernels& kernels, at::ScalarType dtype, bool hasGraphs = true) {
  const std::vector<KernelCheck> checks = checkKernels(kernels, testDevice(), dtype);
  for (const auto& [kernel, passed, detail] : checks) check(passed, c10::str(kernel, " in ", dtype, ": ", detail));
  EXPECT((checks.back().kernel == "graphs") == hasGraphs);
}

GPU_TEST("every kernel is in the build and passes its self-check") {
  const std::string description = kernelsFor(testDevice())->describe();
  std::cout << "      on " << describeDevices().gpus[0].name << std::endl;
  check(description == "cuda", description);
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16})
    expectSelfCheckPasses(*kernelsFor(testDevice(), true), dtype);
}

GPU_TEST("sampling, training, saving and loading match the CPU") { checkEveryPlacement(nullptr); }

GPU_TEST("the portable kernels match the CPU") { checkEveryPlacement(std::make_shared<Kernels>()); }

GPU_TEST("recurrent layers and experts match the CPU") {
  // In bfloat16 some tokens pick other experts, so the self-check covers that type.
  EngineOptions options = optionsIn(at::kFloat);
  checkAgainstCpu(hybridSpec(), options);
  options.microBatch.recompute = options.placement.offload = true, options.placement.zeroStage = 3;
  checkAgainstCpu(adapted(hybridSpec()), options);
}

void checkGraphs(const ModelSpec& spec) {
  int64_t captures = 0, replays = 0;
  cuda::Runtime runtime = cuda::runtimeOf(testDevice());
  runtime.startCapturing = [&, start = runtime.startCapturing]() -> cuda::Capture {
    return [&, capture = start()](const std::function<void()>& work) -> GraphReplay {
      ++captures;
      return [&, replay = capture(work)] { ++replays, replay(); };
    };
  };
  EngineOptions options = optionsOver(runtime);
  const auto engine = randomEngine(spec, options);
  const Rollout replayed(*engine);
  // For 16 rows and for 8.
  EXPECT(captures == 2 && replays >= replayed.steps - 1);
  // Keeps the next cache from the memory of the last.
  const Tensor inTheWay = at::full({1 << 16}, NAN, testDevice());
  const Rollout again(*engine);
  EXPECT(captures == 2 && again.batch.tokens == replayed.batch.tokens && again.logprobs == replayed.logprobs);

  options.placement.zeroStage = 3, options.placement.offload = true, options.gatherForSampling = false;
  const Rollout direct(*randomEngine(spec, options));
  EXPECT(captures == 2);
  EXPECT(direct.batch.tokens == replayed.batch.tokens);
  checkClose(toTensor(replayed.logprobs, at::kCPU), toTensor(direct.logprobs, at::kCPU), 1e-2);
}

GPU_TEST("decode CUDA graphs are captured once for each batch size, and outlive the KV cache") {
  checkGraphs(rotarySpec());
  checkGraphs(hybridSpec());
}

GPU_TEST("a deeper model sends no more to the GPU in a pass") {
  const TrafficCounter counter;
  Batch batch;
  addPrompt(batch, randomTokens(70), {randomTokens(4), randomTokens(6)});
  addPrompt(batch, randomTokens(3), {randomTokens(2)});
  std::vector<int64_t> writes;
  for (const int64_t layers : {1, 3}) {
    ModelSpec spec = rotarySpec();
    spec.layers.resize(layers, spec.layers.front());
    const auto engine = randomEngine(spec, optionsIn(at::kBFloat16));
    const Traffic before = traffic;
    train(*engine, batch);
    EXPECT(traffic.flashCalls - before.flashCalls == 2 * layers);
    writes.push_back(traffic.writes - before.writes);
  }
  EXPECT(writes[0] > 0 && writes[0] == writes[1]);
}

GPU_TEST("a kernel that is wrong or throws falls back to the portable kernel, and is reported") {
  cuda::Runtime runtime = cuda::runtimeOf(testDevice());
  runtime.launch = [sound = runtime.launch](cuda::Task task) {
    if (auto* dropout = std::get_if<cuda::DropoutTask>(&task)) ++dropout->salt;
    TORCH_CHECK(!std::holds_alternative<cuda::SampleTask>(task), "no kernel image");
    sound(task);
  };
  runtime.startCapturing = [] {
    return [](const std::function<void()>& work) -> GraphReplay {
      work();
      return [] {};
    };
  };
  const auto kernels = std::make_shared<cuda::CudaKernels>(runtime);
  kernels->disableFaulty();
  const std::string description = kernels->describe();
  const Context context(description);
  for (const char* text : {"dropout off", "sampling off", "no kernel image", "graphs off"}) {
    EXPECT(description.find(text) != std::string::npos);
  }
  EXPECT(std::ranges::count(description, ';') == 3);
  checkAgainstCpu(rotarySpec(), optionsIn(at::kBFloat16, kernels));
}

/// Sizes that the kernels on tensor cores take, and three query heads for each key head.
ModelSpec tensorCoreSpec() {
  ModelSpec spec = rotarySpec();
  spec.width = 64;
  spec.layers.assign(2, {AttentionSpec{6, 2, 64, true, true, true}, MlpSpec{64, true, false}});
  spec.frequencies.clear();
  for (int j = 0; j < 32; ++j) spec.frequencies.push_back(std::pow(100.0f, -j / 32.0f));
  return spec;
}

GPU_TEST("the sampler runs on FlashInfer, and on the fallback if that is wrong") {
  for (const bool isWrong : {false, true}) {
    int64_t launches = 0;
    cuda::Runtime runtime = cuda::runtimeOf(testDevice());
    runtime.launchFlashInfer = [&, sound = runtime.launchFlashInfer](cuda::TileKind kind, cuda::PagedCall call) {
      ++launches;
      if (isWrong) call.scale *= 2;
      sound(kind, call);
    };
    const auto kernels = std::make_shared<cuda::CudaKernels>(runtime);
    kernels->disableFaulty();
    const Context context(kernels->describe());
    EXPECT(kernels->disabled().size() == isWrong && kernels->disabled().contains("paged-attention") == isWrong);
    launches = 0;
    EngineOptions options = optionsIn(at::kBFloat16, kernels);
    checkAgainstCpu(tensorCoreSpec(), options);
    // Reused activations include the kernel's log-sum-exps.
    options.sampler.keptTokens = 400;
    checkAgainstCpu(tensorCoreSpec(), options);
    EXPECT((launches == 0) == isWrong);
  }
}

GPU_TEST("without nvcc, or before sm_80, the rest of the back end works") {
  cuda::Runtime withoutNvcc = cuda::runtimeOf(testDevice()), older = withoutNvcc;
  withoutNvcc.launch = nullptr, withoutNvcc.launchFlashInfer = nullptr;
  expectSelfCheckPasses(cuda::CudaKernels(withoutNvcc), at::kBFloat16, /*hasGraphs=*/false);
  checkAgainstCpu(rotarySpec(), optionsOver(withoutNvcc));

  const int64_t before = traffic.flashCalls;
  older.hasBfloat16 = withoutNvcc.hasBfloat16 = false;
  older.launchFlashInfer = [](cuda::TileKind, const cuda::PagedCall&) { check(false, "FlashInfer needs sm_80"); };
  checkAgainstCpu(tensorCoreSpec(), optionsOver(older));
  checkAgainstCpu(rotarySpec(), optionsOver(withoutNvcc));
  EXPECT(traffic.flashCalls == before);
}

}  // namespace
}  // namespace cohort::test
