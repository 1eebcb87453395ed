// Moves tensors between buckets and byte ranges of files. The caller reads and writes the safetensors headers.
#pragma once

#include "native/model/buckets.h"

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

/// Reads only what falls in this rank's shards.
void readRegions(std::span<const Region> regions, const Buckets& buckets);
/// Gathers one bucket at a time, on every rank. The files must exist on the one that `writes`.
/// `wholeBucket`, if given, stands in for what `buckets` hold.
void writeRegions(std::span<const Region> regions, const Buckets& buckets, bool writes,
                  const std::function<Tensor(int64_t bucket)>& wholeBucket = nullptr);

}  // namespace cohort
