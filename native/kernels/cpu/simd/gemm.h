// Two GEMMs. The small-M one streams the weights once, in their stored layout. The packed one is for many rows.
// In both, a row's result has the same bits whatever the other rows are.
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

// The small-M GEMM has the depth in the SIMD lanes, so that no lane is idle however few rows there are.

template <int kOdd>
constexpr int alternateLanes(int lane) {
  return lane / 4 * 4 + lane % 4 / 2 * kLanes + lane % 2 * 2 + kOdd;
}

template <int kOdd>
constexpr int alternateQuads(int lane) {
  return (lane / 4 * 2 + kOdd) * 4 + lane % 4;
}

/// Sums the lanes of each of `kCount` vectors, all in the same order. Float i of `vectors` receives the sum of vector
/// i.
template <int kCount, int kSummed = 1>
COHORT_INLINE void sumEach(Floats* vectors) {
  if constexpr (kSummed < kLanes) {
#pragma GCC unroll 16
    for (int i = 0; i < kCount; i += 2) {
      const Floats a = vectors[i], b = vectors[i + 1 < kCount ? i + 1 : i];
      vectors[i / 2] = kSummed < 4 ? shuffle<alternateLanes<0>>(a, b) + shuffle<alternateLanes<1>>(a, b)
                                   : shuffle<alternateQuads<0>>(a, b) + shuffle<alternateQuads<1>>(a, b);
    }
    sumEach<(kCount + 1) / 2, 2 * kSummed>(vectors);
  }
}

constexpr int kDotRows = 4;
template <typename T>
constexpr int kDotColumns = (kLanes == 16 ? 6 : 3) * (kPerWord<T> == 2 && !kHasBfloat16Dot ? 2 : 3) / 3;

/// The room for a tile's sums, in whole vectors.
template <int kColumns>
constexpr int kTileFloats = divideUp(kDotRows * kColumns, kLanes) * kLanes;

/// Runs ahead of the weights that are being read. For each vector of depth, a tile asks for `lines`, `step` bytes
/// apart.
struct WeightStream {
  const void* weights;
  int64_t offset, step, lines;
};

/// sums[i * kColumns + j] += row i of x · row j of w
template <int kRows, int kColumns, typename T>
__attribute__((noinline)) void dotTile(Matrix<const T> x, Matrix<const T> w, int64_t depth, WeightStream& stream,
                                       float* sums) {
  constexpr int kStep = kLanes * kPerWord<T>;
  WeightStream ahead = stream;
  Floats partial[kRows * kColumns] = {};
  const auto addProducts = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    Floats right[kColumns];
#pragma GCC unroll 8
    for (int j = 0; j < kColumns; ++j) right[j] = loadWords(w.data + j * w.stride + k, count);
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      const Floats left = loadWords(x.data + i * x.stride + k, count);
#pragma GCC unroll 8
      for (int j = 0; j < kColumns; ++j) {
        partial[i * kColumns + j] = multiplyAdd<T>(partial[i * kColumns + j], left, right[j]);
      }
    }
  };
  // The ragged end goes first, so that the sums can stay in registers from the loop to the reduction.
  const int64_t whole = depth / kStep * kStep;
  if (whole < depth) addProducts(whole, depth % kStep);
  for (int64_t k = 0; k < whole; k += kStep) {
    for (int64_t line = 0; line < ahead.lines; ++line, ahead.offset += ahead.step)
      prefetch(ahead.weights, ahead.offset);
    addProducts(k, kStep);
  }
  stream.offset = ahead.offset;
  sumEach<kRows * kColumns>(partial);
#pragma GCC unroll 8
  for (int i = 0; i < kRows * kColumns; i += kLanes) store(sums + i, load(sums + i) + partial[i / kLanes]);
}

template <int kColumns, int kRows = kDotRows, typename T>
COHORT_INLINE void dotRows(Matrix<const T> x, int64_t rows, Matrix<const T> w, int64_t depth, WeightStream& stream,
                           float* sums) {
  for (; rows >= kRows; rows -= kRows, x.data += kRows * x.stride, sums += kTileFloats<kColumns>) {
    dotTile<kRows, kColumns>(x, w, depth, stream, sums);
  }
  if constexpr (kRows > 1) dotRows<kColumns, kRows - 1>(x, rows, w, depth, stream, sums);
}

/// sums[i * kSmallMBlock + j] = row i of x · row j of w, for `kColumns` adjacent rows of w
template <int kColumns, typename T>
void dotColumns(Matrix<const T> x, int64_t rows, const T* w, int64_t depth, float* sums) {
  // The weights stay in the L1 cache while the rows pass, a piece of the depth at a time.
  constexpr int64_t kLongestPiece = 3072 / sizeof(T), kLine = kLineBytes / sizeof(T);
  const int64_t piece = divideUp(depth, divideUp(depth, kLongestPiece) * kLine) * kLine;
  const int64_t tiles = divideUp(rows, kDotRows);
  // The prefetches are spread over all the rows, which keeps memory busy throughout the arithmetic.
  const int64_t bytes = divideUp(kColumns * sizeof(Floats), tiles), lines = divideUp(bytes, kLineBytes);
  WeightStream stream{w + kColumns * depth, kLeadBytes, divideUp(bytes, lines), lines};
  alignas(64) float totals[kMaxSmallM / kDotRows * kTileFloats<kColumns>];
  for (int64_t i = 0; i < tiles * kTileFloats<kColumns>; i += kLanes) store(totals + i, Floats{});
  for (int64_t k = 0; k < depth; k += piece) {
    dotRows<kColumns, kDotRows, T>({x.data + k, x.stride}, rows, {w + k, depth}, smaller(piece, depth - k), stream,
                                   totals);
  }
  for (int64_t i = 0; i < rows; ++i) {
    const float* row = totals + i / kDotRows * kTileFloats<kColumns> + i % kDotRows * kColumns;
    __builtin_memcpy(sums + i * kSmallMBlock, row, kColumns * sizeof(float));
  }
}

template <typename T>
void smallMGemm(const MatrixProduct<T>& product, int64_t rows, Span columns) {
  constexpr int kColumns = kDotColumns<T>;
  // So many rows of the input stay in the L2 cache while a block of weights passes.
  const int64_t depth = product.depth, end = columns.start + columns.length;
  const int64_t group = larger<int64_t>(16, (512 << 10) / (depth * sizeof(T)) / kDotRows * kDotRows);
  alignas(64) float sums[kMaxSmallM * kSmallMBlock];
  for (int64_t first = columns.start; first < end; first += kSmallMBlock) {
    const Span block{first, smaller(kSmallMBlock, end - first)};
    for (int64_t row = 0; row < rows; row += group) {
      const Span some{row, smaller(group, rows - row)};
      const Matrix<const T> x{product.a.data + row * product.a.stride, product.a.stride};
      const T* w = product.b.data + first * depth;
      prefetchOutput(product, some, block);
      int64_t j = 0;
      for (; j + kColumns <= block.length; j += kColumns)
        dotColumns<kColumns>(x, some.length, w + j * depth, depth, sums + j);
      for (; j < block.length; ++j) dotColumns<1>(x, some.length, w + j * depth, depth, sums + j);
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

/// Adds the last step of an odd depth, which is half a word.
template <typename T>
void addHalfWord(const Gemm<T>& gemm, int64_t rows, int64_t vectors) {
  for (int64_t row = 0; row < rows; ++row) {
    const T word[2] = {gemm.a[row * gemm.aRow + gemm.words * gemm.aDepth], T{}};
    const float* b = gemm.b + gemm.words * gemm.bDepth;
    multiply<Mode::Accumulate>(Gemm<T>{word, 0, 0, b, 0, gemm.c + row * gemm.cRow, 0, 1}, 1, vectors);
  }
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
        k == 0 ? multiply<Mode::Overwrite, true>(gemm, group.length, vectors)
               : multiply<Mode::Accumulate, true>(gemm, group.length, vectors);
        if (depth % kPerWord<T> != 0) addHalfWord(gemm, group.length, vectors);
        if (isLast) writeOutput(product, group, own, {sums, kPanel});
      });
    }
  }
}

}  // namespace
}  // namespace cohort::cpu
