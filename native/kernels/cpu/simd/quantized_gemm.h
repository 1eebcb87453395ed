// The small-M GEMM for quantised weights. They are decoded into the cache a few rows at a time, and not transposed: the
// lanes run over the depth. Every result is summed in the same order, so it is batch-invariant.
#pragma once

#include "native/kernels/cpu/simd/gemm.h"
#include "native/kernels/cpu/simd/quantization.h"

namespace cohort::cpu {
namespace {

constexpr int kDotColumns = 4, kDotRows = kPanelVectors == 4 ? 4 : 2;

template <int kDistance>
constexpr int opposite(int lane) {
  return lane ^ kDistance;
}

template <int kDistance = kLanes / 2>
COHORT_INLINE float sumInPairs(Floats value) {
  if constexpr (kDistance == 0) {
    return value[0];
  } else {
    return sumInPairs<kDistance / 2>(value + shuffle<opposite<kDistance>>(value, value));
  }
}

/// The dot products of `kRows` rows of x with `kDotColumns` rows of w. The depth is whole vectors.
template <int kRows, typename T>
COHORT_INLINE void dotTile(Matrix<const T> x, const T* w, int64_t depth, float* results) {
  Floats sums[kRows][kDotColumns] = {};
  for (int64_t k = 0; k < depth; k += kLanes * kPerWord<T>) {
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      const Floats words = loadWords(x.data + i * x.stride + k);
#pragma GCC unroll 4
      for (int j = 0; j < kDotColumns; ++j)
        sums[i][j] = multiplyAdd<T>(sums[i][j], words, loadWords(w + j * depth + k));
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kDotColumns; ++i)
    results[i / kDotColumns * kSmallMBlock + i % kDotColumns] = sumInPairs(sums[i / kDotColumns][i % kDotColumns]);
}

template <typename T>
void quantizedGemm(const MatrixProduct<T>& product, const WeightData& w, int64_t rows, Span columns, T* values) {
  const int64_t depth = product.depth, width = rows > 2 * kDotRows ? kSmallMBlock : kDotColumns;
  float results[kDotRows * kSmallMBlock];
  for (int64_t first = columns.start; first < columns.start + columns.length; first += width) {
    const Span own{first, smaller(width, columns.start + columns.length - first)};
    dequantize(w, own, values);
    // A last tile that is not full multiplies zeros, since stale bits could be slow subnormals.
    __builtin_memset(values + own.length * depth, 0, (-own.length & (kDotColumns - 1)) * depth * sizeof(T));
    for (int64_t row = 0, count; row < rows; row += count) {
      count = rows - row >= kDotRows ? kDotRows : 1;
      const Matrix<const T> x{product.a.data + row * product.a.stride, product.a.stride};
      for (int64_t j = 0; j < own.length; j += kDotColumns) {
        count == 1 ? dotTile<1>(x, values + j * depth, depth, results + j)
                   : dotTile<kDotRows>(x, values + j * depth, depth, results + j);
      }
      writeOutput(product, {row, count}, own, {results, kSmallMBlock});
    }
  }
}

}  // namespace
}  // namespace cohort::cpu
