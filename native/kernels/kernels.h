// The hot operations. This class is their plain ATen form, which runs on any device; a tuned back end overrides
// what it can do faster and is tested against it.
//
// Shapes: T tokens, D model width, H query heads, KV key heads, d head size, V vocabulary.
// Results have the type of the activations. On a CPU those are float32 even where the weights are bf16.
#pragma once

#include <functional>
#include <memory>

#include "native/kernels/arguments.h"
#include "native/torch.h"

namespace cohort {

/// Members whose queries lie one after another and all see `sharedKeys` (a prompt, perhaps none) besides their own.
struct AttentionGroup {
  Span sharedKeys;
  std::vector<AttentionMember> members;
};

/// Describes prefill, decode and training alike. Every query belongs to exactly one member, and so does every key
/// that is not only shared.
using AttentionLayout = std::vector<AttentionGroup>;

/// q is [T, H, d]; k and v are [keys, KV, d]. Only the last dimension has to be contiguous.
struct Qkv {
  Tensor q, k, v;
};

struct Attended {
  Tensor output;     ///< [T, H, d]
  Tensor logSumExp;  ///< [T, H], float32
};

/// Attention over one layout, prepared once for all the layers of a pass. See `Kernels::attend`.
class Attention {
 public:
  virtual ~Attention() = default;

  virtual Attended forward(const Qkv& inputs) const = 0;
  virtual void backward(const Tensor& gradOutput, const Qkv& inputs, const Attended& attended,
                        const Qkv& gradients) const = 0;
};

struct HeadFormat {
  at::ScalarType dtype;
  int64_t size;
};

/// Exactly `rows` members with one query each, and at most so many keys for a member and for a group.
struct DecodeBounds {
  int64_t rows, ownKeys, sharedKeys;
};

/// Attention whose layout can change after a call of it has been recorded.
class DecodeAttention : public Attention {
 public:
  virtual void update(const AttentionLayout& layout) = 0;
};

using Replay = std::function<void()>;

/// Records work on a device, so that repeating it takes the host one call.
class Recorder {
 public:
  virtual ~Recorder() = default;

  virtual std::shared_ptr<DecodeAttention> planDecode(const DecodeBounds& bounds) const = 0;
  /// `work` may be run more than once, and must not copy to or from the host. A replay uses the same addresses, so its
  /// inputs and outputs have to exist beforehand and stay where they are.
  virtual Replay record(const std::function<void()>& work) = 0;
};

/// Each [T], float32.
struct TokenScores {
  Tensor logprob, entropy, logSumExp;
};

struct AdamwState {
  Tensor weights, gradient, firstMoment, secondMoment;
};

class Kernels {
 public:
  virtual ~Kernels() = default;

  /// Names the back end, for reports.
  virtual std::string describe() const { return "portable"; }

  /// x wᵀ + bias + residual; the last two may be undefined.
  virtual Tensor linear(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) const;
  /// output += x wᵀ, where `output` may be some columns of a wider tensor.
  virtual void addLinear(const Tensor& output, const Tensor& x, const Tensor& w) const;
  virtual Tensor linearInputGradient(const Tensor& gradOutput, const Tensor& w) const;
  /// `gradW` is float32; `precision`, the weights' type, is that of the product.
  virtual void addLinearWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x,
                                       at::ScalarType precision) const;

  virtual Tensor rmsNorm(const Tensor& x, const Tensor& w, double epsilon) const;
  /// Returns the gradient of x, plus `gradResidual` if defined, and adds the weight's to `gradW`.
  virtual Tensor rmsNormBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& w, double epsilon,
                                 const Tensor& gradW, const Tensor& gradResidual) const;

  /// Rotates heads [T, heads, d] in place by cos and sin [T, d/2]. `backward` applies the transpose.
  virtual void rotate(const Tensor& heads, const Tensor& cos, const Tensor& sin, bool backward) const;

  /// silu(gate) * up, from [T, 2F] that holds gate and then up.
  virtual Tensor swiglu(const Tensor& gateUp) const;
  virtual Tensor swigluBackward(const Tensor& gradOutput, const Tensor& gateUp) const;

  /// Zeroes elements of x [T, width] and scales up the rest. Each one's fate depends only on its token's entry of
  /// `keys` (int64, below 2^32), its column and the salt, so a backward pass meets the same mask.
  virtual Tensor dropout(const Tensor& x, const Tensor& keys, Dropout dropout) const;

  /// pool[slots[i]] = rows[i]. Of rows with the same slot, any mixture may be left there.
  virtual void scatterRows(const Tensor& pool, const Tensor& slots, const Tensor& rows) const;

  virtual Attended attend(const Qkv& inputs, const AttentionLayout& layout) const;
  /// Adds to `gradients`, which are shaped like `inputs`.
  virtual void attendBackward(const Tensor& gradOutput, const Qkv& inputs, const Attended& attended,
                              const AttentionLayout& layout, const Qkv& gradients) const;
  /// What the decoder calls. Unless a back end has indexes to prepare, it leads to the two above.
  virtual std::shared_ptr<const Attention> planAttention(AttentionLayout layout, const HeadFormat& heads) const;
  /// Null where decode steps cannot be recorded.
  virtual std::unique_ptr<Recorder> recorder(const HeadFormat&) const { return nullptr; }

  /// Scores `targets` [T] under softmax(logits / temperature).
  virtual TokenScores scoreTokens(const Tensor& logits, const Tensor& targets, double temperature) const;
  /// The gradient of the logits, which may take their memory. `gradEntropy` may be undefined.
  virtual Tensor scoreTokensBackward(const Tensor& logits, const Tensor& targets, double temperature,
                                     const TokenScores& scores, const Tensor& gradLogprob,
                                     const Tensor& gradEntropy) const;

  /// Draws one token for each row of `logits`, which it may overwrite. Each token gets an exponential waiting time
  /// from (key, token id) and the least time / probability wins. That is Gumbel-max: an exact draw that rounding
  /// seldom flips.
  virtual std::vector<Draw> draw(const Tensor& logits, std::span<const DrawRequest> requests) const;

  /// A scalar on the tensor's device, float64 where that has it.
  virtual Tensor sumOfSquares(const Tensor& flat) const;
  /// Updates weights and moments, and zeroes the gradient.
  virtual void adamw(const AdamwState& state, const AdamwUpdate& update) const;
};

/// The fastest kernels for `device`. COHORT_KERNELS (portable, baseline, avx2, avx512) forces a choice.
/// On a GPU, those that fail their self-check give way to their twins; `unchecked` keeps them, for a report on them.
std::unique_ptr<Kernels> kernelsFor(at::Device device, bool unchecked = false);

}  // namespace cohort
