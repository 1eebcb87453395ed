// Joins the scheduler to the model runner. It checks requests, shares time between calls, and shrinks after an OOM.
#pragma once

#include <chrono>

#include "native/sampler/model_runner.h"
#include "native/sampler/scheduler.h"

namespace cohort {

/// Totals since the sampler was made.
struct SamplerCounts {
  int64_t steps = 0, promptTokens = 0, completionTokens = 0;
};

class Sampler {
 public:
  Sampler(const Decoder& decoder, FeatureCache& features, SamplerLimits limits, bool keepsOnlyInputs, bool mergesRows);

  void setTokenBytes(TokenBytes tokenBytes);
  /// Takes all the requests, or none if one of them is not valid.
  void submit(std::vector<SampleRequest> requests);
  /// Drops these requests' unfinished rows.
  void abort(const std::unordered_set<int64_t>& requests);
  void abortAll();
  void reply(const Reply& reply);

  bool idle() const { return scheduler_.idle(); }
  bool canAdvance() const { return scheduler_.canAdvance(); }
  /// Runs one step, and returns the finished turns and the streamed tokens.
  std::vector<Completion> advance(Weights& weights);

  /// Frees the KV cache, so that no later call finds its prefixes. Unfinished rows are recomputed from their tokens.
  void freeCache();
  void freeGraphs() { runner_.freeGraphs(); }
  /// Halves the limits permanently. If they were already at their least, restores the planned ones and returns false.
  bool shrink();
  const SamplerLimits& limits() const { return limits_; }

  /// After `kept().clear()` the running rows continue, but their activations are no longer kept.
  KeptActivations& kept() { return kept_; }
  /// The tokens that have gone through the model, which is fewer than the rows have if any were shared.
  const SamplerCounts& counts() const { return counts_; }

 private:
  using Clock = std::chrono::steady_clock;

  void validate(const SampleRequest& request) const;
  PendingStep start(Weights& weights, Step& step, const Tensor& drawn = {});
  void endIfIdle();

  const Decoder& decoder_;
  const SamplerLimits planned_;
  SamplerLimits limits_;
  KeptActivations kept_;
  Scheduler scheduler_;
  ModelRunner runner_;
  /// The step that was scheduled ahead.
  PendingStep ahead_;
  TokenBytes tokenBytes_;
  SamplerCounts counts_;
  /// The time that the other calls are owed for the last chunk of a long prefill.
  Clock::duration owed_{};
  /// This rollout's actual demand. Shrinking starts from it, because limits above it did not cause the OOM.
  int64_t submittedRows_ = 0, requestedPages_ = 0;
};

}  // namespace cohort
