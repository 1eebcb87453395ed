// The decoder, shared by prefill, decode, scoring and training. It holds no weights and no state.
#pragma once

#include "native/model/gradients.h"
#include "native/model/kept_activations.h"
#include "native/model/weights.h"
#include "native/vision/picture.h"

namespace cohort {

/// Packed sequences: their tokens are concatenated with no padding.
struct PackedTokens {
  std::vector<int64_t> ids, positions;
  AttentionLayout layout;
  /// Indexes of the tokens whose hidden states are returned; an index may repeat.
  std::vector<int64_t> outputs;
  decltype(LayerContext::updateCache) updateCache;
  /// If not null, `forward` stores each token's activations here at its entry of `keptSlots`, and `forwardFromKept`
  /// loads them.
  KeptActivations* kept = nullptr;
  std::vector<int64_t> keptSlots;
  /// One for each token, or none for no dropout.
  std::vector<int64_t> dropoutKeys;
  /// The prompts' pictures, the indexes of their vision tokens, and those tokens' M-RoPE positions [vision tokens, 3].
  std::vector<const Picture*> pictures;
  std::vector<int64_t> visionTokens, visionPositions;
  /// Must include the features of `pictures`. `forwardFromKept` does not need them.
  const Features* features = nullptr;

  /// Appends `tokens`, the first at `position`, and returns their index range.
  Span append(std::span<const int32_t> tokens, int64_t position);
  Span append(const Prompt& prompt);
  /// One dummy token, for a rank that has no work but must issue the same collectives as the others.
  static PackedTokens dummy();
};

/// `PackedTokens` on the device.
struct DeviceTokens {
  Tensor ids, positions, outputs;
  /// The forward pass fills in the RoPE cos and sin.
  LayerContext layerContext;
  KeptActivations* kept = nullptr;
  Tensor keptSlots = {};
  /// Undefined without pictures. `features` is [levels, vision tokens, D], concatenated over the pictures.
  Tensor visionTokens = {}, visionPositions = {}, features = {};
};

/// What a forward pass saves for the backward pass.
struct Tape : DeviceTokens {
  /// Activation checkpointing: saves only each layer's input, and recomputes the layer in the backward pass.
  bool recompute = false;
  /// Empty if the activations are in `kept`.
  std::vector<Activations> layers;
  Tensor beforeFinalNorm;
};

class Decoder {
 public:
  Decoder(ModelSpec spec, const Kernels& kernels, at::Device device, at::ScalarType activationType);

  const ModelSpec& spec() const { return spec_; }
  const Kernels& kernels() const { return kernels_; }
  at::Device device() const { return device_; }
  HeadFormat headFormat() const { return {activationType_, attentionOf(spec_.layers).headSize}; }
  /// One for the root bucket, and then one for each layer.
  std::vector<Declaration> declare() const;

  /// The hidden states of `tokens.outputs` after the final norm: [outputs, D].
  Tensor forward(Weights& weights, const PackedTokens& tokens, Tape* tape = nullptr) const;
  /// If all layers are resident, this copies nothing to or from the host, so a CUDA graph can capture it.
  Tensor forward(Weights& weights, const DeviceTokens& tokens, Tape* tape = nullptr) const;
  /// Gives the same result and tape as `forward` from activations kept during sampling, without running any layer.
  Tensor forwardFromKept(const Weights& weights, const PackedTokens& tokens, Tape& tape) const;
  /// Adds to `gradients`, freeing the tape as it goes. Returns the vision features' gradient if the tower is trained.
  Tensor backward(Weights& weights, Tape& tape, const Tensor& gradHidden, Gradients& gradients) const;

  Tensor logits(const Weights& weights, const Tensor& hidden) const;
  /// Adds the head's gradient to `gradients`, unless it is frozen, and returns that of `hidden`.
  Tensor logitsBackward(const Weights& weights, const Tensor& hidden, const Tensor& gradLogits,
                        Gradients& gradients) const;

 private:
  DeviceTokens toDevice(const PackedTokens& tokens) const;
  void addRopeTables(DeviceTokens& tokens) const;
  BlockPass passOf(int64_t layer, const Bucket& weights, const DeviceTokens& tokens) const {
    return {kernels_, weights, tokens.layerContext, layer, spec_.adapter ? &*spec_.adapter : nullptr};
  }

  ModelSpec spec_;
  const Kernels& kernels_;
  at::Device device_;
  at::ScalarType activationType_;
  std::vector<Layer> layers_;
  Norm finalNorm_;
  Tensor frequencies_, axes_;
};

}  // namespace cohort
