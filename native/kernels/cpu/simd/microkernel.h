// The register-blocked GEMM microkernel behind the GEMMs and attention.
//
// The left operand is broadcast one word at a time, so it can have any strides and is never repacked. Each result is
// one chain of multiply-adds in depth order, so it is batch-invariant.
#pragma once

#include "native/kernels/cpu/simd/pack.h"

namespace cohort::cpu {
namespace {

/// c[i, j] (+)= Σ_k (the word at a[i * aRow + k * aDepth]) · b[k * bDepth + j], for k below `words`
template <typename T>
struct Gemm {
  const T* a;
  int64_t aRow, aDepth;
  const float* b;
  int64_t bDepth;
  float* c;
  int64_t cRow;
  int64_t words;
};

enum class Mode { Overwrite, Accumulate };

/// What a tile prefetches of the next tile's rows of `a`, whose words must then be adjacent.
enum class Ahead {
  Nothing,
  Rows,
  /// The rows are adjacent too, and still in main memory. `b` is one packed panel, as wide as the tile.
  Stream,
};

/// sums[i][j] += the word at column[i * stride] · vector j of `row`
template <int kRows, int kVectors, typename T>
COHORT_INLINE void addProducts(Floats (&sums)[kRows][kVectors], const T* column, int64_t stride, const float* row) {
  Floats right[kVectors];
#pragma GCC unroll 4
  for (int j = 0; j < kVectors; ++j) right[j] = load(row + j * kLanes);
  const T* four = column;
#pragma GCC unroll 12
  for (int i = 0; i < kRows; ++i) {
    if constexpr (kVectors == 1) {
      if (i % 4 == 0) four = opaque(column + i * stride);
      sums[i][0] = multiplyAddWord(sums[i][0], four + i % 4 * stride, right[0]);
      continue;
    }
    const Floats left = splatWord(column + i * stride);
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) sums[i][j] = multiplyAdd<T>(sums[i][j], left, right[j]);
  }
}

template <Mode kMode, int kRows, int kVectors, Ahead kAhead = Ahead::Nothing, typename T>
__attribute__((noinline)) void multiplyTile(const Gemm<T>& gemm, int64_t row, int64_t column) {
  const int64_t aRow = gemm.aRow, aDepth = gemm.aDepth, bDepth = gemm.bDepth, cRow = gemm.cRow, words = gemm.words;
  const T* a = gemm.a + row * aRow;
  const float* b = gemm.b + column;
  float* c = gemm.c + row * cRow + column;

  Floats sums[kRows][kVectors];
#pragma GCC unroll 12
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = kMode == Mode::Accumulate ? load(c + i * cRow + j * kLanes) : Floats{};
    }
  }
  int64_t k = 0;
  if constexpr (kAhead == Ahead::Stream) {
    constexpr int kSteps = 4, kBytes = kSteps * kRows * sizeof(float);
    const T* next = a + kRows * aRow;
    for (; k + kSteps <= words; k += kSteps, a += kSteps * kPerWord<T>, b += kSteps * kVectors * kLanes) {
#pragma GCC unroll 4
      for (int step = 0; step < kSteps; ++step) {
        if (step * kLineBytes < kBytes) prefetch(next, k / kSteps * kBytes + step * kLineBytes);
        addProducts(sums, a + step * kPerWord<T>, aRow, b + step * kVectors * kLanes);
      }
    }
  }
  for (; k < words; ++k, a += aDepth, b += bDepth) {
    // Each of up to 8 rows has its turn twice in a cache line.
    if constexpr (kAhead == Ahead::Rows) prefetch(a, (kRows + (k & 7)) * aRow * sizeof(T));
    addProducts(sums, a, aRow, b);
  }
#pragma GCC unroll 12
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) store(c + i * cRow + j * kLanes, sums[i][j]);
  }
}

template <Mode kMode, int kVectors, Ahead kAhead, typename T>
void multiplyPanel(const Gemm<T>& gemm, int64_t rows, int64_t column) {
  // The tile's accumulators fill the registers that the operands do not need, and an emulated dot product needs more.
  // The real one takes 12 independent sums to hide its latency.
  constexpr bool kIsDot = kPerWord<T> == 2;
  constexpr int kRows = kIsDot && !kHasBfloat16Dot && kVectors > 1                              ? 4
                        : kVectors == kPanelVectors                                             ? 6
                        : kIsDot && kHasBfloat16Dot && kAhead == Ahead::Stream && kVectors == 1 ? 12
                                                                                                : 8;
  int64_t row = 0;
  for (; row + kRows <= rows; row += kRows) multiplyTile<kMode, kRows, kVectors, kAhead>(gemm, row, column);
  for (; row + 4 <= rows; row += 4) multiplyTile<kMode, 4, kVectors>(gemm, row, column);
  for (; row + 2 <= rows; row += 2) multiplyTile<kMode, 2, kVectors>(gemm, row, column);
  if (row < rows) multiplyTile<kMode, 1, kVectors>(gemm, row, column);
}

/// Computes `rows` rows and `vectors` whole vectors of columns.
template <Mode kMode, Ahead kAhead = Ahead::Nothing, int kVectors = kPanelVectors, typename T>
void multiply(const Gemm<T>& gemm, int64_t rows, int64_t vectors, int64_t column = 0) {
  for (; vectors >= kVectors; vectors -= kVectors, column += kVectors * kLanes) {
    multiplyPanel<kMode, kVectors, kAhead>(gemm, rows, column);
  }
  if constexpr (kVectors > 1) multiply<kMode, kAhead, kVectors - 1>(gemm, rows, vectors, column);
}

}  // namespace
}  // namespace cohort::cpu
