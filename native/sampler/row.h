#pragma once

#include <optional>

#include "native/sampler/request.h"

namespace cohort {

/// One completion in progress: its tokens, its RNG key and its stop conditions.
class SampledRow {
 public:
  SampledRow(const SampleRequest& request, int64_t member);

  /// `unknown` tokens come first, which are being drawn but have not been appended.
  TokenRequest nextTokenRequest(int64_t unknown = 0) const;
  /// Returns whether the turn can be reported. If routes are recorded, that takes one more draw, which is dropped.
  bool append(const SampledToken& sampled, std::optional<float> value, const TokenBytes& tokenBytes);
  /// Whether its turn has all of its tokens, and waits for that draw.
  bool awaitsRoutes() const { return awaitsRoutes_; }
  /// Whether the turn will be reported after the next draw, whatever it gives.
  bool hasOneDrawLeft() const { return request_->recordsRoutes ? awaitsRoutes_ : hasOneTokenLeft(); }
  /// The tokens whose routes have not been reported, which this counts as reported.
  Span takeUnrouted();
  Completion newestToken() const;
  Completion takeTurn();
  void insert(const std::vector<int32_t>& tokens);

  /// The row's index within its group.
  int64_t member() const { return member_; }
  /// Both sampled and inserted tokens.
  const std::vector<int32_t>& tokens() const { return tokens_; }

 private:
  bool hasOneTokenLeft() const;
  void markSeen(int32_t token);
  bool completesStopString(int32_t token, const TokenBytes& tokenBytes);

  const SampleRequest* request_;
  int64_t member_;
  std::vector<int32_t> tokens_;
  Completion turn_;
  bool awaitsRoutes_ = false;
  int64_t routed_ = 0;
  uint64_t key_ = 0;
  /// Sorted; kept only for the repetition penalty.
  std::vector<int32_t> seen_;
  /// The end of the decoded text, as far back as a stop string could begin.
  std::string tail_;
};

}  // namespace cohort
