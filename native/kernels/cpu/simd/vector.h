// A vector of floats as wide as the instruction set that this source is being compiled for.
//
// Everything under simd/ has internal linkage and uses no standard-library template. Otherwise the linker could
// keep the AVX-512 copy of an inline function and hand it to a processor that cannot run it.
#pragma once

#include "native/kernels/cpu/routines.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define COHORT_INLINE inline __attribute__((always_inline))

namespace cohort::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kPanelVectors = 4;
#define COHORT_EACH_LANE(f) \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kPanelVectors = 2;
#define COHORT_EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
constexpr int kLanes = 4;
constexpr int kPanelVectors = 2;
#define COHORT_EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

/// The number of GEMM output columns that the registers hold at once.
constexpr int kPanel = kLanes * kPanelVectors;
constexpr int kLineBytes = 64;
constexpr int kLineFloats = kLineBytes / sizeof(float);
/// What memory delivers to a core within its latency, and so how far a stream of prefetches should lead.
constexpr int64_t kLeadBytes = 4096;
constexpr float kInfinity = __builtin_inff();

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef float UnalignedFloats __attribute__((vector_size(kLanes * 4), aligned(1), may_alias));

/// Lane i of the result is lane `kSource(i)` of a and b laid end to end.
template <int (*kSource)(int)>
COHORT_INLINE Floats shuffle(Floats a, Floats b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, COHORT_EACH_LANE(kSource));
#else
  constexpr Ints kSources{COHORT_EACH_LANE(kSource)};
  return __builtin_shuffle(a, b, kSources);
#endif
}

template <typename T>
COHORT_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
COHORT_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

COHORT_INLINE int64_t vectorsFor(int64_t count) { return divideUp(count, kLanes); }

COHORT_INLINE Floats splat(float value) { return value - Floats{}; }

/// A vector of the first `bytes` at `from`, and zeros after them.
COHORT_INLINE Floats loadBytes(const void* from, int64_t bytes) {
  if (bytes == sizeof(Floats)) return *static_cast<const UnalignedFloats*>(from);
#if defined(__AVX512F__)
  return (Floats)_mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
#else
  Floats padded{};
  __builtin_memcpy(&padded, from, bytes);
  return padded;
#endif
}

COHORT_INLINE void storeBytes(void* to, Floats value, int64_t bytes) {
  if (bytes == sizeof(Floats)) {
    *static_cast<UnalignedFloats*>(to) = value;
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, (__m512i)value);
#else
  __builtin_memcpy(to, &value, bytes);
#endif
}

/// Lanes from `count` on are zero.
COHORT_INLINE Floats load(const float* from, int64_t count = kLanes) { return loadBytes(from, count * sizeof(float)); }

COHORT_INLINE void store(float* to, Floats value, int64_t count = kLanes) {
  storeBytes(to, value, count * sizeof(float));
}

/// Replaces the lanes from `count` on with `fill`.
COHORT_INLINE Floats filled(Floats value, int64_t count, float fill) {
  return count >= kLanes ? value : Ints{COHORT_EACH_LANE(int)} < static_cast<int>(count) ? value : splat(fill);
}

/// Hides where a pointer came from. In an unrolled loop GCC would otherwise keep every address apart, and spill them.
template <typename T>
COHORT_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

/// Asks for the cache line `bytes` after `base`, which need not be a valid address.
COHORT_INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
  // GCC takes a function that only prefetches to have no effect, and drops its calls.
  asm volatile("");
}

COHORT_INLINE void prefetchRange(const void* base, int64_t offset, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLineBytes) prefetch(base, offset + at);
}

/// Calls `body(offset, lanes)` for each whole vector of `count` floats, then for the rest.
template <typename Body>
__attribute__((flatten)) inline void forEachVector(int64_t count, Body body) {
  int64_t offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) body(offset, int64_t{kLanes});
  if (offset < count) body(offset, (count - offset) % kLanes);
}

COHORT_INLINE float sumOf(Floats value) {
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += value[lane];
  return total;
}

COHORT_INLINE float maxOf(Floats value) {
  float most = value[0];
  for (int lane = 1; lane < kLanes; ++lane) most = larger(value[lane], most);
  return most;
}

COHORT_INLINE bool anyGreater(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)) != 0;
#else
  const Ints greater = a > b;
  return (greater[0] | greater[1] | greater[2] | greater[3]) != 0;
#endif
}

COHORT_INLINE Floats squareRoot(Floats value) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, value);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(value);
#else
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = __builtin_sqrtf(value[lane]);
  return value;
#endif
}

/// e^x to about 2e-7. Exactly 0 below -87, which masking relies on; NaN stays NaN.
COHORT_INLINE Floats exponential(Floats x) {
  const Floats bounded = smaller(splat(88), larger(splat(-87), x));
  // Adding 1.5 * 2^23 rounds to an integer and leaves that integer in the low bits.
  constexpr float kRounder = 12582912.0f;
  const Floats shifted = bounded * 1.44269504f + kRounder;
  const Floats power = shifted - kRounder;
  // ln 2 in two parts, the first short enough for its product to be exact.
  const Floats r = bounded - power * 0.693359375f + power * 2.12194440e-4f;
  Floats series = r * (1.0f / 720) + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  const Floats twoToPower = (Floats)(((Bits)shifted + 127) << 23);
  return x < -87.0f ? Floats{} : series * twoToPower;
}

COHORT_INLINE Bits mix(Bits bits) {
  bits = (bits ^ (bits >> 16)) * kMixFirst;
  bits = (bits ^ (bits >> 15)) * kMixSecond;
  return bits ^ (bits >> 15);
}

/// Counter-based RNG: random bits for the element indexes from `first` on, as a hash of the index and the two keys.
COHORT_INLINE Bits randomBits(int64_t first, uint32_t inner, uint32_t outer) {
  const Bits lanes{COHORT_EACH_LANE(uint32_t)};
  return mix(mix((lanes + static_cast<uint32_t>(first)) ^ inner) ^ outer);
}

}  // namespace
}  // namespace cohort::cpu
