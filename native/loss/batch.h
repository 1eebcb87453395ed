// Completions to score or train on.
#pragma once

#include "native/model/prompt.h"
#include "native/model/routes.h"

namespace cohort {

/// A row is one completion of one of the prompts. Every per-token array is indexed like `tokens`.
struct Batch {
  std::vector<int32_t> promptTokens, promptOffsets;
  std::vector<int32_t> tokens, offsets;
  /// For each row, the index of its prompt.
  std::vector<int32_t> promptOfRow;
  /// The per-token loss mask; 0 means attended to but not scored. If empty, every token is scored.
  std::vector<uint8_t> mask;
  /// For each prompt, its images and videos, or null. Empty if all prompts are text only.
  std::vector<std::shared_ptr<const Visuals>> visuals = {};
  /// For each prompt and for each row, or empty: the experts that its tokens must use. The routers choose for one whose
  /// own entry is empty.
  std::vector<RouteBytes> promptRoutes = {}, routes = {};

  int64_t rows() const { return std::ssize(promptOfRow); }
  Span rowSpan(int64_t row) const { return {offsets[row], offsets[row + 1] - offsets[row]}; }
  Span promptSpan(int64_t prompt) const {
    return {promptOffsets[prompt], promptOffsets[prompt + 1] - promptOffsets[prompt]};
  }
  std::span<const int32_t> rowTokens(int64_t row) const;
  Prompt prompt(int64_t index, const ModelSpec& spec) const;
  bool scored(int64_t token) const { return mask.empty() || mask[token]; }
  void validate(const ModelSpec& spec) const;
};

}  // namespace cohort
