// Some ranks that exchange tensors. Every one of them has to make the same calls in the same order.
#pragma once

#include <functional>

#include "native/torch.h"

namespace cohort {

/// Waits for a collective that has been started; on a GPU it makes the current stream wait, not the host.
/// It keeps the collective's tensors alive.
using Pending = std::function<void()>;

/// Tensors are flat and contiguous, on the group's device. A shard never overlaps its whole.
class Group {
 public:
  virtual ~Group() = default;

  virtual int64_t rank() const = 0;
  virtual int64_t size() const = 0;

  /// Sums in place.
  virtual Pending allReduce(const Tensor& values) = 0;
  /// Overwrites `shard` with this rank's part of the sum. `whole` may be overwritten too.
  virtual Pending reduceScatter(const Tensor& shard, const Tensor& whole) = 0;
  virtual Pending allGather(const Tensor& whole, const Tensor& shard) = 0;
  virtual Pending broadcast(const Tensor& values, int64_t root) = 0;
};

}  // namespace cohort
