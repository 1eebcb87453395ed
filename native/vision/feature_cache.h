// The features of recent pictures, so that sampling, the reference and training encode each one once between them.
#pragma once

#include <deque>

#include "native/distributed/group.h"
#include "native/vision/tower.h"

namespace cohort {

class FeatureCache {
 public:
  /// Holds up to `cells`, and drops the oldest. `tower` is null for a model without one.
  FeatureCache(const Tower* tower, int64_t cells) : tower_(tower), capacity_(cells) {}

  const Tower* tower() const { return tower_; }
  /// Encodes those that it lacks. All ranks of `inLockstep` must make this call, and if one runs the tower, all do.
  Features featuresOf(Weights& weights, std::span<const Picture* const> pictures, Group* inLockstep = nullptr);
  void clear();

  /// Pictures that have gone through the tower, not counting backward passes.
  int64_t encodedPictures() const { return encodedPictures_; }

 private:
  const Tower* tower_;
  int64_t capacity_, heldCells_ = 0, encodedPictures_ = 0;
  Features held_;
  std::deque<std::string> oldestFirst_;
};

}  // namespace cohort
