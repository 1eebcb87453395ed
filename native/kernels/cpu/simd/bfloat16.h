// bf16 in vectors: conversions, and the dot product.
//
// A GEMM's operands are vectors of 32-bit words, typed as floats. A word is one float32, or two bf16 values that are
// neighbours along the depth. Only `multiplyAdd` looks inside a word, so one kernel serves both types.
#pragma once

#include "native/kernels/cpu/simd/vector.h"

namespace cohort::cpu {
namespace {

#if defined(__AVX512BF16__)
constexpr bool kHasBfloat16Dot = true;
#else
constexpr bool kHasBfloat16Dot = false;
#endif

template <typename T>
constexpr int kPerWord = sizeof(float) / sizeof(T);

template <typename T>
COHORT_INLINE int64_t wordsFor(int64_t count) {
  return divideUp(count, kPerWord<T>);
}

typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));
constexpr uint32_t kUpperHalf = 0xffff0000;

COHORT_INLINE float toFloat(float value) { return value; }
COHORT_INLINE float toFloat(Bfloat16 value) { return __builtin_bit_cast(float, static_cast<uint32_t>(value) << 16); }

/// Each value in the lower half of a lane.
COHORT_INLINE Bits loadHalves(const Bfloat16* from, int64_t count) {
  Halves halves;
  if (count == kLanes) {
    __builtin_memcpy(&halves, from, sizeof halves);
  } else {
    const Floats padded = loadBytes(from, count * sizeof(Bfloat16));
    __builtin_memcpy(&halves, &padded, sizeof halves);
  }
  // GCC splits the generic conversion in two.
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

/// To the nearest bf16, with ties to even.
COHORT_INLINE Halves toHalves(Floats value) {
#if defined(__AVX512BF16__)
  return (Halves)_mm512_cvtneps_pbh(value);
#else
  const Bits bits = (Bits)value, nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(value == value ? nearest : Bits{} + 0x7fc0, Halves);
#endif
}

COHORT_INLINE Floats load(const Bfloat16* from, int64_t count = kLanes) {
  return (Floats)(loadHalves(from, count) << 16);
}

COHORT_INLINE void store(Bfloat16* to, Floats value, int64_t count = kLanes) {
  const Halves halves = toHalves(value);
  __builtin_memcpy(to, &halves, count * sizeof(Bfloat16));
}

/// The words of `count` consecutive elements.
template <typename T>
COHORT_INLINE Floats loadWords(const T* from, int64_t count = kLanes * kPerWord<T>) {
  return loadBytes(from, count * sizeof(T));
}

COHORT_INLINE Floats splatWord(const void* from) {
  uint32_t word;
  __builtin_memcpy(&word, from, sizeof word);
  return (Floats)(Bits{} + word);
}

/// Words whose depth runs down the rows: `count` columns of `first`, and in bf16 of `second`, which is zero if null.
COHORT_INLINE Floats interleave(const float* first, const float*, int64_t count) { return load(first, count); }

COHORT_INLINE Floats interleave(const Bfloat16* first, const Bfloat16* second, int64_t count) {
  return (Floats)(loadHalves(first, count) | (second ? loadHalves(second, count) << 16 : Bits{}));
}

/// The same for rows that are still in float32. `row(i)` is called for each i below `kPerWord`, in order.
template <typename T, typename Row>
COHORT_INLINE Floats interleaveRounded(Row row) {
  if constexpr (kPerWord<T> == 1) {
    return row(0);
  } else {
    T rounded[2][kLanes];
    store(rounded[0], row(0));
    store(rounded[1], row(1));
    return interleave(rounded[0], rounded[1], kLanes);
  }
}

/// Adds the dot product of each pair of words to a lane of `sum`.
template <typename T>
COHORT_INLINE Floats multiplyAdd(Floats sum, Floats a, Floats b) {
  if constexpr (kPerWord<T> == 1) {
    return sum + a * b;
  } else {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    sum += (Floats)((Bits)a & kUpperHalf) * (Floats)((Bits)b & kUpperHalf);
    return sum + (Floats)((Bits)a << 16) * (Floats)((Bits)b << 16);
#endif
  }
}

/// The same with the word at `a` in every lane, for a word that is used only once.
template <typename T>
COHORT_INLINE Floats multiplyAddWord(Floats sum, const T* a, Floats b) {
#if defined(__AVX512BF16__) && !defined(__clang__)
  // GCC does not fold the broadcast into this instruction.
  if constexpr (kPerWord<T> == 2) {
    asm("vdpbf16ps %1%{1to16%}, %2, %0" : "+v"(sum) : "m"(*reinterpret_cast<const char(*)[4]>(a)), "v"(b));
    return sum;
  }
#endif
  return multiplyAdd<T>(sum, splatWord(a), b);
}

}  // namespace
}  // namespace cohort::cpu
