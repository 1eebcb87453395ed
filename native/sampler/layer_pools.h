#pragma once

#include "native/model/decoder.h"

namespace cohort {

/// A pool [slots, ...] for each tensor of one kind that a layer keeps while sampling. Pools move as they grow, so a
/// CUDA graph finds them through a table of their locations, which stays where it is.
class LayerPools {
 public:
  /// With `isHeadMajor`, a head's slots are adjacent in memory.
  LayerPools(const Decoder& decoder, std::vector<PerToken> Declaration::* kind, bool isHeadMajor);

  int64_t slots() const { return slots_; }
  /// Keeps the contents.
  void growTo(int64_t slots);
  void clear() { pools_.clear(), slots_ = 0; }

  const std::vector<std::vector<Tensor>>& all() const { return pools_; }
  CachePools of(int64_t layer, const Tensor& slots = {}) const { return {pools_[layer], slots, locations_[layer]}; }

 private:
  at::TensorOptions activations_;
  bool isHeadMajor_;
  int64_t slots_ = 0;
  /// Each by layer.
  std::vector<std::vector<PerToken>> declared_;
  std::vector<std::vector<Tensor>> pools_;
  std::vector<Tensor> locations_;
  Tensor allLocations_;
};

}  // namespace cohort
