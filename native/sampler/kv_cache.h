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

  /// Makes room for at least `pages`, with their contents. If it has to grow, it leaves room for more than `expected`,
  /// but not past `useful`.
  void reserve(int64_t pages, int64_t expected, int64_t useful);
  void clear();

  void copy(const BlockTable& from, const BlockTable& to) const;
  /// See `LayerContext::cache`.
  CachePools poolsOf(int64_t layer, const Tensor& slots) const { return {pools_[layer], slots, locations_[layer]}; }

 private:
  Tensor slotsOf(const BlockTable& pages) const;

  const Decoder& decoder_;
  int64_t pageSize_, pages_ = 0;
  /// The most pages asked for since `clear`, and before it.
  int64_t needed_ = 0, neededBefore_ = 0;
  /// By layer: what it caches, a pool [slots, heads, size] for each of those, and the pools' locations.
  std::vector<std::vector<PerToken>> cached_;
  std::vector<std::vector<Tensor>> pools_;
  std::vector<Tensor> locations_;
  /// All the locations, which stay where they are.
  Tensor allLocations_;
};

}  // namespace cohort
