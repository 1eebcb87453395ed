// What all our kernels share: launching, 16-byte accesses and reductions.
#pragma once

#include <cuda_bf16.h>

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "native/kernels/cuda/gpu/launch.h"

namespace cohort::cuda {

inline constexpr int kWarp = 32, kMaxThreads = 1024;
inline constexpr unsigned kAllLanes = 0xffffffff;
inline constexpr float kLog2e = M_LOG2E, kLn2 = M_LN2;

/// Every kernel calls this once before it writes anything. In a CUDA graph the kernels ahead of it may still be
/// running until then, so it may read only what the graph does not write: weights, and the attention plan.
__device__ inline void waitForInputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

struct Grid {
  dim3 blocks;
  unsigned threads;
  size_t sharedBytes = 0;
};

template <typename Kind>
cudaError_t run(void (*kernel)(Kind), const Grid& grid, const Kind& task, const Queue& queue) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return cudaSuccess;
  if (grid.sharedBytes > 48 * 1024) {
    const cudaError_t error =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.sharedBytes);
    if (error != cudaSuccess) return error;
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.sharedBytes, queue.stream, &overlap, queue.overlaps};
  return cudaLaunchKernelEx(&config, kernel, task);
}

/// Whole warps for `count` items, up to `most` threads.
inline unsigned threadsFor(int64_t count, int most = kMaxThreads) {
  return std::clamp<int64_t>(divideUp(count, kWarp) * kWarp, kWarp, most);
}

template <int kCount>
struct Floats {
  float values[kCount];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

/// Two bfloat16 numbers, with `low` at the lower address.
__device__ inline uint32_t packPair(float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | uint32_t{pair.y} << 16;
}

/// Reads and writes `kCount` consecutive elements as floats, in one access.
template <bool kBfloat16, int kCount>
struct Access {
  using Element = std::conditional_t<kBfloat16, __nv_bfloat16, float>;
  using Values = Floats<kCount>;
  static constexpr int kWidth = kCount;
  static constexpr bool kIsBfloat16 = kBfloat16;

  __device__ static Element* at(const void* data, int64_t i) {
    return static_cast<Element*>(const_cast<void*>(data)) + i;
  }
  /// `value` rounded to the dtype.
  __device__ static float rounded(float value) { return static_cast<float>(static_cast<Element>(value)); }

  __device__ static Values load(const void* data, int64_t i = 0) {
    Values loaded;
    if constexpr (kCount == 1) {
      loaded[0] = static_cast<float>(*at(data, i));
    } else {
      constexpr int kPerAccess = 16 / sizeof(Element);
#pragma unroll
      for (int first = 0; first < kCount; first += kPerAccess) {
        const uint4 bits = *reinterpret_cast<const uint4*>(at(data, i + first));
        const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
        for (int j = 0; j < kPerAccess; ++j) {
          loaded[first + j] = __uint_as_float(!kBfloat16 ? words[j % 4]
                                              : j % 2    ? words[j / 2] & 0xffff0000
                                                         : words[j / 2] << 16);
        }
      }
    }
    return loaded;
  }

  __device__ static void store(void* data, int64_t i, const Values& v) {
    if constexpr (kCount == 1) {
      *at(data, i) = static_cast<Element>(v[0]);
    } else if constexpr (kBfloat16) {
      *reinterpret_cast<uint4*>(at(data, i)) = {packPair(v[0], v[1]), packPair(v[2], v[3]), packPair(v[4], v[5]),
                                                packPair(v[6], v[7])};
    } else {
#pragma unroll
      for (int j = 0; j < kCount; j += 4)
        *reinterpret_cast<float4*>(at(data, i + j)) = {v[j], v[j + 1], v[j + 2], v[j + 3]};
    }
  }
};

using Bfloat16x8 = Access<true, 8>;
/// Float32, as many at a time as `A`.
template <typename A>
using FloatsLike = Access<false, A::kWidth>;

/// Calls `body` with the widest `Access` that suits `format`.
template <typename Body>
cudaError_t withAccess(Format format, Body body) {
  if (format.bfloat16) return format.isAligned ? body(Bfloat16x8{}) : body(Access<true, 1>{});
  return format.isAligned ? body(Access<false, 4>{}) : body(Access<false, 1>{});
}

/// The same for tensors that are known to be aligned.
template <typename Body>
cudaError_t withWideAccess(bool bfloat16, Body body) {
  return bfloat16 ? body(Bfloat16x8{}) : body(Access<false, 4>{});
}

/// The fewest lanes, as a power of two, that have one access each to `size` elements.
template <typename A>
__host__ __device__ int lanesOver(int size) {
  int lanes = 1;
  while (lanes * A::kWidth < size) lanes *= 2;
  return lanes;
}

template <typename A>
__host__ __device__ int lanesPerHead(const DeltaNetSizes& sizes) {
  return lanesOver<A>(sizes.keySize > sizes.valueSize ? sizes.keySize : sizes.valueSize);
}

/// The values `term(0)`, `term(1)`... for one access.
template <typename A, typename Term>
__device__ typename A::Values valuesOf(Term term) {
  typename A::Values values;
#pragma unroll
  for (int j = 0; j < A::kWidth; ++j) values[j] = term(j);
  return values;
}

/// A block's pass over `count` elements: `use(i, read(i))` for each access. A thread always gets the same ones, and has
/// `kInFlight` reads under way at once.
template <typename A, int kInFlight, typename Read, typename Use>
__device__ void sweep(int count, Read read, Use use) {
  const int step = blockDim.x * A::kWidth;
  int i = threadIdx.x * A::kWidth;
#pragma unroll 1
  for (; i + (kInFlight - 1) * step < count; i += kInFlight * step) {
    decltype(read(i)) held[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) held[j] = read(i + j * step);
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) use(i + j * step, held[j]);
  }
#pragma unroll 1
  for (; i < count; i += step) use(i, read(i));
}

struct Sum {
  static constexpr float kNeutral = 0;
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
  static constexpr float kNeutral = -INFINITY;
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Over each aligned run of `lanes` lanes. Both lanes of an exchange combine the same two numbers, so all get a
/// bit-identical result.
template <typename Combine>
__device__ float reduceLanes(float value, int lanes = kWarp) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = Combine()(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <typename Combine, int kCount>
__device__ Floats<kCount> reduceBlock(Floats<kCount> values) {
  __shared__ float perWarp[kCount][kMaxThreads / kWarp];
  const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    const float own = reduceLanes<Combine>(values[j]);
    if (lane == 0) perWarp[j][threadIdx.x / kWarp] = own;
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kCount; ++j)
    values[j] = reduceLanes<Combine>(lane < blockDim.x / kWarp ? perWarp[j][lane] : Combine::kNeutral);
  // The next reduction must not overwrite what a slower warp has yet to read.
  __syncthreads();
  return values;
}

template <typename Combine>
__device__ float reduceBlock(float value) {
  return reduceBlock<Combine>(Floats<1>{value})[0];
}

/// One instruction, with a relative error of 2⁻²². Results below 2⁻¹²⁶ are 0.
__device__ inline float fastExp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

/// RMSNorm's last step. With a plain weight it rounds first, to match how those models were trained.
template <typename A>
__device__ float timesNormWeight(float unit, float weight, bool isZeroCentred) {
  return isZeroCentred ? unit * (1 + weight) : A::rounded(unit) * weight;
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + fastExp2(-kLog2e * x)); }

__device__ inline uint32_t mixBits(uint32_t bits) {
  bits = kMixFirst * (bits ^ bits >> 16);
  bits = kMixSecond * (bits ^ bits >> 15);
  return bits ^ bits >> 15;
}

__device__ inline PoolLocation locate(const Pool& pool) { return pool.current ? *pool.current : pool.location; }

}  // namespace cohort::cuda
