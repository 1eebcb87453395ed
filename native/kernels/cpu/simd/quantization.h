// NF4 and FP8 weights, to and from their values.
#pragma once

#include "native/kernels/cpu/simd/bfloat16.h"

namespace cohort::cpu {
namespace {

constexpr float kLevels[16] = COHORT_NF4_LEVELS;

/// Lane i gets entry `index[i] % 16` of a table that lies in 16 / kLanes vectors.
COHORT_INLINE Floats lookUp(const Floats* table, Bits index) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)index, table[0]);
#elif defined(__AVX2__)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table[0], (__m256i)index),
                          _mm256_permutevar8x32_ps(table[1], (__m256i)index), (Floats)(index << 28));
#else
  Floats values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = table[index[lane] % 16 / kLanes][index[lane] % kLanes];
  return values;
#endif
}

constexpr uint32_t nibbleShift(int lane) { return 4 * (lane % 8 ^ 1); }

/// The codes of kLanes values, each in the low bits of its lane.
COHORT_INLINE Bits nibblesAt(const uint8_t* codes) {
  uint32_t words[2] = {};
  __builtin_memcpy(words, codes, kLanes / 2);
  const Bits both = kLanes <= 8                       ? Bits{} + words[0]
                    : Ints{COHORT_EACH_LANE(int)} < 8 ? Bits{} + words[0]
                                                      : Bits{} + words[1];
  return both >> Bits{COHORT_EACH_LANE(nibbleShift)};
}

template <typename T>
COHORT_INLINE void decodeNf4(const uint8_t* codes, float scale, T* output) {
  Floats table[16 / kLanes];
  for (int i = 0; i < 16 / kLanes; ++i) table[i] = load(kLevels + i * kLanes) * scale;
#if defined(__AVX512BF16__)
  // Rounding the 16 levels first lets one instruction look up 32 values.
  if constexpr (kPerWord<T> == 2) {
    const __m512i levels = _mm512_maskz_broadcast_i64x4(0xff, (__m256i)toHalves(table[0]));
    for (int i = 0; i < kNf4Block; i += 32) {
      const Bits bytes = (Bits)_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128((const __m128i*)(codes + i / 2)));
      _mm512_storeu_si512(output + i, _mm512_permutexvar_epi16((__m512i)(bytes >> 4 | bytes << 16), levels));
    }
    return;
  }
#endif
#pragma GCC unroll 4
  for (int i = 0; i < kNf4Block; i += kLanes) store(output + i, lookUp(table, nibblesAt(codes + i / 2)));
}

COHORT_INLINE Floats decodeFp8(const uint8_t* codes) {
#if defined(__AVX512F__)
  const Bits bytes = (Bits)_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128((const __m128i*)codes));
#else
  Bits bytes{};
  for (int lane = 0; lane < kLanes; ++lane) bytes[lane] = codes[lane];
#endif
  const Bits size = bytes & 0x7f;
  // A subnormal is converted as an integer, because multiplying a subnormal float is slow.
  const Floats magnitude =
      size < 8 ? __builtin_convertvector((Ints)size, Floats) * 0x1p-9f : (Floats)((size << 20) + (120 << 23));
  return size == 0x7f ? splat(__builtin_nanf("")) : (Floats)((Bits)magnitude | (bytes & 0x80) << 24);
}

template <typename T>
void dequantize(const WeightData& w, Span rows, T* output) {
  const int64_t block = w.block, first = rows.start * w.columns / block, count = rows.length * w.columns / block;
  const bool isNf4 = w.format == WeightFormat::Nf4;
  const int64_t bytes = isNf4 ? block / 2 : block;
  const uint8_t* codes = static_cast<const uint8_t*>(w.values) + first * bytes;
  const float* scales = w.scales + first;
  for (int64_t i = 0; i < count; ++i, codes += bytes, output += block) {
    prefetchRange(codes, kLeadBytes, bytes);
    if (isNf4) {
      decodeNf4(codes, scales[i], output);
    } else {
      for (int64_t j = 0; j < block; j += kLanes) store(output + j, decodeFp8(codes + j) * scales[i]);
    }
  }
}

template <typename T>
void quantizeNf4(const T* values, Span blocks, uint8_t* codes, float* scales) {
  for (int64_t block = blocks.start; block < blocks.start + blocks.length; ++block) {
    const T* x = values + block * kNf4Block;
    Floats largest{};
    for (int i = 0; i < kNf4Block; i += kLanes) largest = larger((Floats)((Bits)load(x + i) & 0x7fffffff), largest);
    scales[block] = maxOf(largest);
    const float inverse = 1 / larger(scales[block], __FLT_MIN__);
    for (int i = 0; i < kNf4Block; i += kLanes) {
      const Floats scaled = load(x + i) * inverse;
      Ints code{};
#pragma GCC unroll 15
      for (int level = 1; level < 16; ++level) code -= scaled > (kLevels[level - 1] + kLevels[level]) / 2;
      uint8_t* pairs = codes + (block * kNf4Block + i) / 2;
#pragma GCC unroll 8
      for (int lane = 0; lane < kLanes; lane += 2) pairs[lane / 2] = code[lane] << 4 | code[lane + 1];
    }
  }
}

}  // namespace
}  // namespace cohort::cpu
