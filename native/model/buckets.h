// One number for each parameter, held whole or as this rank's shard of every bucket.
#pragma once

#include "native/distributed/group.h"
#include "native/kernels/arguments.h"
#include "native/model/parameters.h"

namespace cohort {

/// Where and how a model is kept.
struct Placement {
  at::Device device = at::kCPU;
  /// Of the weights that compute. Masters, gradients and moments are always float32.
  at::ScalarType dtype = at::kFloat;
  bool float32Head = false;
  /// The ranks that train together; null for one alone.
  std::shared_ptr<Group> group;
  /// 1 shards masters and moments, 2 also gradients, 3 also the weights and the reference.
  int64_t zeroStage = 0;
  /// Keeps masters, moments, the reference and every shard on the host.
  bool offload = false;

  /// A CPU has bf16 instructions only for products, so there everything between them stays float32.
  at::ScalarType activationType() const { return device.is_cpu() ? at::kFloat : dtype; }
  at::TensorOptions activations() const { return at::dtype(activationType()).device(device); }
};

class Buckets {
 public:
  /// Zeros. `shardedOver` is null to hold every bucket whole.
  Buckets(Layouts layouts, Group* shardedOver, at::ScalarType dtype, at::Device device, bool offloaded);

  /// The same memory as `other`, seen as shards over `shardedOver`.
  Buckets(const Buckets& other, Group* shardedOver);

  int64_t count() const { return std::ssize(locals_); }
  const BucketLayout& layout(int64_t bucket) const { return (*layouts_)[bucket]; }
  const Tensor& local(int64_t bucket) const { return locals_[bucket]; }
  /// The part of the bucket that `local` holds.
  Span range(int64_t bucket) const;
  Group* shardedOver() const { return shardedOver_; }
  int64_t bytes() const;

  /// Whole and on the computing device, so that `views` can be used as they are.
  bool resident() const { return !views_.empty(); }
  const Parameters& views() const { return views_; }

  /// Starts assembling a whole bucket on the computing device; the result waits for it. A collective if sharded.
  std::function<Bucket()> gather(int64_t bucket) const;

 private:
  Layouts layouts_;
  Group* shardedOver_;
  at::Device device_;
  std::vector<Tensor> locals_;
  Parameters views_;
};

}  // namespace cohort
