// Two GEMMs. The small-M one streams the weights once, in their stored layout. The packed one is for many rows.
// Every result is one chain of multiply-adds in depth order, so it has the same bits in both, whatever the other rows
// are.
#pragma once

#include "native/kernels/cpu/simd/microkernel.h"

namespace cohort::cpu {
namespace {

/// Asks for the lines that `writeOutput` will need, so that they arrive during the multiplication.
template <typename T, typename Output>
void prefetchOutput(const MatrixProduct<T, Output>& product, Span rows, Span columns) {
  for (int64_t row = rows.start; row < rows.start + rows.length; ++row) {
    const int64_t first = row * product.output.stride + columns.start;
    prefetchRange(product.output.data + first, 0, columns.length * sizeof(Output));
    if (product.residual && product.residual != product.output.data) {
      prefetchRange(product.residual + first, 0, columns.length * sizeof(Output));
    }
  }
}

/// Adds the bias and the residual to `sums`, and only then rounds.
template <typename T, typename Output>
void writeOutput(const MatrixProduct<T, Output>& product, Span rows, Span columns, Matrix<const float> sums) {
  const auto [output, stride] = product.output;
  const T* const bias = product.bias;
  const Output* const residual = product.residual;
  for (int64_t row = 0; row < rows.length; ++row) {
    const int64_t first = (rows.start + row) * stride + columns.start;
    forEachVector(columns.length, [&, output = output](int64_t i, int64_t n) {
      Floats value = load(sums.data + row * sums.stride + i, n);
      if (bias) value += load(bias + columns.start + i, n);
      if (residual) value += load(residual + first + i, n);
      store(output + first + i, value, n);
    });
  }
}

/// Adds the last step of an odd depth, which is half a word.
template <typename T>
void addHalfWord(const Gemm<T>& gemm, int64_t rows, int64_t vectors) {
  for (int64_t row = 0; row < rows; ++row) {
    const T word[2] = {gemm.a[row * gemm.aRow + gemm.words * gemm.aDepth], T{}};
    const float* b = gemm.b + gemm.words * gemm.bDepth;
    multiply<Mode::Accumulate>(Gemm<T>{word, 0, 0, b, 0, gemm.c + row * gemm.cRow, 0, 1}, 1, vectors);
  }
}

/// For rows that would leave most lanes idle. The lanes run over up to kLanes rows of `w`, which are transposed as they
/// are read. sums[i * kSmallMBlock + j] = row i of x · row j of w
template <int kRows, typename T>
void multiplyFewRows(Matrix<const T> x, int64_t rows, const T* w, int64_t columns, int64_t depth, float* sums) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiplyFewRows<kRows - 1>(x, rows, w, columns, depth, sums);
  }
  constexpr int64_t kStep = kLanes * kPerWord<T>;
  Floats totals[kRows] = {};
  const auto addBlock = [&](Matrix<const T> left, const Floats* block) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int word = 0; word < kLanes; ++word) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        totals[i] = multiplyAddWord(totals[i], left.data + i * left.stride + word * kPerWord<T>, block[word]);
      }
    }
  };
  int64_t k = 0;
  for (; columns == kLanes && k + kStep <= depth; k += kStep) {
    const T* ahead = opaque(w + kLanes * (depth + k));
#pragma GCC unroll 16
    for (size_t at = 0; at < kLanes * sizeof(Floats); at += kLineBytes) prefetch(ahead, kLeadBytes + at);
    Floats block[kLanes];
    loadTransposed(opaque(w + k), depth, kLanes, kStep, block);
    addBlock({opaque(x.data + k), x.stride}, block);
  }
  for (; k < depth; k += kStep) {
    const int64_t count = smaller(kStep, depth - k);
    Floats block[kLanes], padded[kRows];
    loadTransposed(w + k, depth, columns, count, block);
    for (int i = 0; i < kRows; ++i) padded[i] = loadWords(x.data + i * x.stride + k, count);
    addBlock({reinterpret_cast<const T*>(padded), kStep}, block);
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) store(sums + i * kSmallMBlock, totals[i]);
}

/// For more rows, the lanes run over them. They are packed in panels, each as wide as its rows in whole vectors.
template <typename T>
void packInput(const MatrixProduct<T>& product, int64_t rows, Span range, float* packed) {
  const auto [x, stride] = product.a;
  for (int64_t row = 0; row < rows; row += kPanel) {
    const int64_t count = smaller<int64_t>(kPanel, rows - row), width = vectorsFor(count) * kLanes;
    float* panel = packed + row * wordsFor<T>(product.depth);
    packTransposed(x + row * stride + range.start, stride, count, range.length,
                   {panel + range.start / kPerWord<T> * width, width});
  }
}

template <typename T>
void smallMGemm(const MatrixProduct<T>& product, int64_t rows, Span columns, const float* packed) {
  const int64_t depth = product.depth, end = columns.start + columns.length;
  alignas(64) float transposed[kSmallMBlock * kPanel], sums[kPanel * kSmallMBlock];
  for (int64_t first = columns.start; first < end; first += kSmallMBlock) {
    const Span block{first, smaller(kSmallMBlock, end - first)};
    const T* w = product.b.data + first * depth;
    for (int64_t row = 0; row < rows; row += kPanel) {
      const Span some{row, smaller<int64_t>(kPanel, rows - row)};
      prefetchOutput(product, some, block);
      if (!packed) {
        for (int64_t j = 0; j < block.length; j += kLanes) {
          multiplyFewRows<kLanes / 2>(product.a, rows, w + j * depth, smaller<int64_t>(kLanes, block.length - j), depth,
                                      sums + j);
        }
      } else {
        const int64_t vectors = vectorsFor(some.length), width = vectors * kLanes;
        const float* panel = packed + row * wordsFor<T>(depth);
        const Gemm<T> gemm{w, depth, kPerWord<T>, panel, width, transposed, width, depth / kPerWord<T>};
        multiply<Mode::Overwrite, Ahead::Stream>(gemm, block.length, vectors);
        if (depth % kPerWord<T> != 0) addHalfWord(gemm, block.length, vectors);
        packTransposed(transposed, width, block.length, some.length, {sums, kSmallMBlock});
      }
      writeOutput(product, some, block, {sums, kSmallMBlock});
    }
  }
}

template <typename T, typename Output>
void packPanel(const MatrixProduct<T, Output>& product, Span depth, Span columns, float* panel) {
  const Matrix<const T> b = product.b;
  if (product.bIsTransposed) {
    const int64_t rowBytes = b.stride * sizeof(T), lead = larger<int64_t>(kLanes * rowBytes, kLeadBytes);
    return forEachVector(columns.length, [&](int64_t first, int64_t count) {
      const T* start = b.data + (columns.start + first) * b.stride + depth.start;
      for (int64_t i = 0; i < count; ++i) prefetchRange(start, lead + i * rowBytes, depth.length * sizeof(T));
      packTransposed(start, b.stride, count, depth.length, {panel + first, kPanel});
    });
  }
  const auto row = [&](int64_t k) {
    constexpr int64_t kAhead = 16;
    const T* start = b.data + (depth.start + k) * b.stride + columns.start;
    prefetchRange(start, kAhead * b.stride * sizeof(T), kPanel * sizeof(T));
    return start;
  };
  packRows<T>(row, depth.length, columns.length, {panel, kPanel});
}

template <typename T, typename Output>
void packedGemm(const MatrixProduct<T, Output>& product, Span rows, Span columns, float* scratch) {
  constexpr int64_t kDepth = kPackedWords * kPerWord<T>, kGroup = kPanelVectors == 4 ? 12 : 24;
  float* const allSums = scratch + kPackedWords * kPanel;
  for (int64_t k = 0; k < product.depth; k += kDepth) {
    const int64_t depth = smaller(kDepth, product.depth - k);
    const bool isLast = k + depth == product.depth;
    const auto forEachPanel = [&](auto visit) {
      for (int64_t done = 0; done < columns.length; done += kPanel) {
        visit(Span{columns.start + done, smaller<int64_t>(kPanel, columns.length - done)},
              scratch + done * wordsFor<T>(depth));
      }
    };
    forEachPanel([&](Span own, float* panel) { packPanel(product, {k, depth}, own, panel); });
    for (int64_t done = 0; done < rows.length; done += kGroup) {
      const Span group{rows.start + done, smaller(kGroup, rows.length - done)};
      // Sums that no later block adds to can all use the same cache lines.
      float* sums = allSums + (product.depth > kDepth ? done * kPanel : 0);
      const T* a = product.a.data + group.start * product.a.stride + k;
      forEachPanel([&](Span own, const float* panel) {
        const Gemm<T> gemm{a, product.a.stride, kPerWord<T>, panel, kPanel, sums, kPanel, depth / kPerWord<T>};
        const int64_t vectors = vectorsFor(own.length);
        if (isLast) prefetchOutput(product, {group.start + kGroup, smaller(kGroup, rows.length - done - kGroup)}, own);
        k == 0 ? multiply<Mode::Overwrite, Ahead::Rows>(gemm, group.length, vectors)
               : multiply<Mode::Accumulate, Ahead::Rows>(gemm, group.length, vectors);
        if (depth % kPerWord<T> != 0) addHalfWord(gemm, group.length, vectors);
        if (isLast) writeOutput(product, group, own, {sums, kPanel});
      });
    }
  }
}

}  // namespace
}  // namespace cohort::cpu
