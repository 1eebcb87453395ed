// The one decoder, for prefill, decode, scoring and training. It holds no weights and no state.
#pragma once

#include "native/model/gradients.h"
#include "native/model/kept_activations.h"
#include "native/model/weights.h"
#include "native/vision/picture.h"

namespace cohort {

/// Tokens of several sequences, one after another with no padding.
struct PackedTokens {
  std::vector<int64_t> ids, positions;
  AttentionLayout layout;
  /// The tokens whose hidden states are wanted; one may come several times.
  std::vector<int64_t> outputs;
  decltype(Positioned::throughCache) throughCache;
  /// If not null, each token's activations go there, or in `recall` come from there, at its entry of `keptSlots`.
  KeptActivations* kept = nullptr;
  std::vector<int64_t> keptSlots;
  /// One for each token, or none for no dropout.
  std::vector<int64_t> dropoutKeys;
  /// The pictures of its prompts, the tokens that are their cells, and those tokens' three positions each.
  std::vector<const Picture*> pictures;
  std::vector<int64_t> cells, cellPositions;
  /// Of `pictures`, among others. `recall` needs none.
  const Features* features = nullptr;

  /// Appends `tokens`, the first at `position`, and returns where they lie.
  Span append(std::span<const int32_t> tokens, int64_t position);
  Span append(const Prompt& prompt);
  /// One token, for a rank that has no work but must keep step with the others.
  static PackedTokens filler();
};

/// `PackedTokens` on the device.
struct PlacedTokens {
  Tensor ids, positions, outputs;
  /// The forward pass fills in cos and sin.
  Positioned positioned;
  KeptActivations* kept = nullptr;
  Tensor keptSlots = {};
  /// Undefined without pictures. The features are all of theirs, joined along the cells.
  Tensor cells = {}, cellPositions = {}, features = {};
};

/// What a forward pass leaves for the backward pass.
struct Tape : PlacedTokens {
  /// Keep only each layer's input, and redo the layer on the way back.
  bool recompute = false;
  /// Empty if the activations are in `kept`.
  std::vector<LayerActivations> layers;
  Tensor beforeFinalNorm;
};

class Decoder {
 public:
  Decoder(ModelSpec spec, const Kernels& kernels, at::Device device, at::ScalarType activationType);

  const ModelSpec& spec() const { return spec_; }
  const Kernels& kernels() const { return kernels_; }
  at::Device device() const { return device_; }
  HeadFormat headFormat() const { return {activationType_, spec_.headSize}; }

  /// The normed hidden states of `tokens.outputs`.
  Tensor forward(Weights& weights, const PackedTokens& tokens, Tape* tape = nullptr) const;
  /// With all layers held, this copies nothing to or from the host, and so can be recorded.
  Tensor forward(Weights& weights, const PlacedTokens& tokens, Tape* tape = nullptr) const;
  /// The same result and tape as `forward`, for tokens whose activations were kept. It runs no layer.
  Tensor recall(const Weights& weights, const PackedTokens& tokens, Tape& tape) const;
  /// Adds to `gradients`, freeing the tape as it goes. Returns the gradient of the features, if a tower learns from it.
  Tensor backward(Weights& weights, Tape& tape, const Tensor& gradHidden, Gradients& gradients) const;

  Tensor logits(const Weights& weights, const Tensor& hidden) const;
  /// Adds the head's gradient to `gradients`, unless it is frozen, and returns that of `hidden`.
  Tensor logitsBackward(const Weights& weights, const Tensor& hidden, const Tensor& gradLogits,
                        Gradients& gradients) const;

 private:
  PlacedTokens place(const PackedTokens& tokens) const;
  void addRotation(PlacedTokens& tokens) const;
  Norm finalNorm() const { return {spec_, kernels_, Slot::FinalNorm, Slot::FinalNormBias}; }

  ModelSpec spec_;
  const Kernels& kernels_;
  at::Device device_;
  at::ScalarType activationType_;
  Tensor frequencies_, axes_;
};

}  // namespace cohort
