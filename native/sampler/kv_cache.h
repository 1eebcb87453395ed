#pragma once

#include <optional>

#include "native/kernels/kernels.h"
#include "native/memory/free_list.h"
#include "native/model/spec.h"

namespace cohort {

/// The KV cache: a pool with one slot per token. A prompt has one contiguous span, shared by its group, and each row
/// has its own.
class KvCache {
 public:
  KvCache(const ModelSpec& spec, const Kernels& kernels, at::TensorOptions options)
      : spec_(spec), kernels_(kernels), options_(options) {}

  int64_t capacity() const { return capacity_; }
  const std::vector<Tensor>& pools() const { return pools_; }
  /// Spans that are in use keep their place and contents.
  void growTo(int64_t capacity);
  /// Frees the memory. No span may be in use.
  void clear();

  std::optional<Span> allocate(int64_t length) { return free_.allocateSpan(length); }
  void release(Span span) { free_.release(span.start, span.length); }

  /// Stores a layer's new keys (index 0) or values (1) at `slots`, and returns their whole pool.
  Tensor store(int64_t layer, size_t index, const Tensor& slots, const Tensor& rows) const;

 private:
  const ModelSpec& spec_;
  const Kernels& kernels_;
  at::TensorOptions options_;
  int64_t capacity_ = 0;
  FreeList free_;
  /// Keys then values for each layer, each [slots, KV, d].
  std::vector<Tensor> pools_;
};

}  // namespace cohort
