// The register-blocked GEMM microkernel behind both the packed GEMM and attention.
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

/// `kPrefetches` asks for the next tile's rows of `a`, whose words must then be adjacent.
template <Mode kMode, int kRows, int kVectors, bool kPrefetches = false, typename T>
__attribute__((noinline)) void multiplyTile(const Gemm<T>& gemm, int64_t row, int64_t column) {
  const int64_t aRow = gemm.aRow, aDepth = gemm.aDepth, bDepth = gemm.bDepth, cRow = gemm.cRow, words = gemm.words;
  const T* a = gemm.a + row * aRow;
  const float* b = gemm.b + column;
  float* c = gemm.c + row * cRow + column;

  Floats sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = kMode == Mode::Accumulate ? load(c + i * cRow + j * kLanes) : Floats{};
    }
  }
  for (int64_t k = 0; k < words; ++k, a += aDepth, b += bDepth) {
    // Each of up to 8 rows has its turn twice in a cache line.
    if constexpr (kPrefetches) prefetch(a, (kRows + (k & 7)) * aRow * sizeof(T));
    Floats right[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) right[j] = load(b + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Floats left = splatWord(a + i * aRow);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = multiplyAdd<T>(sums[i][j], left, right[j]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) store(c + i * cRow + j * kLanes, sums[i][j]);
  }
}

template <Mode kMode, int kVectors, bool kPrefetches, typename T>
void multiplyPanel(const Gemm<T>& gemm, int64_t rows, int64_t column) {
  // The tile's accumulators fill the registers that the operands do not need. An emulated dot product needs more.
  constexpr int kRows = kPerWord<T> == 2 && !kHasBfloat16Dot ? 4 : kVectors == kPanelVectors ? 6 : 8;
  int64_t row = 0;
  for (; row + kRows <= rows; row += kRows) multiplyTile<kMode, kRows, kVectors, kPrefetches>(gemm, row, column);
  for (; row + 4 <= rows; row += 4) multiplyTile<kMode, 4, kVectors>(gemm, row, column);
  for (; row + 2 <= rows; row += 2) multiplyTile<kMode, 2, kVectors>(gemm, row, column);
  if (row < rows) multiplyTile<kMode, 1, kVectors>(gemm, row, column);
}

/// Computes `rows` rows and `vectors` whole vectors of columns.
template <Mode kMode, bool kPrefetches = false, int kVectors = kPanelVectors, typename T>
void multiply(const Gemm<T>& gemm, int64_t rows, int64_t vectors, int64_t column = 0) {
  for (; vectors >= kVectors; vectors -= kVectors, column += kVectors * kLanes) {
    multiplyPanel<kMode, kVectors, kPrefetches>(gemm, rows, column);
  }
  if constexpr (kVectors > 1) multiply<kMode, kPrefetches, kVectors - 1>(gemm, rows, vectors, column);
}

}  // namespace
}  // namespace cohort::cpu
