// One layer of the decoder or of a vision tower, forward and backward.
//
// The backward pass is written out instead of left to autograd. That adds gradients straight into their bucket,
// keeps only what is dear to recompute, and gets shared-prompt attention right.
#pragma once

#include <functional>

#include "native/model/adapter.h"

namespace cohort {

/// What every layer needs to know about a run of packed tokens.
struct Positioned {
  std::shared_ptr<const Attention> attention;
  /// [T, headSize / 2]; undefined with learned positions.
  Tensor cos, sin;
  /// Given a layer's fresh q, k and v, returns what the layout indexes. Sampling stores k and v and returns its cache.
  std::function<Qkv(int64_t layer, const Qkv&)> throughCache;
  /// [T], for an adapter's dropout; undefined where there is none.
  Tensor dropoutKeys = {};
};

struct LayerActivations {
  /// Each tensor's first dimension is the tokens.
  Tensor input;
  /// The rest is undefined where a pass recomputes it.
  Tensor qkv, unnormedQueries, unnormedKeys;
  Attended attended;
  Tensor afterAttention, up;
};

inline LayerActivations onlyInput(const Tensor& input) {
  LayerActivations activations;
  activations.input = input;
  return activations;
}

/// A norm's two slots and the model's choice of norm.
class Norm {
 public:
  Norm(const ModelSpec& spec, const Kernels& kernels, Slot weight, Slot bias)
      : spec_(spec), kernels_(kernels), weight_(weight), bias_(bias) {}

  Tensor forward(const Bucket& weights, const Tensor& x) const;
  /// The gradient of x, plus `gradResidual` if that is defined.
  Tensor backward(const Bucket& weights, const Bucket& gradients, const Tensor& x, const Tensor& gradOutput,
                  const Tensor& gradResidual) const;

 private:
  const ModelSpec& spec_;
  const Kernels& kernels_;
  Slot weight_, bias_;
};

class Layer {
 public:
  Layer(const ModelSpec& spec, const Kernels& kernels, const Bucket& weights, const Positioned& tokens, int64_t index);

  /// Everything up to the last projection, which the backward pass has no use for.
  LayerActivations activations(const Tensor& input) const;
  Tensor output(const LayerActivations& kept) const;
  /// Adds to those of `gradients` that are defined, and returns the gradient of the input.
  Tensor backward(const LayerActivations& kept, const Tensor& gradOutput, const Bucket& gradients) const;

 private:
  Tensor project(Projection projection, const Tensor& x, const Tensor& residual = {}) const;
  /// Returns the gradient of the input, which `input` computes again only if a parameter's gradient needs it.
  Tensor projectBackward(Projection projection, const std::function<Tensor()>& input, const Tensor& gradOutput,
                         const Bucket& gradients) const;
  void addBiasGradient(Projection projection, const Tensor& gradOutput, const Tensor& gradBias) const;
  LowRankUpdate updateOf(Projection projection) const;
  Tensor activate(const Tensor& up) const;
  Tensor mlpBackward(const LayerActivations& kept, const Tensor& gradOutput, const Bucket& gradients) const;
  Tensor attentionBackward(const LayerActivations& kept, const Tensor& gradOutput, const Bucket& gradients) const;
  Qkv splitHeads(const Tensor& qkv) const;
  void rotate(const Tensor& qkv, bool backward) const;

  const ModelSpec& spec_;
  const Kernels& kernels_;
  const Bucket& weights_;
  const Positioned& tokens_;
  int64_t index_;
  Norm attentionNorm_, mlpNorm_;
};

}  // namespace cohort
