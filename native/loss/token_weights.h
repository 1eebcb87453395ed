// TW-GRPO's token weights (Dang et al., arXiv 2505.24718): a position counts for more where the distributions of a
// group's rows differ most. The weights have a gradient, which reaches every logit of every row.
#pragma once

#include "native/kernels/arguments.h"
#include "native/torch.h"

namespace cohort {

/// A group's scored tokens, ordered by their position in their rows.
class GroupPositions {
 public:
  /// `lengths` are the rows'. At the first `alike` positions all rows have read the same tokens.
  GroupPositions(std::span<const int64_t> lengths, int64_t alike);

  int64_t count() const { return std::ssize(firstTokens_) - 1; }
  Span tokensAt(Span positions) const;
  /// Runs of the positions in `within`, of at most `tokens` each if no row had ended, and at least one position.
  std::vector<Span> slices(Span within, int64_t tokens) const;

  /// How much the rows differ at each of `positions`, from the logits of their tokens. Rows that have ended count as
  /// uniform distributions.
  Tensor spreads(const Tensor& logits, Span positions, double temperature) const;
  /// The float32 gradient of those logits.
  Tensor spreadsBackward(const Tensor& logits, Span positions, double temperature, const Tensor& gradSpreads) const;

  /// For each token, from 1 to 1 + `span`. Autograd can differentiate it.
  Tensor weights(const Tensor& allSpreads, double span) const;

 private:
  /// Some positions' rows: their log-probs, and by how much each is below the mean.
  struct Gaps {
    /// `slots` says where each token's row lies among the [positions * rows] of `gaps`.
    Tensor logprobs, slots, gaps;
  };

  /// Calls `visit(run, tokens, gaps)` for a few of `positions` at a time; the spans count from the start of `logits`.
  void forEachRun(const Tensor& logits, Span positions, double temperature,
                  const std::function<void(Span, Span, const Gaps&)>& visit) const;

  int64_t rows_, alike_;
  std::vector<int64_t> firstTokens_{0};
};

}  // namespace cohort
