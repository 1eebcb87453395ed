// Completions to score or train on, and how they are packed into passes.
#pragma once

#include "native/loss/token_weights.h"
#include "native/model/decoder.h"

namespace cohort {

/// Rows that each continue one of the prompts. Everything "per token" elsewhere is indexed like `tokens`.
struct Batch {
  std::vector<int32_t> promptTokens, promptOffsets;
  std::vector<int32_t> tokens, offsets;
  /// For each row, the index of its prompt.
  std::vector<int32_t> promptOfRow;
  /// Per token; 0 means attended to but not scored. Empty scores every token.
  std::vector<uint8_t> mask;
  /// For each prompt, null if it is text alone; or empty if all are.
  std::vector<std::shared_ptr<const Visuals>> visuals = {};

  int64_t rows() const { return std::ssize(promptOfRow); }
  Span rowSpan(int64_t row) const { return {offsets[row], offsets[row + 1] - offsets[row]}; }
  Span promptSpan(int64_t prompt) const {
    return {promptOffsets[prompt], promptOffsets[prompt + 1] - promptOffsets[prompt]};
  }
  Prompt prompt(int64_t index) const;
  bool scored(int64_t token) const { return mask.empty() || mask[token]; }
  void validate(const ModelSpec& spec) const;
};

/// One trip through the decoder. Each prompt appears once, followed by its rows.
struct Pass {
  /// Its outputs are the positions that predict the scored tokens.
  PackedTokens tokens;
  /// For each output, the batch's token and row. A row's outputs are consecutive, unless there are `groups`.
  std::vector<int64_t> scoredTokens, scoredRows;
  /// If groups are whole: the outputs of one after another.
  std::vector<GroupPositions> groups;
};

/// Packs the rows that have a scored token into passes of at most `tokenBudget` tokens. A row that is longer by
/// itself gets a pass of its own. A prompt is repeated only if its rows do not fit one pass.
/// Rows whose activations are in `kept` have passes of their own, which come first. Sampling has no dropout, so with
/// a `dropoutSeed` they are of no use. With `wholeGroups`, all rows of a prompt go in one pass, however long.
std::vector<Pass> planPasses(const Batch& batch, int64_t tokenBudget, KeptActivations* kept = nullptr,
                             std::optional<uint64_t> dropoutSeed = {}, bool wholeGroups = false);

}  // namespace cohort
