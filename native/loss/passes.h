// Scoring a batch and taking its gradient, with the logits of only a slice of positions alive at a time.
#pragma once

#include <atomic>

#include "native/loss/batch.h"
#include "native/loss/policy_loss.h"

namespace cohort {

struct PassLimits {
  int64_t tokens = 4096;
  /// Positions whose logits exist at once.
  int64_t headSlice = 512;
  bool recompute = false;
  /// Once another thread sets this, the remaining passes are skipped and the results mean nothing.
  std::shared_ptr<std::atomic<bool>> interrupted = std::make_shared<std::atomic<bool>>();
};

/// The numbers that go with a batch in training.
struct LossTargets {
  /// Per row. `weights` multiplies each of the row's token losses.
  std::vector<float> advantages, weights;
  /// Per token, or empty. See `LossInputs`.
  std::vector<float> old, reference, sampler, surrogateScales, entropyWeights;

  /// Decides the masks of an adapter that has dropout.
  uint64_t dropoutSeed = 0;

  void validate(const Batch& batch, const LossSettings& settings) const;
};

/// Per token, and 0 where the mask is.
struct BatchScores {
  std::vector<float> logprobs, entropies;
};

struct BatchLoss {
  /// [rows, RowStatistic::Count] sums.
  std::vector<float> statistics;
  /// Per token, and 0 where the mask is.
  std::vector<float> logprobs;
  /// Tokens that went backward, and how many of them sampling had already taken forward.
  int64_t tokens = 0, reusedTokens = 0;
};

/// Batches and targets must have been validated.
class Passes {
 public:
  Passes(const Decoder& decoder, Weights& weights, Group* group, PassLimits limits, double temperature);

  BatchScores score(const Batch& batch) const;
  /// Adds the batch's gradient to `gradients`. Rows in `kept` skip the forward pass; `release` is called before
  /// any pass that needs memory for activations of its own.
  BatchLoss forwardBackward(const Batch& batch, const LossTargets& targets, const LossSettings& settings,
                            Gradients& gradients, KeptActivations& kept, const std::function<void()>& release) const;

 private:
  /// Positions that the head handles together.
  struct HeadInputs {
    Tensor hidden, targets;

    HeadInputs slice(Span span) const;
  };

  /// Empty passes that this rank must add to its `own`, to make the same collective calls as the others.
  int64_t fillerPasses(int64_t own, bool inLockstep) const;
  /// Returns the log-probs of the pass's scored tokens.
  Tensor backwardPass(const Batch& batch, const Pass& pass, const LossTargets& targets, const LossSettings& settings,
                      const Tensor& statistics, Gradients& gradients) const;
  HeadInputs headInputs(const Batch& batch, const Pass& pass, Tape* tape) const;
  TokenScores scoreSlices(const HeadInputs& head) const;
  /// Scores the block, asks `lossOf` for the gradient of the scores, and writes that of the hidden states.
  void backwardBlock(const HeadInputs& block, const std::function<LossOutputs(const TokenScores&)>& lossOf,
                     const Tensor& gradHidden, Gradients& gradients) const;

  const Decoder& decoder_;
  Weights& weights_;
  Group* group_;
  PassLimits limits_;
  double temperature_;
};

}  // namespace cohort
