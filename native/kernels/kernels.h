// The performance-critical operations. `Kernels` itself is the portable implementation in plain ATen, which runs on any
// device. A tuned back end overrides what it can do faster, and is tested against the portable version.
//
// Shapes: T tokens, D hidden size, H query heads, KV key/value heads, d head size, V vocabulary size, E experts, of
// which each token uses k.
// Results have the dtype of the activations.
#pragma once

#include <functional>
#include <memory>

#include "native/kernels/operands.h"

namespace cohort {

/// Attention over one layout, planned once for all the layers of a forward pass. See `Kernels::attend`.
class Attention {
 public:
  virtual ~Attention() = default;

  virtual AttentionResult forward(const Qkv& inputs) const = 0;
  virtual AttentionResult forwardCached(const Tensor& q, const CachePools& cache) const {
    return forward({q, cache.pools[0], cache.pools[1]});
  }
  /// Overwrites `gradients`, which are shaped like `inputs`.
  virtual void backward(const Tensor& gradOutput, const Qkv& inputs, const AttentionResult& attended,
                        const Qkv& gradients) const = 0;
};

struct HeadFormat {
  at::ScalarType dtype;
  int64_t size, heads, keyHeads;
  /// See `HeadTransform::turned`.
  int64_t turned = 0;
};

/// Exactly `rows` sequences with one query each, and at most `keys` keys each, shared ones included.
struct DecodeBounds {
  int64_t rows, keys, pageSize;
};

/// Attention whose layout can change after it has been captured in a CUDA graph.
class DecodeAttention : public Attention {
 public:
  virtual void update(const AttentionLayout& layout) = 0;
};

using GraphReplay = std::function<void()>;

/// Captures device work as a CUDA graph, so that the host can replay it with one launch.
class GraphCapturer {
 public:
  virtual ~GraphCapturer() = default;

  virtual std::shared_ptr<DecodeAttention> planDecode(const DecodeBounds& bounds) const = 0;
  /// `work` may be run more than once, and must not copy to or from the host. A replay uses the same addresses, so its
  /// inputs and outputs must be allocated beforehand and must not move.
  virtual GraphReplay capture(const std::function<void()>& work) = 0;
};

/// Each [T], float32.
struct TokenScores {
  Tensor logprob, entropy, logSumExp;
};

/// Tokens that the device may still be drawing.
struct PendingTokens {
  std::function<std::vector<SampledToken>()> wait;
  /// Their ids as int64 on the device, so that the next step can be queued first. Undefined if the host has waited.
  Tensor ids = {};
};

struct AdamwState {
  Tensor weights, gradient, firstMoment, secondMoment;
};

class Kernels {
 public:
  virtual ~Kernels() = default;

  /// Names the back end, for reports.
  virtual std::string describe() const { return "portable"; }

  /// Up to this many rows, every kernel gives a row the same bits whatever the other rows are. 0 if that never holds.
  virtual int64_t batchInvariantRows() const { return 0; }

  /// x wᵀ + bias + residual; the last two may be undefined.
  virtual Tensor linear(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) const;
  /// The same, but it may overwrite `residual` with the result.
  virtual Tensor linearOnto(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) const {
    return linear(x, w, bias, residual);
  }
  /// LoRA's second product. Module i adds `scale` × low_i B_iᵀ to the columns `modules[i]` of `output`. `low` is
  /// [T, modules × rank], and `b` stacks the modules' matrices.
  virtual void addLowRank(const Tensor& output, const Tensor& low, const Tensor& b, std::span<const Span> modules,
                          double scale) const;
  /// output += x wᵀ, where `output` may be some columns of a wider tensor.
  virtual void addLinear(const Tensor& output, const Tensor& x, const Tensor& w) const;
  virtual Tensor linearInputGradient(const Tensor& gradOutput, const Tensor& w) const;
  /// gradW += gradOutputᵀ x, where `gradW` is float32.
  virtual void addLinearWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x) const;

  /// The weight's values in `dtype`. A plain weight is returned as it is.
  virtual Tensor dequantize(const WeightMatrix& w, at::ScalarType dtype) const;
  /// Codes and scales as bitsandbytes makes them. `values` is [blocks, kNf4Block].
  virtual WeightMatrix quantizeNf4(const Tensor& values) const;
  /// `linear` with a quantised weight.
  virtual Tensor quantizedLinear(const Tensor& x, const WeightMatrix& w, const Tensor& bias,
                                 const Tensor& residual) const {
    return linear(x, dequantize(w, x.scalar_type()), bias, residual);
  }
  /// Whether a CUDA graph can capture that.
  virtual bool capturesQuantized() const { return false; }

  virtual Tensor rmsNorm(const Tensor& x, const Tensor& w, RmsNormSettings settings) const;
  /// Returns the gradient of x, plus `gradResidual` if defined, and adds the weight's to `gradW`.
  virtual Tensor rmsNormBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& w, RmsNormSettings settings,
                                 const Tensor& gradW, const Tensor& gradResidual) const;

  /// Applies RoPE in place to the first 2n channels of [T, heads, d], with cos and sin [T, n]. `backward` applies the
  /// inverse rotation.
  virtual void applyRope(const Tensor& heads, const Tensor& cos, const Tensor& sin, bool backward) const;

  /// Transforms the queries and keys of `heads` in place, and stores the keys and values in `cache`
  /// unless that is null.
  virtual void transformHeads(const Tensor& heads, const HeadTransform& transform, const CachePools* cache) const;
  /// Turns the gradient of the result into that of `heads` in place, and adds to those of the norms' weights.
  virtual void transformHeadsBackward(const Tensor& gradHeads, const HeadTransform& transform,
                                      const Tensor& gradQueryNorm, const Tensor& gradKeyNorm) const;

  /// silu(gate) * up, where `gateUp` is [T, 2 * intermediate size] with the gate first.
  virtual Tensor swiglu(const Tensor& gateUp) const;
  virtual Tensor swigluBackward(const Tensor& gradOutput, const Tensor& gateUp) const;
  /// GELU's tanh approximation, on [T, width].
  virtual Tensor gelu(const Tensor& x) const;
  virtual Tensor geluBackward(const Tensor& gradOutput, const Tensor& x) const;

  /// x times the sigmoid or SiLU of `gates`, both [T, heads, d]. Only the gates may have gaps between their heads.
  virtual Tensor gate(const Tensor& x, const Tensor& gates, GateKind kind) const;
  /// Returns the gradient of x, and writes that of the gates, which has their strides.
  virtual Tensor gateBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& gates, GateKind kind,
                              const Tensor& gradGates) const;

  /// DeltaNet's causal convolution and SiLU, after which each query and key is normalised, and its two gates. It
  /// updates the history in `cache`, which is null in training.
  virtual DeltaRuleInputs convolve(const ConvolutionInputs& inputs, const Recurrence& plan,
                                   const CachePools* cache) const;
  /// Leaves out the gates. It may overwrite `gradOutput`, writes `gradQkv`, which has the strides of `inputs.qkv`, and
  /// adds to `gradWeight`.
  virtual void convolveBackward(const Tensor& gradOutput, const ConvolutionInputs& inputs, const Recurrence& plan,
                                const Tensor& gradQkv, const Tensor& gradWeight) const;
  /// The gated delta rule. It updates the states in `cache`, which is null in training. Without `savesResidual`, the
  /// result may lack it.
  virtual DeltaRuleResult deltaRule(const DeltaRuleInputs& inputs, const Recurrence& plan, const CachePools* cache,
                                    bool savesResidual) const;
  virtual DeltaRuleGradients deltaRuleBackward(const Tensor& gradOutput, const DeltaRuleInputs& inputs,
                                               const Tensor& residual, const Recurrence& plan) const;
  /// Whether a CUDA graph can capture `convolve` and `deltaRule`.
  virtual bool capturesDeltaNet(const DeltaNetSizes&) const { return false; }

  /// Fills each row of `routes` [T, k] (int32) that starts with -1 with the experts of the largest `logits` [T, E]. The
  /// first of equals wins. Returns the routes' probabilities in float32, which add up to 1 if it `renormalizes`.
  virtual Tensor route(const Tensor& logits, const Tensor& routes, bool renormalizes) const;
  virtual ExpertGroups groupByExpert(const Tensor& routes, int64_t experts) const;
  /// Each row of x times the transpose of its expert's matrix. `w` stacks them.
  virtual Tensor groupedLinear(const Tensor& x, const WeightMatrix& w, const ExpertGroups& groups) const;
  virtual Tensor groupedInputGradient(const Tensor& gradOutput, const WeightMatrix& w,
                                      const ExpertGroups& groups) const;
  virtual void addGroupedWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x,
                                        const ExpertGroups& groups) const;
  /// For each token, the sum of its rows of x times their `weights` [T, k], plus `residual`. Either may be undefined.
  virtual Tensor combineExperts(const Tensor& x, const ExpertGroups& groups, const Tensor& weights,
                                const Tensor& residual) const;
  /// Whether a CUDA graph can capture the routing, `groupedLinear` and `combineExperts`.
  virtual bool capturesExperts() const { return false; }

  /// Inverted dropout on x [T, width], with a counter-based RNG. The mask depends only on the token's entry of `keys`
  /// (int64, below 2^32), the column and the salt, so the backward pass regenerates it.
  virtual Tensor dropout(const Tensor& x, const Tensor& keys, Dropout dropout) const;

  /// pool[slots[i]] = rows[i]. If several rows have the same slot, it may end up with any mixture of them.
  /// With `picks`, it is rows[picks[i]] that is copied.
  virtual void scatterRows(const Tensor& pool, const Tensor& slots, const Tensor& rows, const Tensor& picks = {}) const;

  virtual AttentionResult attend(const Qkv& inputs, const AttentionLayout& layout) const;
  /// Adds to `gradients`, which are shaped like `inputs`.
  virtual void attendBackward(const Tensor& gradOutput, const Qkv& inputs, const AttentionResult& attended,
                              const AttentionLayout& layout, const Qkv& gradients) const;
  /// The decoder's entry point. By default it calls the two methods above; a back end may precompute indexes instead.
  virtual std::shared_ptr<const Attention> planAttention(AttentionLayout layout, const HeadFormat& heads) const;
  /// A prefix tree branches only where that saves this many tokens, because each segment has a cost of its own.
  virtual int64_t minSharedTokens() const { return 4; }
  /// Null if decode steps cannot be captured as CUDA graphs.
  virtual std::unique_ptr<GraphCapturer> graphCapturer(const HeadFormat&) const { return nullptr; }

  /// Log-probs of `targets` [T], and entropies, under softmax(logits / temperature). `logits` is [T, V].
  virtual TokenScores scoreTokens(const Tensor& logits, const Tensor& targets, double temperature) const;
  /// Returns the gradient of the logits, and may overwrite `logits` with it. `gradEntropy` may be undefined.
  virtual Tensor scoreTokensBackward(const Tensor& logits, const Tensor& targets, double temperature,
                                     const TokenScores& scores, const Tensor& gradLogprob,
                                     const Tensor& gradEntropy) const;

  /// Samples one token from each row of `logits` [rows, V], which it may overwrite. A counter-based RNG gives each
  /// token Exp(1) noise from (key, token id), and the largest probability / noise wins. This is the Gumbel-max trick:
  /// it samples exactly, and rounding differences seldom change the result.
  virtual std::vector<SampledToken> sampleTokens(const Tensor& logits, std::span<const TokenRequest> requests) const;
  /// The same, without waiting for the device if the back end can.
  virtual PendingTokens startSampling(const Tensor& logits, std::span<const TokenRequest> requests) const {
    return {[samples = sampleTokens(logits, requests)] { return samples; }};
  }

  /// A scalar on the tensor's device, in float64 if the device supports it.
  virtual Tensor sumOfSquares(const Tensor& flat) const;
  /// Updates weights and moments, and zeroes the gradient.
  virtual void adamw(const AdamwState& state, const AdamwUpdate& update) const;
};

/// The fastest kernels for `device`. COHORT_KERNELS (portable, baseline, avx2, avx512) forces a choice. On a GPU,
/// kernels that fail their self-check fall back to the portable ones. `unchecked` skips the check, so that the caller
/// can run and report it.
std::unique_ptr<Kernels> kernelsFor(at::Device device, bool unchecked = false);

}  // namespace cohort
