// The CUDA caching allocator's memory use, and OOM handling on a GPU.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "native/device.h"
#include "native/kernels/cuda/runtime.h"
#include "test/native/models.h"

namespace cohort::test {
namespace {

constexpr int64_t kMiB = 1 << 20;

auto statistics() { return c10::cuda::CUDACachingAllocator::getDeviceStats(testDevice().index()); }
int64_t allocated() { return statistics().allocated_bytes[0].current; }

int64_t reservedWithoutCache() {
  releaseCachedMemory(testDevice());
  return statistics().reserved_bytes[0].current;
}

Tensor block(int64_t bytes) { return at::empty({bytes}, at::dtype(at::kByte).device(testDevice())); }

/// Rows that stop almost at once.
SampleRequest briefRequest(int64_t rows, int64_t maxTokens) {
  SampleRequest request;
  request.prompt = {1, 2, 3}, request.members = {0, rows}, request.key = {1}, request.maxTokens = maxTokens;
  for (int32_t token = 0; token < 53; token += 2) request.stopTokens.push_back(token);
  return request;
}

int64_t drain(Engine& engine) {
  int64_t rows = 0;
  while (engine.sampling()) rows += std::ssize(engine.advanceSampler());
  return rows;
}

GPU_TEST("a limit makes the allocator give up its cache, and then refuse") {
  const int64_t before = reservedWithoutCache();
  {
    const AllocatorLimit limit(testDevice(), before + 100 * kMiB);
    for (const int64_t size : {60, 70, 80}) block(size * kMiB);
    EXPECT(statistics().reserved_bytes[0].current <= before + 100 * kMiB);
    EXPECT(!runsWithoutOom(0, [] { block(120 * kMiB); }));
  }
  EXPECT(statistics().reserved_bytes[0].current == before);
  EXPECT(runsWithoutOom(0, [] { block(120 * kMiB); }));
}

GPU_TEST("a KV cache that the GPU has no room for is halved until it fits") {
  EngineOptions options;
  options.placement.dtype = at::kBFloat16, options.sampler.cacheTokens = 1 << 24;
  // A page of 8 MiB for each row, so 512 MiB in all.
  options.sampler.pageSize = 1 << 15;
  options.allocatorBytes = reservedWithoutCache() + 300 * kMiB;
  const auto engine = randomEngine(rotarySpec(), options);
  std::vector<SampleRequest> requests(64, briefRequest(1, 5));
  for (int32_t id = 0; id < 64; ++id) requests[id].id = id, requests[id].prompt = {id / 8, id % 8};
  engine->submit(requests);
  EXPECT(drain(*engine) == 64 && engine->limits().sampler.rows < 64);
}

GPU_TEST("sampling frees the gradients, unless some have accumulated") {
  const auto engine = randomEngine(rotarySpec());
  const int64_t gradientBytes = engine->reserve().gradients, before = allocated();
  engine->submit({briefRequest(2, 5)});
  EXPECT(before - allocated() >= gradientBytes);
  drain(*engine);

  Batch batch;
  addPrompt(batch, randomTokens(4), {randomTokens(6)});
  LossTargets targets;
  targets.advantages = targets.weights = {1};
  engine->forwardBackward(batch, targets, {}, 1);
  const Tensor gradient = flatten(engine->part(Part::Gradients));
  engine->submit({briefRequest(2, 5)});
  drain(*engine);
  checkClose(flatten(engine->part(Part::Gradients)), gradient, 0);
}

GPU_TEST("sampling keeps the gradients if the plan has room for them") {
  EngineOptions options;
  options.keepsGradients = true;
  const auto engine = randomEngine(rotarySpec(), options);
  engine->reserve();
  const int64_t before = allocated();
  engine->submit({briefRequest(2, 5)});
  EXPECT(allocated() == before);
}

GPU_TEST("engines that come and go leave no memory behind") {
  std::vector<int64_t> left;
  for (int round = 0; round < 3; ++round) {
    auto engine = randomEngine(rotarySpec());
    engine->submit({briefRequest(2, 5)});
    drain(*engine);
    engine.reset();
    left.push_back(allocated());
  }
  EXPECT(left[2] == left[0]);
}

GPU_TEST("a capture that fails leaves the allocator and the stream as they were") {
  const std::function<void()> faults[] = {[] { c10::cuda::getCurrentCUDAStream().synchronize(); },
                                          [] { cudaStreamSynchronize(c10::cuda::getCurrentCUDAStream()); },
                                          [] { throw std::runtime_error("no CUDA error"); }};
  const cuda::Runtime runtime = cuda::runtimeOf(testDevice());
  const Tensor count = at::zeros({1}, testDevice());
  runtime.startCapturing()([&] { count.add_(1); });
  const int64_t before = reservedWithoutCache();
  for (const auto& fault : faults) {
    bool threw = false;
    try {
      runtime.startCapturing()([&, runs = 0]() mutable {
        block(30 * kMiB);
        if (++runs == 2) fault();
      });
    } catch (const std::exception&) {
      threw = true;
    }
    EXPECT(threw);
    block(50 * kMiB);
    EXPECT(reservedWithoutCache() == before);
  }
  const GraphReplay replay = runtime.startCapturing()([&] { count.add_(1); });
  count.zero_();
  replay(), replay();
  EXPECT(count.item<float>() == 2);
}

}  // namespace
}  // namespace cohort::test
