// Where one call's backward passes put their gradients. A layer's is summed over the ranks while the next is computed.
#pragma once

#include "native/model/buckets.h"

namespace cohort {

class Gradients {
 public:
  Gradients(const Buckets& stored, const Placement& placement);

  /// Whether every pass makes collective calls, and not only the last.
  bool needsLockstep() const { return stored_.shardedOver(); }
  /// Gradients that are held whole are summed over the ranks only in the last pass.
  void beginPass(bool isLast) { isLastPass_ = isLast; }

  const Bucket& outer() const { return outer_; }
  Bucket openLayer(int64_t index) const { return open(index + 1); }
  void closeLayer(int64_t index, const Bucket& gradient) { close(index + 1, gradient); }
  /// After this, each rank has the sum over all ranks, at least in its own shard.
  void finish();

 private:
  Bucket open(int64_t bucket) const;
  void close(int64_t bucket, const Bucket& gradient);
  Pending reduce(int64_t bucket, const Tensor& whole) const;

  const Buckets& stored_;
  const Placement& placement_;
  Bucket outer_;
  bool isLastPass_ = true;
  Pending inFlight_ = [] {};
};

}  // namespace cohort
