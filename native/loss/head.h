// From hidden states to scores and back, with the logits of only a slice of positions alive at a time.
#pragma once

#include "native/loss/policy_loss.h"
#include "native/loss/token_weights.h"
#include "native/model/decoder.h"

namespace cohort {

/// Some rows of a tensor that may be undefined.
inline Tensor part(const Tensor& tensor, Span span) {
  return tensor.defined() ? tensor.narrow(0, span.start, span.length) : tensor;
}

/// As few slices as `most` allows, of nearly equal length: a short last one would run slowly.
std::vector<Span> evenSlices(int64_t count, int64_t most);

/// Positions that the head handles together.
struct HeadInputs {
  Tensor hidden, targets;

  HeadInputs slice(Span span) const { return {part(hidden, span), part(targets, span)}; }
};

class Head {
 public:
  /// Given the scores of a block's tokens, and their weights if they have any.
  using LossOf = std::function<LossOutputs(const TokenScores& scores, const Tensor& tokenWeights)>;

  Head(const Decoder& decoder, const Weights& weights, int64_t slice, double temperature);

  TokenScores score(const HeadInputs& block) const;
  /// For each state, the KL divergence of this head's prediction from that of `other`.
  Tensor divergence(const Tensor& hidden, const Head& other, const Tensor& otherHidden) const;
  /// Scores the block, asks `lossOf` for the gradient of the scores, and writes that of the hidden states.
  void backward(const HeadInputs& block, const LossOf& lossOf, const Tensor& gradHidden, Gradients& gradients) const;
  /// The same for one group under token weights.
  void backward(const HeadInputs& block, const GroupPositions& group, double weightSpan, const LossOf& lossOf,
                const Tensor& gradHidden, Gradients& gradients) const;

 private:
  Tensor logitsOf(const HeadInputs& block, Span span) const {
    return decoder_.logits(weights_, part(block.hidden, span));
  }
  Tensor logDistribution(const Tensor& hidden) const;
  TokenScores scoreLogits(const Tensor& logits, const HeadInputs& block, Span span) const;
  /// The gradient of the logits of `span`, which may take their memory.
  Tensor scoresBackward(const Tensor& logits, const HeadInputs& block, Span span, const TokenScores& scores,
                        const LossOutputs& loss) const;

  const Decoder& decoder_;
  const Weights& weights_;
  int64_t slice_;
  double temperature_;
};

}  // namespace cohort
