#pragma once

#include "native/sampler/block_manager.h"
#include "native/sampler/layer_pools.h"

namespace cohort {

/// The memory of the KV cache: a slot for each token of each page, and for each recurrent state.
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
  /// The same for slots of state. If it has to grow, it does so to `useful`.
  void reserveStates(int64_t slots, int64_t useful);
  void clear();

  void copy(const BlockTable& from, const BlockTable& to) const;
  /// See `LayerContext::cache`.
  CachePools poolsOf(int64_t layer, const Tensor& slots) const { return tokens_.of(layer, slots); }
  /// See `LayerContext::state`.
  CachePools stateOf(int64_t layer) const { return states_.of(layer); }

 private:
  Tensor slotsOf(const BlockTable& pages) const;

  const Decoder& decoder_;
  int64_t pageSize_, pages_ = 0;
  /// The most pages asked for since `clear`, and before it.
  int64_t needed_ = 0, neededBefore_ = 0;
  LayerPools tokens_, states_;
};

}  // namespace cohort
