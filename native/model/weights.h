// The decoder's view of the weights during one call or rollout. Sharded or offloaded layers are fetched on demand.
#pragma once

#include "native/model/buckets.h"

namespace cohort {

/// The matrix of bucket 0 that gives the logits. A tied head is the embedding.
inline const Tensor& headOf(const Bucket& root) { return root["head"].defined() ? root["head"] : root["embedding"]; }

class Weights {
 public:
  /// Gathers bucket 0, and with `gatherAll` every layer too. `adapter` is null or resident.
  Weights(const Buckets& stored, const Buckets* adapter, bool float32Head, bool gatherAll = false);

  const Bucket& root() const { return held_.front(); }
  const Tensor& head() const { return head_; }
  /// Returns layer `index`, and starts prefetching layer `next` unless that is -1.
  Bucket layer(int64_t index, int64_t next);

  /// Whether every layer stays at one address for as long as this object lives.
  bool holdsAllLayers() const { return std::ssize(held_) == stored_.count(); }
  /// Whether each forward pass all-gathers weights, so that all ranks must run the same number of them.
  bool needsLockstep() const { return !holdsAllLayers() && stored_.shardedOver(); }

  /// Called at the start of each forward pass, of the decoder and of the vision tower.
  std::function<void()> beforeForward, beforeTower;

 private:
  Bucket adapted(const Bucket& base, int64_t bucket) const;

  const Buckets& stored_;
  const Buckets* adapter_;
  Parameters held_;
  Tensor head_;
  int64_t fetchingIndex_ = -1;
  std::function<Bucket()> fetching_;
};

}  // namespace cohort
