// Shared helpers of the fused CUDA kernels. Nothing in this folder includes libtorch, so nvcc compiles it in seconds.
// The host compiler includes it too, to fill in the task structs.
//
// A task runs on one thread block per row, and every thread of the block calls it. A `Block` provides `lane()`,
// `size()`, `sync()`, the warp shuffle `fromLane(x, lane)`, and the reductions `sum(x)` and `max(x)`, which give every
// thread a bit-identical result.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "native/kernels/arguments.h"

#if defined(__CUDACC__)
#define COHORT_DEVICE __device__ inline
#else
#define COHORT_DEVICE inline
#endif

namespace cohort::cuda {

COHORT_DEVICE uint32_t bitsOf(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

COHORT_DEVICE float floatOf(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

COHORT_DEVICE uint32_t mixBits(uint32_t bits) {
  bits = kMixFirst * (bits ^ bits >> 16);
  bits = kMixSecond * (bits ^ bits >> 15);
  return bits ^ bits >> 15;
}

/// Rounds to nearest, with ties to even.
COHORT_DEVICE uint16_t toBfloat16(float value) {
  const uint32_t bits = bitsOf(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

COHORT_DEVICE float fromBfloat16(uint16_t half) { return floatOf(uint32_t{half} << 16); }

/// Float32 or bfloat16 elements, accessed as floats. These kernels are memory-bound, so the branch costs nothing.
struct Array {
  void* data = nullptr;
  bool bfloat16 = false;

  COHORT_DEVICE float operator[](int64_t i) const {
    return bfloat16 ? fromBfloat16(static_cast<const uint16_t*>(data)[i]) : static_cast<const float*>(data)[i];
  }

  COHORT_DEVICE void set(int64_t i, float value) const {
    if (bfloat16) {
      static_cast<uint16_t*>(data)[i] = toBfloat16(value);
    } else {
      static_cast<float*>(data)[i] = value;
    }
  }

  /// `value` rounded to this array's dtype.
  COHORT_DEVICE float rounded(float value) const { return bfloat16 ? fromBfloat16(toBfloat16(value)) : value; }

  COHORT_DEVICE Array from(int64_t start) const {
    return {static_cast<char*>(data) + start * (bfloat16 ? 2 : 4), bfloat16};
  }
};

/// Block-stride loop over the indexes below `count`. A thread always gets the same indexes.
template <typename Block, typename Body>
COHORT_DEVICE void forEachStrided(const Block& block, int64_t count, Body body) {
  for (int64_t i = block.lane(); i < count; i += block.size()) body(i);
}

template <typename Block, typename Term>
COHORT_DEVICE float sumOver(const Block& block, int64_t count, Term term) {
  float sum = 0;
  forEachStrided(block, count, [&](int64_t i) { sum += term(i); });
  return block.sum(sum);
}

template <typename Block, typename Term>
COHORT_DEVICE float maxOver(const Block& block, int64_t count, Term term) {
  float largest = -INFINITY;
  forEachStrided(block, count, [&](int64_t i) { largest = fmaxf(largest, term(i)); });
  return block.max(largest);
}

}  // namespace cohort::cuda
