// The decoder, shared by prefill, decode, scoring and training. It holds no weights and no state.
#pragma once

#include "native/model/gradients.h"
#include "native/model/kept_activations.h"
#include "native/model/prompt.h"
#include "native/model/routes.h"
#include "native/model/weights.h"

namespace cohort {

/// Packed sequences: their tokens are concatenated with no padding.
struct PackedTokens {
  std::vector<int64_t> ids, positions;
  AttentionLayout layout;
  /// Indexes of the tokens whose hidden states are returned; an index may repeat.
  std::vector<int64_t> outputs;
  /// Only in sampling. Otherwise recurrent state follows the trees of `layout`.
  decltype(LayerContext::cache) cache, state;
  std::vector<CachedRun> runs;
  /// If not null, `forward` stores each token's activations here at its entry of `keptSlots`, unless that is -1, and
  /// `forwardFromKept` loads them.
  KeptActivations* kept = nullptr;
  std::vector<int64_t> keptSlots;
  /// One for each token, or none for no dropout.
  std::vector<int64_t> dropoutKeys;
  /// The vision tokens: their pictures, their indexes, and their M-RoPE positions [vision tokens, 3].
  std::vector<PicturePart> pictures;
  std::vector<int64_t> visionTokens, visionPositions;
  /// Must include the features of `pictures`. `forwardFromKept` does not need them.
  const Features* features = nullptr;
  /// For each token or for none, the routes that it must take. With null, the routers choose.
  std::vector<const uint8_t*> routes;
  /// [T, experts], or empty. See `LayerContext::balancing`.
  std::vector<float> balancing;

  /// Appends `span` of the prompt and the completion together. A token past their end has not been drawn yet, and gets
  /// id 0.
  void append(const Prompt& prompt, std::span<const int32_t> completion, Span span);
  /// One dummy token, for a rank that has no work but must issue the same collectives as the others.
  static PackedTokens dummy();
};

/// `PackedTokens` on the device.
struct DeviceTokens {
  Tensor ids, positions, outputs;
  /// The forward pass fills in the RoPE cos and sin.
  LayerContext layerContext;
  KeptActivations* kept = nullptr;
  KeptActivations::Places keptPlaces = {};
  /// Undefined without pictures. `features` is [levels, vision tokens, D], concatenated over the pictures.
  Tensor visionTokens = {}, visionPositions = {}, features = {};
  /// [layers with experts, T, k]; undefined for a dense model. The forward pass fills in those that are -1.
  Tensor routes = {};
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
  const RouteShape& routeShape() const { return routeShape_; }
  at::Device device() const { return device_; }
  HeadFormat headFormat() const;
  /// One for the root bucket, and then one for each layer.
  std::vector<Declaration> declare() const;

  /// Null if its decode steps cannot be captured as CUDA graphs.
  std::unique_ptr<GraphCapturer> graphCapturer() const;
  DeviceTokens toDevice(const PackedTokens& tokens) const;
  /// `DeviceTokens::routes` for tokens that are free to take any.
  Tensor openRoutes(int64_t tokens) const;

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
  void addRopeTables(DeviceTokens& tokens) const;
  BlockPass passOf(int64_t layer, const Bucket& weights, const DeviceTokens& tokens) const;

  ModelSpec spec_;
  const Kernels& kernels_;
  at::Device device_;
  at::ScalarType activationType_;
  std::vector<Layer> layers_;
  RouteShape routeShape_;
  Norm finalNorm_;
  Tensor frequencies_, axes_;
};

}  // namespace cohort
