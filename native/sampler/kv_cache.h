#pragma once

#include <optional>

#include "native/kernels/kernels.h"
#include "native/memory/free_list.h"
#include "native/model/spec.h"

namespace cohort {

/// One pool of key and value slots. A prompt takes a span once for its whole group, and each row a span of its own.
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

  std::optional<Span> take(int64_t length) { return free_.takeSpan(length); }
  void give(Span span) { free_.give(span.start, span.length); }

  /// Stores a layer's fresh keys and values at `slots`, and returns the queries with the layer's whole pool.
  Qkv store(int64_t layer, const Tensor& slots, const Qkv& fresh) const;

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
