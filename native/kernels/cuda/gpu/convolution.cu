// DeltaNet's causal convolution, with its SiLU, norms and gates. See delta_rule_tasks.h.
#include "native/kernels/cuda/gpu/device.cuh"

namespace cohort::cuda {
namespace {

constexpr int kThreads = 128;

template <typename A>
__device__ void* cachedRow(const ConvolveTask& task, int64_t row) {
  return A::at(task.location ? task.location->data : task.cached, row * task.channels);
}

/// The row that an entry of the history names.
template <typename A>
__device__ const void* rowOf(const ConvolveTask& task, int entry) {
  return entry >= 0 ? A::at(task.input, entry * task.inputStride) : cachedRow<A>(task, COHORT_CACHED_ROW(entry));
}

__host__ __device__ int headsOf(const DeltaNetSizes& sizes) { return 2 * sizes.keyHeads + sizes.valueHeads; }

template <typename A>
__device__ void writeGates(const ConvolveTask& task, int64_t token, int head) {
  using One = Access<A::kIsBfloat16, 1>;
  const int heads = task.sizes.valueHeads;
  const float logit = One::load(task.gates, (2 * token + 1) * heads + head)[0] + One::load(task.timeBias, head)[0];
  task.logDecay[token * heads + head] =
      -expf(One::load(task.logRate, head)[0]) * (logit > 20 ? logit : log1pf(expf(logit)));
  task.beta[token * heads + head] = 1 / (1 + expf(-One::load(task.gates, 2 * token * heads + head)[0]));
}

/// Some lanes have one head of one token, with one access each.
template <typename A>
__global__ void __launch_bounds__(kThreads) convolve(const ConvolveTask task) {
  waitForInputs();
  const DeltaNetSizes sizes = task.sizes;
  const int lanes = lanesPerHead<A>(sizes), column = threadIdx.x % lanes * A::kWidth;
  const unsigned group = blockIdx.x * (kThreads / lanes) + threadIdx.x / lanes;
  const int token = group / headsOf(sizes), head = group % headsOf(sizes), valueHead = head - 2 * sizes.keyHeads;
  const bool isValue = valueHead >= 0,
             works = token < task.tokens && column < (isValue ? sizes.valueSize : sizes.keySize);
  const int channel = min(head, 2 * sizes.keyHeads) * sizes.keySize + max(valueHead, 0) * sizes.valueSize + column;
  const int64_t own = int64_t{token} * task.channels + channel;

  typename A::Values sum = {};
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    const int entry = !works ? kNoToken : tap < kHistory ? task.history[token * kHistory + tap] : token;
    if (entry == kNoToken) continue;
    const auto x = A::load(rowOf<A>(task, entry), channel), w = A::load(task.weight, tap * task.channels + channel);
    sum = valuesOf<A>([&](int j) { return sum[j] + x[j] * w[j]; });
  }
  const auto open = valuesOf<A>([&](int j) { return sigmoid(sum[j]); });
  const auto value = valuesOf<A>([&](int j) { return sum[j] * open[j]; });
  const auto dot = [&](const typename A::Values& other) {
    float total = 0;
    for (int j = 0; j < A::kWidth; ++j) total += value[j] * other[j];
    return reduceLanes<Sum>(total, lanes);
  };
  const float squares = dot(value) + kUnitEpsilon;
  const float scale = isValue ? 1 : rsqrtf(squares * (head < sizes.keyHeads ? sizes.keySize : 1));
  if (!task.gradInput) {
    if (works) A::store(task.output, own, valuesOf<A>([&](int j) { return value[j] * scale; }));
    if (works && isValue && column == 0) writeGates<A>(task, token, valueHead);
    return;
  }
  const auto grad = works ? A::load(task.output, own) : typename A::Values{};
  const float along = dot(grad), share = isValue ? 0 : along / squares;
  if (!works) return;
  A::store(task.output, own, valuesOf<A>([&](int j) {
             return (grad[j] - value[j] * share) * scale * (open[j] + value[j] * (1 - open[j]));
           }));
}

template <typename A>
__global__ void __launch_bounds__(kThreads) storeHistory(const StoreHistoryTask task) {
  waitForInputs();
  const int row = task.stores[2 * blockIdx.x], channel = (blockIdx.y * kThreads + threadIdx.x) * A::kWidth;
  if (row < 0 || channel >= task.channels) return;
  A::store(cachedRow<A>(task, row), channel, A::load(rowOf<A>(task, task.stores[2 * blockIdx.x + 1]), channel));
}

/// A thread has some channels of a range of tokens.
template <typename A>
__global__ void __launch_bounds__(kThreads) tapsBackward(const TapsBackwardTask task) {
  waitForInputs();
  const int channel = (blockIdx.y * kThreads + threadIdx.x) * A::kWidth;
  if (channel >= task.channels) return;
  const auto gradOf = [&](int64_t token) { return A::load(task.output, token * task.channels + channel); };
  typename A::Values weights[kTaps], sums[kTaps] = {};
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) weights[tap] = A::load(task.weight, tap * task.channels + channel);
  const int64_t length = divideUp(task.tokens, task.parts), end = min((blockIdx.x + 1) * length, int64_t{task.tokens});
  for (int64_t token = blockIdx.x * length; token < end; ++token) {
    const auto x = A::load(task.input, token * task.inputStride + channel);
    const int32_t* offsets = task.readerOffsets + token * kHistory;
    typename A::Values total = {};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      auto grad = tap == kHistory ? gradOf(token) : typename A::Values{};
      for (int i = offsets[tap]; tap < kHistory && i < offsets[tap + 1]; ++i) {
        const auto more = gradOf(task.readers[i]);
        grad = valuesOf<A>([&](int j) { return grad[j] + more[j]; });
      }
      total = valuesOf<A>([&](int j) { return total[j] + grad[j] * weights[tap][j]; });
      sums[tap] = valuesOf<A>([&](int j) { return sums[tap][j] + grad[j] * x[j]; });
    }
    A::store(task.gradInput, token * task.inputStride + channel, total);
  }
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap)
    FloatsLike<A>::store(task.partialSums, (int64_t{blockIdx.x} * kTaps + tap) * task.channels + channel, sums[tap]);
}

template <typename A>
Grid overChannels(int rows, int channels) {
  return {dim3(rows, divideUp(channels, kThreads * A::kWidth)), threadsFor(channels / A::kWidth, kThreads)};
}

}  // namespace

template <>
cudaError_t launch(const ConvolveTask& task, const Queue& queue) {
  return withWideAccess(task.bfloat16, [&](auto access) {
    using A = decltype(access);
    const int64_t threads = int64_t{task.tokens} * headsOf(task.sizes) * lanesPerHead<A>(task.sizes);
    return run(convolve<A>, {divideUp(threads, kThreads), kThreads}, task, queue);
  });
}

template <>
cudaError_t launch(const StoreHistoryTask& task, const Queue& queue) {
  return withWideAccess(task.bfloat16, [&](auto access) {
    return run(storeHistory<decltype(access)>, overChannels<decltype(access)>(task.count, task.channels), task, queue);
  });
}

template <>
cudaError_t launch(const TapsBackwardTask& task, const Queue& queue) {
  return withWideAccess(task.bfloat16, [&](auto access) {
    return run(tapsBackward<decltype(access)>, overChannels<decltype(access)>(task.parts, task.channels), task, queue);
  });
}

}  // namespace cohort::cuda
