// The softmax of one row of logits, by one thread block in one sweep.
#pragma once

#include <cfloat>

#include "native/kernels/cuda/gpu/device.cuh"

namespace cohort::cuda {

/// Calls `use(i, values)` for each access to a row of `count` logits.
template <typename A, typename Use>
__device__ void sweepLogits(const void* logits, int count, Use use) {
  sweep<A, 2>(count, [&](int i) { return A::load(logits, i); }, use);
}

struct Softmax {
  float largest, logSumExp, entropy;
};

/// A NaN among the logits makes the last two NaN.
template <typename A>
__device__ Softmax softmaxOf(const void* logits, int count, float scale) {
  // The sums of p and of p log2 p, where the largest logit so far has p = 1.
  float largest = -FLT_MAX;
  Floats<2> sums = {};
  // Finite even for a logit of -infinity, so that p log2 p is 0.
  const auto logOf = [&](float logit, float base) {
    const float gap = (logit - base) * (scale * kLog2e);
    return gap < -200 ? -200 : gap;
  };
  const auto rebase = [&](float next) {
    const float shift = logOf(largest, next), factor = fastExp2(shift);
    sums = {sums[0] * factor, (sums[1] + shift * sums[0]) * factor};
    largest = next;
  };
  sweepLogits<A>(logits, count, [&](int, const auto& x) {
    float next = largest;
    for (const float logit : x.values) next = fmaxf(next, logit);
    rebase(next);
    for (const float logit : x.values) {
      const float log = logOf(logit, largest), p = fastExp2(log);
      sums[0] += p, sums[1] += p * log;
    }
  });
  rebase(reduceBlock<Max>(largest));
  sums = reduceBlock<Sum>(sums);
  return {largest, largest * scale + logf(sums[0]), logf(sums[0]) - kLn2 * sums[1] / sums[0]};
}

}  // namespace cohort::cuda
