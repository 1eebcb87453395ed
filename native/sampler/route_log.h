// The experts that each token in the KV cache has used, in host memory and under the same slots. Whatever shares a page
// shares its routes.
#pragma once

#include <deque>

#include "native/model/routes.h"
#include "native/sampler/block_manager.h"

namespace cohort {

/// A pass's routes come from the device with its step's draws, so changes are queued, and applied in order.
class RouteLog {
 public:
  RouteLog(RouteShape shape, int64_t pageSize) : shape_(shape), pageSize_(pageSize) {}

  /// Starts a step with these page copies, and returns its number.
  int64_t beginStep(const BlockTable& from, const BlockTable& to);
  /// `routes` is a `DeviceTokens::routes`, whose first tokens are stored in `slots`.
  void record(std::vector<int64_t> slots, const Tensor& routes);
  /// Applies all that the steps up to this one have recorded.
  void settle(int64_t step);
  void clear() { queued_.clear(), bytes_ = {}; }

  RouteBytes read(const BlockTable& pages, Span tokens) const;

 private:
  uint8_t* addressOf(int64_t slot);

  RouteShape shape_;
  int64_t pageSize_, step_ = 0;
  /// Each change, with the step that must have ended first.
  std::deque<std::pair<int64_t, std::function<void()>>> queued_;
  RouteBytes bytes_;
};

}  // namespace cohort
