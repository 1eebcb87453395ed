#include "native/sampler/kv_cache.h"

namespace cohort {

void KvCache::growTo(int64_t capacity) {
  if (capacity <= capacity_) return;
  pools_.resize(2 * spec_.depth());
  const AttentionSpec& heads = attentionOf(spec_.layers);
  for (Tensor& pool : pools_) {
    // Stored head-major, so that attention reads a span of keys as contiguous memory.
    const Tensor larger = at::empty({heads.keyHeads, capacity, heads.headSize}, options_).transpose(0, 1);
    if (pool.defined()) larger.narrow(0, 0, capacity_).copy_(pool);
    pool = larger;
  }
  free_.release(capacity_, capacity - capacity_);
  capacity_ = capacity;
}

void KvCache::clear() {
  pools_.clear();
  free_ = {};
  capacity_ = 0;
}

Tensor KvCache::store(int64_t layer, size_t index, const Tensor& slots, const Tensor& rows) const {
  kernels_.scatterRows(pools_[2 * layer + index], slots, rows);
  return pools_[2 * layer + index];
}

}  // namespace cohort
