// Reads one matrix as a checkpoint stores it: plain, in bitsandbytes' NF4 or in block FP8.
#pragma once

#include "native/io/file.h"
#include "native/kernels/kernels.h"

namespace cohort {

/// How a file has quantised a weight, whose own bytes are then its codes.
struct StoredQuantization {
  WeightFormat format;
  Stored scales;
  /// The values that share a scale. In NF4 they are consecutive in the flattened matrix, and `blockRows` is 1.
  int64_t blockRows, blockColumns;

  /// bitsandbytes' double quantisation: each scale is a byte, for one of 256 `levels` times a scale of scales, plus
  /// `offset`.
  struct Nested {
    Stored levels, scales;
    int64_t block;
    float offset;
  };
  std::optional<Nested> nested;
};

struct MatrixSource : Stored {
  /// Whether the file has each matrix transposed.
  bool transposed = false;
  std::optional<StoredQuantization> quantization = {};
  /// Whether to quantise it as it is read, as transformers' `load_in_4bit` does, and whether with double quantisation.
  bool quantizes = false, quantizesScales = false;

  WeightFormat format() const {
    return quantization ? quantization->format : quantizes ? WeightFormat::Nf4 : WeightFormat::Plain;
  }
};

/// Reads matrix number `index` of a stack of [rows, columns].
struct MatrixReader {
  Files& files;
  const Kernels& host;
  /// What quantised values are rounded to, and plain ones before they are quantised.
  at::ScalarType computeType;

  /// [rows, columns] on the CPU, in any floating type.
  Tensor values(const MatrixSource& source, int64_t index, int64_t rows, int64_t columns) const;
  /// For a quantised source, its codes and scales in row order. A row must be whole blocks of `block` values.
  WeightMatrix codes(const MatrixSource& source, int64_t index, int64_t rows, int64_t columns, int64_t block) const;
};

}  // namespace cohort
