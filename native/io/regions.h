// Moves tensors between buckets and byte ranges of files. The caller reads and writes the safetensors headers.
#pragma once

#include "native/kernels/arguments.h"
#include "native/model/parameters.h"

namespace cohort {

/// Where some rows of one parameter lie in a file.
struct Region {
  int64_t bucket = 0;
  Slot slot = Slot::Embedding;
  Span rows;
  /// The file holds these rows' transpose.
  bool transposed = false;
  at::ScalarType type = at::kFloat;
  std::string file;
  int64_t offset = 0;
};

void readRegions(std::span<const Region> regions, const Parameters& parameters);
/// The files must exist.
void writeRegions(std::span<const Region> regions, const Parameters& parameters);

}  // namespace cohort
