// The vision tower of Qwen2.5-VL and Qwen3-VL. Its blocks are the decoder's layers, with attention that is not causal.
//
// A call fetches each bucket once, with or without pictures, so a rank that has none can keep step with the others.
#pragma once

#include "native/model/gradients.h"
#include "native/model/weights.h"
#include "native/vision/patches.h"

namespace cohort {

class Tower {
 public:
  Tower(const ModelSpec& spec, const Kernels& kernels, at::TensorOptions activations);

  /// Each picture is computed alone, so its features do not depend on the others.
  Features encode(Weights& weights, std::span<const Picture* const> pictures) const;
  /// Takes `picture`, which may be null, forward again, and adds to `gradients`.
  void backward(Weights& weights, const Picture* picture, const Tensor& gradFeatures, bool recompute,
                Gradients& gradients) const;

 private:
  /// One picture on its way through.
  struct Trip {
    Patches patches;
    Tensor x = {};
    /// The final merger's first.
    std::vector<Tensor> levels = {};
  };

  /// The weights of a stage, with those of the one `direction` further on their way.
  Bucket fetch(Weights& weights, int64_t stage, int64_t direction) const;
  LayerActivations advance(TowerStage stage, const Bucket& weights, Trip& trip) const;
  Layer block(TowerStage stage, const Bucket& weights, const Patches& patches) const;
  void patchesBackward(const Patches& patches, const Tensor& grad, const Bucket& weights,
                       const Bucket& gradients) const;

  /// A merger's input, normed, with the four patches of a cell in one row.
  Tensor joined(TowerStage stage, const Bucket& weights, const Tensor& x) const;
  Tensor mergerBackward(TowerStage stage, const Bucket& weights, const LayerActivations& kept, const Tensor& gradOutput,
                        const Bucket& gradients) const;
  Norm mergerNorm() const { return {blocks_, kernels_, Slot::MlpNorm, Slot::MlpNormBias}; }

  TowerSpec spec_;
  ModelSpec blocks_;
  std::vector<TowerStage> stages_;
  /// The number that `Weights` and `Gradients` know its first stage by.
  int64_t firstLayer_;
  const Kernels& kernels_;
  at::TensorOptions activations_;
};

}  // namespace cohort
