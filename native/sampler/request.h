// What is asked of the sampler, and what comes back.
#pragma once

#include <string>
#include <vector>

#include "native/vision/picture.h"

namespace cohort {

/// Several completions of one prompt.
struct SampleRequest {
  int64_t id = 0;
  std::vector<int32_t> prompt;
  /// The members of the group to sample.
  Span members;
  /// A draw depends on this, the member and the position, and on nothing else.
  std::vector<int64_t> key;
  /// Over all of a row's turns, replies included.
  int64_t maxTokens = 0;
  SamplingFilters filters;
  std::vector<int32_t> stopTokens;
  /// A completion ends with the token that completes one of these.
  std::vector<std::string> stopStrings;
  /// Whether the rows are to be trained on next, so that their activations are worth keeping.
  bool keepsActivations = false;
  /// Above 0, the rows are episodes with turns of at most so many tokens. After each turn a row waits for a `Reply`.
  int64_t turnTokens = 0;
  /// Null for a prompt of text alone.
  std::shared_ptr<const Visuals> visuals = {};
  /// Whether each token but a turn's last is also reported by itself, as it is drawn.
  bool streams = false;

  Prompt wholePrompt() const { return {prompt, visuals.get()}; }
};

/// Tokens to put after a row's turn, before its next one. None end the row.
struct Reply {
  int64_t request = 0;
  int64_t member = 0;
  std::vector<int32_t> tokens;
};

/// What one turn has sampled.
struct Completion {
  int64_t request = 0;
  int64_t member = 0;
  std::vector<int32_t> tokens;
  std::vector<float> logprobs, entropies;
  /// False if it ran into a limit.
  bool stopped = false;
  /// Of the state before each token, if the model has a value head.
  std::vector<float> values = {};
  /// Only the newest token of a row that streams, and no scores.
  bool isPartial = false;
};

/// The bytes that each token adds to decoded text: token i has bytes[offsets[i], offsets[i + 1]).
struct TokenBytes {
  std::vector<uint8_t> bytes;
  std::vector<int32_t> offsets;
};

}  // namespace cohort
