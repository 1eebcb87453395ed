// Tensor cores for one warp, from sm_80. Lane 4g + t holds:
// - of A [16, 16], the pairs of columns at 2t and 2t + 8 in rows g and g + 8;
// - of B [16, 8], the pairs of rows at 2t and 2t + 8 in column g;
// - of the sums [16, 8], columns 2t and 2t + 1 in rows g and g + 8.
// The order along the inner dimension does not matter if both operands have the same, so a lane can take its part from
// one 16-byte load, with no shared memory in between.
#pragma once

#include "native/kernels/cuda/gpu/device.cuh"

namespace cohort::cuda {

/// sums += A B. On an older GPU it does nothing, which fails the self-check and leaves the context usable.
__device__ inline void mma([[maybe_unused]] float* sums, [[maybe_unused]] uint4 a, [[maybe_unused]] uint32_t b0,
                           [[maybe_unused]] uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

/// The same over 32 inner elements, of which the lane has 8 from rows g and g + 8 of A and from column g of B.
__device__ inline void mmaWide(float* sums, uint4 upper, uint4 lower, uint4 b) {
  mma(sums, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
  mma(sums, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}

/// A 16-byte load that stays where it is written, ahead of the work that hides its latency.
__device__ inline uint4 loadEarly(const void* address) {
  uint4 bits;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(address));
  return bits;
}

/// The same for weights and cached keys, which are evicted first, so that they do not push activations out of L2.
__device__ inline uint4 stream(const void* address) {
  uint4 bits;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(address));
  return bits;
}

/// The online softmax of one row, whose scores are spread over four lanes. Scores are in base 2.
struct OnlineSoftmax {
  float largest = -INFINITY, laneTotal = 0;

  /// Takes in this lane's largest new score, and returns the factor for the sums so far.
  __device__ float raise(float laneLargest) {
    const float next = fmaxf(largest, reduceLanes<Max>(laneLargest, 4)), decay = fastExp2(largest - next);
    largest = next;
    laneTotal *= decay;
    return decay;
  }

  __device__ float weight(float score) {
    const float weight = fastExp2(score - largest);
    laneTotal += weight;
    return weight;
  }

  __device__ float total() const { return reduceLanes<Sum>(laneTotal, 4); }
};

}  // namespace cohort::cuda
