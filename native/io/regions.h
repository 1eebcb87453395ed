// Moves tensors between buckets and byte ranges of files. The caller reads and writes the safetensors headers.
#pragma once

#include "native/io/stored_matrix.h"
#include "native/model/buckets.h"

namespace cohort {

/// The bucket of a tensor that the model does not use, and only carries from the files that it reads to those it
/// writes.
inline constexpr int64_t kCarried = -1;

/// The location in a file of some rows of one parameter.
struct Region : MatrixSource {
  int64_t bucket = 0;
  std::string slot;
  Span rows;
  /// The rows are a stack of so many matrices, each of which is transposed or quantised by itself.
  int64_t matrices = 1;
  /// Only for a carried tensor.
  int64_t columns = 0;
};

/// Reads tensors from files that it keeps open, so the values stay the same if a file is replaced or removed.
class StoredTensors {
 public:
  StoredTensors(std::span<const Region> regions, const Kernels& host, at::ScalarType computeType);

  /// The rows named by `wanted`, as a float32 CPU tensor [rows, columns]. They must match one region exactly.
  Tensor read(const Region& wanted, int64_t columns);
  /// Writes carried tensors.
  void copyTo(std::span<const Region> regions);

 private:
  using Key = std::tuple<int64_t, std::string, int64_t, int64_t>;

  std::map<Key, Region> regions_;
  Files files_;
  MatrixReader reader_;
};

/// Returns the values to write for a region that occupies `span` of its bucket.
using RowsOf = std::function<Tensor(const Region& region, Span span)>;

/// Reads only what falls in this rank's shards.
void readRegions(std::span<const Region> regions, const Buckets& buckets, const Kernels& host);
/// All-gathers one bucket at a time, on every rank. The files must exist on the rank where `writes` is true. If `open`
/// is given, it supplies the values in place of `buckets`, and does any gathering itself.
void writeRegions(std::span<const Region> regions, const Buckets& buckets, bool writes,
                  const std::function<RowsOf(int64_t bucket)>& open = nullptr);

/// A frozen base model is read-only, so the engines of one process can share it. Returns the copy that a live engine
/// has read from the same bytes for the same device and dtype, or else calls `read`.
std::shared_ptr<const Buckets> sharedBase(std::span<const Region> regions, const Placement& placement,
                                          const std::function<Buckets()>& read);

}  // namespace cohort
