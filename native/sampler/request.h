// The sampler's requests and results.
#pragma once

#include <string>
#include <vector>

#include "native/model/routes.h"
#include "native/vision/picture.h"

namespace cohort {

/// Several completions of one prompt.
struct SampleRequest {
  int64_t id = 0;
  std::vector<int32_t> prompt;
  /// The indexes, within the prompt's group, of the completions to sample.
  Span members;
  /// Key of the counter-based RNG. The noise depends only on this, the member index, the position and the token id.
  std::vector<int64_t> key;
  /// The token limit over all of a row's turns, replies included.
  int64_t maxTokens = 0;
  SamplingFilters filters;
  std::vector<int32_t> stopTokens;
  /// A completion ends with the token that completes one of these.
  std::vector<std::string> stopStrings;
  /// Whether to keep the rows' activations, because they will be trained on next.
  bool keepsActivations = false;
  /// If above 0, the rows are multi-turn episodes with at most this many tokens per turn. After each turn a row waits
  /// for a `Reply`.
  int64_t turnTokens = 0;
  /// Null for a prompt of text alone.
  std::shared_ptr<const Visuals> visuals = {};
  /// Whether to stream: every token but a turn's last is also reported as soon as it is sampled.
  bool streams = false;
  /// Whether it may use the cached prefixes of other calls that say so too. Otherwise it starts cold, so that its
  /// rounding does not depend on what came before it.
  bool sharesCache = false;
  /// Whether to report the experts that each token has used. A turn's last token then goes through the model too.
  bool recordsRoutes = false;
};

/// Tokens to insert after a row's turn, such as a tool result. An empty reply ends the row.
struct Reply {
  int64_t request = 0;
  int64_t member = 0;
  std::vector<int32_t> tokens;
};

/// The tokens sampled in one turn.
struct Completion {
  int64_t request = 0;
  int64_t member = 0;
  std::vector<int32_t> tokens;
  std::vector<float> logprobs, entropies;
  /// True if a stop token or stop string ended the turn, and false if a length limit did.
  bool stopped = false;
  /// The value of the state before each token, if the model has a value head.
  std::vector<float> values = {};
  /// Marks a streamed update, which has only the newest token and no scores.
  bool isPartial = false;
  /// Those of the tokens since the row's last turn, replies included. Only a request's first turn has the prompt's.
  RouteBytes routes = {}, promptRoutes = {};
};

/// The bytes that each token adds to decoded text: token i has bytes[offsets[i], offsets[i + 1]).
struct TokenBytes {
  std::vector<uint8_t> bytes;
  std::vector<int32_t> offsets;
};

}  // namespace cohort
