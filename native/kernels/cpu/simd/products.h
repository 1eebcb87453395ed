// The register-blocked product that thin products and attention are both made of.
//
// The left operand is read one broadcast float at a time, so it can have any strides and is never repacked. Each
// result is one chain of multiply-adds in depth order, so it does not depend on what else is in the batch.
#pragma once

#include "native/kernels/cpu/simd/vector.h"

namespace cohort::cpu {
namespace {

/// c[i, j] (+)= Σ_k a[i * aRow + k * aDepth] * b[k * bDepth + j]
struct Product {
  const float* a;
  int64_t aRow, aDepth;
  const float* b;
  int64_t bDepth;
  float* c;
  int64_t cRow;
  int64_t depth;
};

enum class Mode {
  Overwrite,
  Accumulate,
  /// Overwrite, and fetch the rows of `a` that come next: they are contiguous weights, still in main memory.
  /// `b` is one packed panel.
  Stream,
};

/// sums[i][j] += column[i * stride] * vector j of `row`
template <int kRows, int kVectors>
COHORT_INLINE void addProducts(Floats (&sums)[kRows][kVectors], const float* column, int64_t stride, const float* row) {
  Floats right[kVectors];
#pragma GCC unroll 4
  for (int j = 0; j < kVectors; ++j) right[j] = load(row + j * kLanes);
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    const Floats left = splat(column[i * stride]);
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) sums[i][j] += left * right[j];
  }
}

template <Mode kMode, int kRows, int kVectors>
__attribute__((noinline)) void multiplyTile(const Product& product, int64_t row, int64_t column) {
  const auto [firstA, aRow, aDepth, firstB, bDepth, firstC, cRow, depth] = product;
  const float* a = firstA + row * aRow;
  const float* b = firstB + column;
  float* c = firstC + row * cRow + column;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(a) + kRows * aRow * sizeof(float);

  Floats sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = kMode == Mode::Accumulate ? load(c + i * cRow + j * kLanes) : Floats{};
    }
  }
  int64_t k = 0;
  if constexpr (kMode == Mode::Stream) {
    // Both strides are known here. Two steps use no more than a line of the weights.
    for (; k + 2 <= depth; k += 2, a += 2, b += 2 * kVectors * kLanes, ahead += 2 * kRows * sizeof(float)) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      addProducts(sums, a, aRow, b);
      addProducts(sums, a + 1, aRow, b + kVectors * kLanes);
    }
  }
  for (; k < depth; ++k, a += aDepth, b += bDepth) addProducts(sums, a, aRow, b);
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) store(c + i * cRow + j * kLanes, sums[i][j]);
  }
}

template <Mode kMode, int kVectors>
void multiplyPanel(const Product& product, int64_t rows, int64_t column) {
  // As many rows as leave registers for the operands.
  constexpr int kRows = kVectors == kPanelVectors ? 6 : 8;
  int64_t row = 0;
  for (; row + kRows <= rows; row += kRows) multiplyTile<kMode, kRows, kVectors>(product, row, column);
  for (; row + 4 <= rows; row += 4) multiplyTile<kMode, 4, kVectors>(product, row, column);
  for (; row + 2 <= rows; row += 2) multiplyTile<kMode, 2, kVectors>(product, row, column);
  if (row < rows) multiplyTile<kMode, 1, kVectors>(product, row, column);
}

/// Computes `rows` rows and `vectors` whole vectors of columns.
template <Mode kMode, int kVectors = kPanelVectors>
void multiply(const Product& product, int64_t rows, int64_t vectors, int64_t column = 0) {
  for (; vectors >= kVectors; vectors -= kVectors, column += kVectors * kLanes) {
    multiplyPanel<kMode, kVectors>(product, rows, column);
  }
  if constexpr (kVectors > 1) multiply<kMode, kVectors - 1>(product, rows, vectors, column);
}

// A thin product puts the batch in the lanes: the input is transposed into panels of [depth, width], and the weights
// stream through once, as they are stored.

void packInput(const float* x, int64_t rows, int64_t depth, Span range, float* packed) {
  for (int64_t row = 0; row < rows; row += kPanel) {
    const int64_t count = smaller<int64_t>(kPanel, rows - row);
    const int64_t width = vectorsFor(count) * kLanes;
    transpose(x + row * depth + range.start, depth, count, range.length, packed + row * depth + range.start * width,
              width);
  }
}

/// Also fetches as many values again, which are the next rows of the weights.
void widen(const uint16_t* from, int64_t count, float* to) {
  typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));
  forEachVector(count, [&](int64_t i, int64_t n) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from + i) + 2 * count), 0, 2);
    Halves halves{};
    __builtin_memcpy(&halves, from + i, n * sizeof(uint16_t));
    store(to + i, (Floats)(__builtin_convertvector(halves, Bits) << 16), n);
  });
}

/// result [count, width] = rows of the weights from `first` on, times one panel of the input
void multiplyWeights(const ThinProduct& product, int64_t first, int64_t count, const float* panel, int64_t width,
                     float* widened, float* result) {
  const int64_t depth = product.depth;
  if (!widened) {
    const float* w = static_cast<const float*>(product.w) + first * depth;
    return multiply<Mode::Stream>({w, depth, 1, panel, width, result, width, depth}, count, width / kLanes);
  }
  const int64_t tile = width == kPanel ? 6 : kWidenedRows;
  for (int64_t row = 0; row < count; row += tile) {
    const int64_t rows = smaller(tile, count - row);
    widen(static_cast<const uint16_t*>(product.w) + (first + row) * depth, rows * depth, widened);
    multiply<Mode::Overwrite>({widened, depth, 1, panel, width, result + row * width, width, depth}, rows,
                              width / kLanes);
  }
}

void thinProduct(const ThinProduct& product, Span outputs, float* widened) {
  const int64_t rows = product.rows;
  alignas(64) float transposed[kThinBlock * kPanel];
  for (int64_t done = 0; done < outputs.length; done += kThinBlock) {
    const int64_t first = outputs.start + done;
    const int64_t columns = smaller(kThinBlock, outputs.length - done);
    for (int64_t row = 0; row < rows; row += kPanel) {
      const int64_t count = smaller<int64_t>(kPanel, rows - row);
      const int64_t width = vectorsFor(count) * kLanes;
      // The output's lines were last used by any core, and arrive while this one multiplies.
      for (int64_t at = row * product.stride + first, i = 0; i < count; ++i, at += product.stride) {
        for (int64_t j = 0; j < columns; j += kLineFloats) __builtin_prefetch(product.output + at + j, 1, 2);
      }
      multiplyWeights(product, first, columns, product.packed + row * product.depth, width, widened, transposed);
      forEachTransposed(transposed, width, columns, count, [=](int64_t i, int64_t j, Floats value, int64_t n) {
        const int64_t at = (row + i) * product.stride + first + j;
        if (product.bias) value += load(product.bias + first + j, n);
        if (product.residual) value += load(product.residual + at, n);
        store(product.output + at, value, n);
      });
    }
  }
}

}  // namespace
}  // namespace cohort::cpu
