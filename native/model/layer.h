// One layer of the decoder or of a vision tower: a mixer and then a feed-forward, each behind a norm and added to the
// residual stream.
#pragma once

#include "native/blocks/norm.h"

namespace cohort {

class Layer {
 public:
  Layer(const LayerSpec& spec, int64_t width, const NormSpec& norm);

  const Declaration& declaration() const { return declaration_; }
  bool canBeCaptured(const Kernels& kernels) const {
    return mixer_.block->canBeCaptured(kernels) && feedForward_.block->canBeCaptured(kernels);
  }

  /// The first is the input, which alone is kept under activation checkpointing.
  Activations activations(const BlockPass& pass, const Tensor& input) const;
  Tensor output(const BlockPass& pass, const Activations& saved) const;
  /// Recomputes the activations if `saved` has only the input. Adds to those of `gradients` that are defined, and
  /// returns the gradient of the input.
  Tensor backward(const BlockPass& pass, const Activations& saved, const Tensor& gradOutput,
                  const Bucket& gradients) const;

 private:
  struct Sublayer {
    Norm norm;
    std::unique_ptr<const Block> block;
    /// Its range of the layer's activations: its input before the norm, and then the block's own.
    Span saved = {};

    const Tensor& input(const Activations& all) const { return all[saved.start]; }
    std::span<const Tensor> own(const Activations& all) const {
      return std::span(all).subspan(saved.start + 1, saved.length - 1);
    }
  };

  Sublayer mixer_, feedForward_;
  Declaration declaration_;
};

HeadFormat headFormatOf(std::span<const LayerSpec> specs, at::ScalarType dtype);

std::vector<Layer> makeLayers(std::span<const LayerSpec> specs, int64_t width, const NormSpec& norm);

}  // namespace cohort
