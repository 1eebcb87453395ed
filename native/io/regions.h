// Moves tensors between buckets and byte ranges of files. The caller reads and writes the safetensors headers.
#pragma once

#include <map>

#include "native/model/buckets.h"

namespace cohort {

/// The location in a file of some rows of one parameter.
struct Region {
  int64_t bucket = 0;
  std::string slot;
  Span rows;
  /// Whether the file stores the transpose of these rows.
  bool transposed = false;
  at::ScalarType type = at::kFloat;
  std::string file;
  int64_t offset = 0;
};

class File;

/// Reads tensors from files that it keeps open, so the values stay the same if a file is replaced or removed.
class StoredTensors {
 public:
  explicit StoredTensors(std::span<const Region> regions);

  /// The rows named by `wanted`, as a float32 CPU tensor [rows, columns]. They must match one region exactly.
  Tensor read(const Region& wanted, int64_t columns) const;

 private:
  std::vector<Region> regions_;
  std::map<std::string, std::shared_ptr<const File>> files_;
};

/// Returns the values to write for a region that occupies `span` of its bucket.
using RowsOf = std::function<Tensor(const Region& region, Span span)>;

/// Reads only what falls in this rank's shards.
void readRegions(std::span<const Region> regions, const Buckets& buckets);
/// All-gathers one bucket at a time, on every rank. The files must exist on the rank where `writes` is true. If `open`
/// is given, it supplies the values in place of `buckets`, and does any gathering itself.
void writeRegions(std::span<const Region> regions, const Buckets& buckets, bool writes,
                  const std::function<RowsOf(int64_t bucket)>& open = nullptr);

/// A frozen base model is read-only, so the engines of one process can share it. Returns the copy that a live engine
/// has read from the same bytes for the same device and dtype, or else calls `read`.
std::shared_ptr<const Buckets> sharedBase(std::span<const Region> regions, const Placement& placement,
                                          const std::function<Buckets()>& read);

}  // namespace cohort
