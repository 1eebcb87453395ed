// Rearranges a matrix into the microkernel's right operand: rows of words, one row for each step along the depth.
#pragma once

#include "native/kernels/cpu/simd/bfloat16.h"

namespace cohort::cpu {
namespace {

template <int kHalf>
constexpr int zipped(int lane) {
  return lane % 2 * kLanes + kHalf * kLanes / 2 + lane / 2;
}

COHORT_INLINE void transposeBlock(Floats* block) {
  // Interleaving the two halves log2(lanes) times transposes the block.
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = shuffle<zipped<0>>(block[i], block[i + kLanes / 2]);
      next[2 * i + 1] = shuffle<zipped<1>>(block[i], block[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) block[i] = next[i];
  }
}

/// Loads up to kLanes rows of up to kLanes words, zero-padded. `block[i]` receives word i of every row.
template <typename T>
COHORT_INLINE void loadTransposed(const T* from, int64_t stride, int64_t rows, int64_t columns, Floats* block) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Shuffles across the halves of a register are slow here, so the loads do that part.
  if (rows == kLanes && columns == kLanes * kPerWord<T>) {
#pragma GCC unroll 2
    for (int half = 0; half < 8; half += 4) {
      const auto row = [&](int i) { return reinterpret_cast<const float*>(from + i * stride) + half; };
      Floats r[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) r[i] = _mm256_loadu2_m128(row(i + 4), row(i));
      const Floats low01 = _mm256_unpacklo_ps(r[0], r[1]), high01 = _mm256_unpackhi_ps(r[0], r[1]);
      const Floats low23 = _mm256_unpacklo_ps(r[2], r[3]), high23 = _mm256_unpackhi_ps(r[2], r[3]);
      block[half] = _mm256_shuffle_ps(low01, low23, 0x44);
      block[half + 1] = _mm256_shuffle_ps(low01, low23, 0xee);
      block[half + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
      block[half + 3] = _mm256_shuffle_ps(high01, high23, 0xee);
    }
    return;
  }
#endif
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) block[i] = i < rows ? loadWords(from + i * stride, columns) : Floats{};
  transposeBlock(block);
}

/// Packs `from` [count, depth] into `to`. `kPad` fills each row of `to` with zeros to whole vectors.
template <bool kPad = true, typename T>
void packTransposed(const T* from, int64_t stride, int64_t count, int64_t depth, Matrix<float> to) {
  forEachVector(count, [&](int64_t row, int64_t rows) {
    forEachVector(wordsFor<T>(depth), [&](int64_t word, int64_t words) {
      const int64_t column = word * kPerWord<T>;
      Floats block[kLanes];
      loadTransposed(from + row * stride + column, stride, rows, smaller(words * kPerWord<T>, depth - column), block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < words) store(to.data + (word + i) * to.stride + row, block[i], kPad ? kLanes : rows);
      }
    });
  });
}

/// Packs `depth` rows of `count` elements into `to`, padded with zeros to whole vectors. `row(k)` is row k's address.
template <typename T, typename Row>
COHORT_INLINE void packRows(Row row, int64_t depth, int64_t count, Matrix<float> to) {
  for (int64_t k = 0; k < depth; k += kPerWord<T>, to.data += to.stride) {
    const T *first = row(k), *second = kPerWord<T> == 2 && k + 1 < depth ? row(k + 1) : nullptr;
    forEachVector(count, [&](int64_t i, int64_t n) {
      store(to.data + i, interleave(first + i, second ? second + i : nullptr, n));
    });
  }
}

template <typename T>
void transpose(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to) {
  forEachVector(wordsFor<T>(rows), [&](int64_t word, int64_t words) {
    forEachVector(columns, [&](int64_t column, int64_t width) {
      Floats block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const int64_t row = (word + i) * kPerWord<T>, at = row * from.stride + column;
        prefetch(from.data, (at + kLanes * kPerWord<T> * from.stride) * sizeof(T));
        if (kPerWord<T> == 2) prefetch(from.data, (at + (2 * kLanes + 1) * from.stride) * sizeof(T));
        block[i] = i < words
                       ? interleave(from.data + at, row + 1 < rows ? from.data + at + from.stride : nullptr, width)
                       : Floats{};
      }
      transposeBlock(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < width) storeBytes(to.data + (column + i) * to.stride + word * kPerWord<T>, block[i], 4 * words);
      }
    });
  });
}

}  // namespace
}  // namespace cohort::cpu
