// The parts that layers are made of. A block declares its parameters, what it saves for the backward pass and what it
// caches. Buckets, the KV cache, the loader and the memory planner are all built from those declarations.
//
// Backward passes are written by hand instead of left to autograd. They accumulate gradients directly in their bucket,
// save only what is expensive to recompute, and differentiate shared-prefix attention correctly.
#pragma once

#include <functional>

#include "native/kernels/kernels.h"
#include "native/model/parameters.h"

namespace cohort {

/// The inputs that all layers share for one packed batch.
struct LayerContext {
  std::shared_ptr<const Attention> attention;
  /// RoPE tables, [T, frequencies]; undefined with learned position embeddings.
  Tensor cos, sin;
  /// Set only in sampling. Gives a layer's pool for each of its `Declaration::cached`, which the attention layout
  /// indexes.
  std::function<CachePools(int64_t layer)> cache;
  /// [T] RNG keys for LoRA dropout; undefined without dropout.
  Tensor dropoutKeys = {};
  /// If no backward pass can follow, a block need not save what only that reads, and may overwrite the residual.
  bool isInference = false;
  /// Whether each row of a saved tensor must be one token's alone, because it is kept apart from its pass.
  bool isKept = false;
  bool isInGraph = false;

  /// Null unless a block has recurrent state.
  std::shared_ptr<const Recurrence> recurrence = {};
  /// Set only in sampling. Gives a layer's pool for each of its `Declaration::state`, which `recurrence` indexes.
  std::function<CachePools(int64_t layer)> state = {};

  /// [T, experts]: the loss has each layer's router probabilities times this. Undefined without a balancing loss.
  Tensor balancing = {};
  /// A scalar, to which the backward pass adds that loss.
  Tensor balancingLoss = {};
};

/// What a block computes with, in one layer and for one packed batch.
struct BlockPass {
  const Kernels& kernels;
  const Bucket& weights;
  const LayerContext& tokens;
  int64_t layer = 0;
  /// Null without LoRA.
  const AdapterSpec* adapter = nullptr;
  /// For a layer with experts. See `Kernels::route`.
  Tensor routes = {};
};

/// One token's or one sequence's part of a tensor.
struct PerToken {
  std::vector<int64_t> shape;
  /// Whether it is float32 or int32. Otherwise it has the activations' dtype.
  bool isFloat32 = false;
};

struct Declaration {
  std::vector<Parameter> parameters;
  /// What `activations` returns, in order.
  std::vector<PerToken> saved = {};
  /// What it keeps in the KV cache while sampling, each as [heads, size].
  std::vector<PerToken> cached = {};
  /// What it keeps for each sequence while sampling, each with two dimensions.
  std::vector<PerToken> state = {};
  /// The elements for each token that its temporary tensors take at their peak.
  int64_t forwardScratch = 0, backwardScratch = 0;
  /// The forward pass's work for each pair of a query and a key.
  int64_t flopsPerKey = 0;
};

/// The first dimension of each is T.
using Activations = std::vector<Tensor>;

/// Recomputes a block's input. It is called only if a parameter's gradient needs it.
using LazyInput = std::function<Tensor()>;

/// A mixer or a feed-forward. It holds no weights and no state.
class Block {
 public:
  virtual ~Block() = default;

  virtual Declaration declare() const = 0;
  /// Whether a CUDA graph can capture its decode step, if it can capture attention's.
  virtual bool canBeCaptured(const Kernels&) const { return true; }
  /// Runs the block up to its last projection, whose output the backward pass does not need.
  virtual Activations activations(const BlockPass& pass, const Tensor& input) const = 0;
  virtual Tensor output(const BlockPass& pass, std::span<const Tensor> saved, const Tensor& residual) const = 0;
  /// Adds to those of `gradients` that are defined, and returns the gradient of the input.
  virtual Tensor backward(const BlockPass& pass, std::span<const Tensor> saved, const LazyInput& input,
                          const Tensor& gradOutput, const Bucket& gradients) const = 0;
};

/// `width` is the hidden size. They throw if the spec is invalid.
std::unique_ptr<const Block> makeBlock(const AttentionSpec& spec, int64_t width, const NormSpec& norm);
std::unique_ptr<const Block> makeBlock(const DeltaNetSpec& spec, int64_t width, const NormSpec& norm);
std::unique_ptr<const Block> makeBlock(const MlpSpec& spec, int64_t width, const NormSpec& norm);
std::unique_ptr<const Block> makeBlock(const ExpertsSpec& spec, int64_t width, const NormSpec& norm);

}  // namespace cohort
