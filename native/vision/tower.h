// The vision tower of Qwen2.5-VL and Qwen3-VL. Its blocks are the decoder's layers, with bidirectional attention.
//
// A call fetches each bucket once, with or without pictures, so a rank that has none issues the same collectives as the
// others.
#pragma once

#include "native/blocks/linear.h"
#include "native/model/gradients.h"
#include "native/model/weights.h"
#include "native/vision/patches.h"

namespace cohort {

class VisionTower {
 public:
  VisionTower(const ModelSpec& spec, const Kernels& kernels, at::TensorOptions activations);

  /// One for each stage.
  std::vector<Declaration> declare() const;

  /// Each picture is computed alone, so its features do not depend on the others.
  Features encode(Weights& weights, std::span<const Picture* const> pictures) const;
  /// Recomputes the forward pass of `picture`, and adds its gradient to `gradients`. Null only issues the collectives.
  void backward(Weights& weights, const Picture* picture, const Tensor& gradFeatures, bool recompute,
                Gradients& gradients) const;

 private:
  /// One picture's activations as it moves through the stages.
  struct PictureState {
    Patches patches;
    Tensor x = {};
    /// The mergers' outputs, with the final merger's first.
    std::vector<Tensor> levels = {};
  };

  /// Turns the four patches of each vision token into its features.
  struct Merger {
    /// A DeepStack merger concatenates the patches before the norm, and the final merger after it.
    int64_t normWidth;
    Norm norm;
    Linear up, down;
  };

  /// Returns a stage's weights, and starts prefetching those of stage + `direction`.
  Bucket fetch(Weights& weights, int64_t stage, int64_t direction) const;
  BlockPass passOf(TowerStage stage, const Bucket& weights, const Patches& patches) const;
  Activations advance(TowerStage stage, const Bucket& weights, PictureState& state) const;

  /// A merger's input after the norm, with each token's four patches concatenated: [vision tokens, 4 * width].
  Tensor joined(const Merger& merger, const BlockPass& pass, const Tensor& x) const;
  Tensor mergerBackward(const Merger& merger, const BlockPass& pass, const Activations& saved, const Tensor& gradOutput,
                        const Bucket& gradients) const;

  TowerSpec spec_;
  Linear patchEmbedding_;
  std::vector<Layer> blocks_;
  /// By feature level.
  std::vector<Merger> mergers_;
  std::vector<TowerStage> stages_;
  /// The layer index of the first stage in `Weights` and `Gradients`.
  int64_t firstLayer_;
  const Kernels& kernels_;
  at::TensorOptions activations_;
};

}  // namespace cohort
