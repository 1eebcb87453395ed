// Accumulates the gradients of one engine call. A layer's all-reduce or reduce-scatter overlaps with the next layer's
// backward pass.
#pragma once

#include "native/model/buckets.h"

namespace cohort {

class Gradients {
 public:
  /// With `sumsLater`, unsharded gradients stay this rank's own until `sumAll`.
  Gradients(const Buckets& stored, const Placement& placement, bool sumsLater = false);

  /// Whether every micro-batch issues collectives, and not only the last.
  bool needsLockstep() const { return stored_.shardedOver(); }
  /// Unsharded gradients are reduced only in the last micro-batch, as with DDP's no_sync.
  void beginMicroBatch(bool isLast) { isLastMicroBatch_ = isLast; }

  const Bucket& root() const { return root_; }
  Bucket openLayer(int64_t index) const { return open(index + 1); }
  void closeLayer(int64_t index, const Bucket& gradient) { close(index + 1, gradient); }
  /// After this, each rank holds the gradient summed over all ranks, at least for its own shard.
  void finish();
  /// The same for unsharded gradients that earlier calls have left.
  void sumAll();

 private:
  Bucket open(int64_t bucket) const;
  void close(int64_t bucket, const Bucket& gradient);
  WaitHandle reduce(int64_t bucket, const Tensor& whole) const;

  const Buckets& stored_;
  const Placement& placement_;
  bool sumsLater_;
  Bucket root_;
  bool isLastMicroBatch_ = true;
  WaitHandle inFlight_ = [] {};
};

}  // namespace cohort
