// The draw, with one thread block for each row. Without filters it reads the logits twice, and writes nothing.
//
// Top-p needs no threshold. The Gumbel-max winner among all tokens is also the winner of the nucleus if it lies inside,
// and if not, the nucleus has only likelier tokens. So one more sweep both checks a winner and finds the next.
#include "native/kernels/cuda/gpu/softmax.cuh"

namespace cohort::cuda {
namespace {

/// The uniform number behind the Exp(1) noise of `Kernels::sampleTokens`.
__device__ float uniformOf(uint64_t key, uint32_t token) {
  const uint32_t bits = mixBits(mixBits(token ^ static_cast<uint32_t>(key)) ^ static_cast<uint32_t>(key >> 32)) >> 1;
  return fminf((static_cast<float>(bits) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
}

/// The first token with the highest score.
struct Best {
  float score;
  int token = 0;

  __device__ void offer(float other, int id) {
    if (other > score) score = other, token = id;
  }

  /// Token ids are below 2^24, so a float holds them exactly.
  __device__ Best ofBlock() const {
    const float highest = reduceBlock<Max>(score);
    return {highest, static_cast<int>(-reduceBlock<Max>(score == highest ? -static_cast<float>(token) : -INFINITY))};
  }
};

/// The k-th largest logit, by radix selection on keys that are ordered like the floats.
template <typename A>
__device__ float kthLargest(const void* logits, int count, unsigned k) {
  constexpr int kBits = 11, kBins = 1 << kBits, kBinsPerLane = kBins / kWarp;
  __shared__ unsigned histogram[kBins], chosen[2];
  uint32_t prefix = 0, known = 0;
  for (int end = 32; end > (A::kIsBfloat16 ? 16 : 0); end -= kBits) {
    const int shift = max(end - kBits, 0);
    for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) histogram[bin] = 0;
    __syncthreads();
    sweepLogits<A>(logits, count, [&](int, const auto& x) {
      for (const float logit : x.values) {
        const uint32_t key = __float_as_uint(logit) ^ (signbit(logit) ? 0xffffffff : 0x80000000);
        if ((key & known) == prefix) atomicAdd(&histogram[(key & ~known) >> shift], 1);
      }
    });
    __syncthreads();
    if (const int lane = threadIdx.x; lane < kWarp) {
      unsigned own = 0, above = 0;
      for (int i = 0; i < kBinsPerLane; ++i) own += histogram[lane * kBinsPerLane + (i + lane) % kBinsPerLane];
      for (int other = 1; other < kWarp; ++other) above += __shfl_sync(kAllLanes, own, other) * (other > lane);
      if (above < k && k <= above + own) {
        int bin = (lane + 1) * kBinsPerLane - 1;
        for (; above + histogram[bin] < k; --bin) above += histogram[bin];
        chosen[0] = bin, chosen[1] = k - above;
      }
    }
    __syncthreads();
    prefix |= chosen[0] << shift, known = ~0u << shift, k = chosen[1];
  }
  return __uint_as_float((prefix ^ (prefix >> 31 ? 0x80000000 : 0xffffffff)) & (A::kIsBfloat16 ? 0xffff0000 : ~0u));
}

/// `largest` is the row's largest logit, or NaN if a penalty may have changed it. Bans tokens in place.
template <typename A>
__device__ int choose(void* logits, int count, const PackedRequest& request, const int32_t* ids, float largest) {
  const SamplingFilters& filters = request.filters;
  for (int i = threadIdx.x; i < request.banned.length; i += blockDim.x)
    *A::at(logits, ids[request.banned.start + i]) = -INFINITY;
  __syncthreads();
  if (filters.temperature == 0 || request.banned.length > 0 || isnan(largest)) {
    Best likeliest{-INFINITY};
    sweepLogits<A>(logits, count, [&](int i, const auto& x) {
      for (int j = 0; j < A::kWidth; ++j) likeliest.offer(x[j], i + j);
    });
    likeliest = likeliest.ofBlock();
    if (filters.temperature == 0) return likeliest.token;
    largest = likeliest.score;
  }

  const float scale = kLog2e / filters.temperature;
  float floor = filters.topK > 0 && filters.topK < count ? kthLargest<A>(logits, count, filters.topK) : -INFINITY;
  float nucleusMass = 0;
  for (int candidate = -1;;) {
    Best winner{0};
    float mass = 0;
    sweepLogits<A>(logits, count, [&](int i, const auto& x) {
#pragma unroll
      for (int j = 0; j < A::kWidth; ++j) {
        const float p = x[j] >= floor ? fastExp2((x[j] - largest) * scale) : 0, uniform = uniformOf(request.key, i + j);
        mass += p;
        // The noise is at least the uniform number, so few tokens need its logarithm.
        if (p > winner.score * uniform && p >= filters.minP) winner.offer(__fdividef(p, -log1pf(-uniform)), i + j);
      }
    });
    const int token = winner.ofBlock().token;
    if (filters.topP >= 1) return token;
    mass = reduceBlock<Sum>(mass);
    if (candidate < 0) nucleusMass = filters.topP * mass;
    if (candidate >= 0 && !(mass >= nucleusMass && mass > 0)) return candidate;
    candidate = token;
    const float logit = *A::at(logits, token);
    if (!(logit < largest && logit >= floor)) return candidate;
    floor = nextafterf(logit, INFINITY);
  }
}

template <typename A>
__global__ void __launch_bounds__(kMaxThreads, 1) draw(const SampleTask task) {
  waitForInputs();
  const int64_t row = blockIdx.x;
  const PackedRequest request = task.requests[row];
  const float scale = request.filters.temperature == 0 ? 1 : 1 / request.filters.temperature;
  auto* logits = A::at(task.logits, row * task.vocabulary);
  const Softmax softmax = softmaxOf<A>(logits, task.vocabulary, scale);
  int token = 0;
  if (const float penalty = request.filters.repetitionPenalty; penalty == 1) {
    token = choose<A>(logits, task.vocabulary, request, task.ids, softmax.largest);
  } else {
    // In float32, because a penalized logit must not be rounded.
    float* penalized = task.scratch + row * task.vocabulary;
    sweepLogits<A>(logits, task.vocabulary, [&](int i, const auto& x) { FloatsLike<A>::store(penalized, i, x); });
    __syncthreads();
    for (int i = threadIdx.x; i < request.seen.length; i += blockDim.x) {
      float& logit = penalized[task.ids[request.seen.start + i]];
      logit = logit < 0 ? logit * penalty : logit / penalty;
    }
    __syncthreads();
    token = choose<Access<false, (A::kWidth > 1 ? 4 : 1)>>(penalized, task.vocabulary, request, task.ids, NAN);
  }
  if (threadIdx.x != 0) return;
  task.tokens[row] = token;
  task.samples[row] = {token, static_cast<float>(logits[token]) * scale - softmax.logSumExp, softmax.entropy};
}

}  // namespace

template <>
cudaError_t launch(const SampleTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    using A = decltype(access);
    return run(draw<A>, {task.rows, threadsFor(task.vocabulary / A::kWidth)}, task, queue);
  });
}

}  // namespace cohort::cuda
