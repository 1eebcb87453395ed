#pragma once

#include <map>

#include "native/torch.h"

namespace cohort {

/// The location of a tensor's bytes.
struct Stored {
  at::ScalarType type = at::kFloat;
  std::string file;
  int64_t offset = 0;
};

/// Opens each file once, and keeps it open. Errors are std::system_error, with the file's name.
class Files {
 public:
  /// `flags` are those of open(2).
  explicit Files(int flags) : flags_(flags) {}
  Files(const Files&) = delete;
  ~Files();

  int open(const std::string& path);
  /// Fills a contiguous CPU tensor of the stored type with the elements from index `first` on.
  void readInto(const Tensor& target, const Stored& stored, int64_t first = 0);
  Tensor read(at::IntArrayRef shape, const Stored& stored, int64_t first = 0);
  void write(const Tensor& values, const Stored& stored);

 private:
  int flags_;
  std::map<std::string, int> descriptors_;
};

}  // namespace cohort
