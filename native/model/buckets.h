// Flat storage with one value per parameter (weights, gradients or an Adam moment), either replicated or ZeRO-sharded.
#pragma once

#include "native/distributed/process_group.h"
#include "native/kernels/arguments.h"
#include "native/model/parameters.h"

namespace cohort {

/// A model's device, dtype and sharding.
struct Placement {
  at::Device device = at::kCPU;
  /// The dtype of the compute weights, the activations and the KV cache.
  /// Master weights, gradients and Adam moments are always float32.
  at::ScalarType dtype = at::kFloat;
  bool float32Head = false;
  /// The data-parallel process group; null on a single rank.
  std::shared_ptr<ProcessGroup> group;
  /// Stage 1 shards master weights and moments, 2 also gradients, and 3 also the compute weights and the reference.
  int64_t zeroStage = 0;
  /// CPU offload: keeps master weights, moments, the reference and every shard in host memory.
  bool offload = false;

  at::TensorOptions activations() const { return at::dtype(dtype).device(device); }
};

class Buckets {
 public:
  /// Allocates zeros. If `shardedOver` is null, every bucket is held in full.
  Buckets(Layouts layouts, ProcessGroup* shardedOver, at::ScalarType dtype, at::Device device, bool offloaded);

  /// The same memory as `other`, seen as shards over `shardedOver`.
  Buckets(const Buckets& other, ProcessGroup* shardedOver);

  int64_t count() const { return std::ssize(locals_); }
  const BucketLayout& layout(int64_t bucket) const { return (*layouts_)[bucket]; }
  const Tensor& local(int64_t bucket) const { return locals_[bucket]; }
  /// The part of the bucket that `local` holds.
  Span range(int64_t bucket) const;
  ProcessGroup* shardedOver() const { return shardedOver_; }
  int64_t bytes() const;

  /// Whether the buckets are unsharded and on the compute device, so that `views` can be used directly.
  bool resident() const { return !views_.empty(); }
  const Parameters& views() const { return views_; }

  /// Starts fetching a full bucket to the compute device, with an all-gather if it is sharded. The result waits for it.
  std::function<Bucket()> gather(int64_t bucket) const;

 private:
  Layouts layouts_;
  ProcessGroup* shardedOver_;
  at::Device device_;
  std::vector<Tensor> locals_;
  Parameters views_;
};

}  // namespace cohort
