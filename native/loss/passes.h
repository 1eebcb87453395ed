// Scoring a batch and taking its gradient, with the logits of only a slice of positions alive at a time.
#pragma once

#include "native/loss/batch.h"
#include "native/loss/policy_loss.h"

namespace cohort {

struct PassLimits {
  int64_t tokens = 4096;
  /// Positions whose logits exist at once.
  int64_t headSlice = 512;
  bool recompute = false;
};

/// The numbers that go with a batch in training.
struct LossTargets {
  /// Per row. `weights` multiplies each of the row's token losses.
  std::vector<float> advantages, weights;
  /// Per token, or empty. See `LossInputs`.
  std::vector<float> old, reference, surrogateScales, entropyWeights;
};

/// Per token, and 0 where the mask is.
struct BatchScores {
  std::vector<float> logprobs, entropies;
};

class Passes {
 public:
  Passes(const Decoder& decoder, const Parameters& weights, PassLimits limits, double temperature);

  BatchScores score(const Batch& batch) const;
  /// Adds the batch's gradient to `gradients`, and returns [rows, RowStatistic::Count] sums.
  std::vector<float> forwardBackward(const Batch& batch, const LossTargets& targets, const LossSettings& settings,
                                     const Parameters& gradients) const;

 private:
  /// Positions that the head handles together.
  struct HeadInputs {
    Tensor hidden, targets;

    HeadInputs slice(Span span) const;
  };

  HeadInputs headInputs(const Batch& batch, const Pass& pass, Tape* tape) const;
  TokenScores scoreSlices(const HeadInputs& head) const;
  /// Scores the block, asks `lossOf` for the gradient of the scores, and writes that of the hidden states.
  void backwardBlock(const HeadInputs& block, const std::function<LossOutputs(const TokenScores&)>& lossOf,
                     const Tensor& gradHidden, const Parameters& gradients) const;

  const Decoder& decoder_;
  const Parameters& weights_;
  PassLimits limits_;
  double temperature_;
};

}  // namespace cohort
