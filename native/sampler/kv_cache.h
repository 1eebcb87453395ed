#pragma once

#include "native/model/decoder.h"
#include "native/sampler/block_manager.h"

namespace cohort {

/// The memory of the KV cache: a pool for each tensor that a layer caches, with one slot for each token of each page.
class KvCache {
 public:
  KvCache(const Decoder& decoder, int64_t pageSize);

  int64_t pageSize() const { return pageSize_; }
  int64_t pages() const { return pages_; }
  /// A write-only slot, in a page after the last.
  int64_t scratchSlot() const { return pages_ * pageSize_; }
  /// By layer, each [slots, heads, size].
  const std::vector<std::vector<Tensor>>& pools() const { return pools_; }

  /// Makes room for at least `pages`, with their contents. If it has to grow, it leaves room for more than `expected`,
  /// but not past `useful`.
  void reserve(int64_t pages, int64_t expected, int64_t useful);
  void clear();

  void copy(const BlockTable& from, const BlockTable& to) const;
  /// See `LayerContext::updateCache`.
  Tensor store(int64_t layer, size_t index, const Tensor& slots, const Tensor& rows) const;

 private:
  Tensor slotsOf(const BlockTable& pages) const;

  const Decoder& decoder_;
  int64_t pageSize_, pages_ = 0;
  /// The most pages asked for since `clear`, and before it.
  int64_t needed_ = 0, neededBefore_ = 0;
  std::vector<std::vector<Tensor>> pools_;
};

}  // namespace cohort
