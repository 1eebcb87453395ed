// Runs the scheduler's steps on the model.
#pragma once

#include "native/sampler/decode_graphs.h"
#include "native/sampler/route_log.h"
#include "native/sampler/sequence.h"
#include "native/vision/feature_cache.h"

namespace cohort {

/// Sorts the chunks so that those with common pages are adjacent, and returns their layout. Each run of common pages is
/// one segment, so attention reads it once for all of its sequences.
AttentionLayout pagedLayoutOf(Pass& pass, int64_t pageSize);

/// A step that the device may still be running.
struct PendingStep {
  /// Gives a draw for each row that the step asks for, in order.
  std::function<std::vector<Draw>()> wait;
  /// The drawn ids on the device, if a step that is scheduled ahead can take them from there.
  Tensor tokens = {};
};

class ModelRunner {
 public:
  ModelRunner(const Decoder& decoder, FeatureCache& features, KeptActivations& kept, int64_t pageSize);

  KvCache& cache() { return cache_; }
  /// It has a step's routes once the step has been waited for.
  RouteLog& routes() { return routes_; }
  /// The cache must have the step's pages. `drawn` has the tokens of the step before, for one that is scheduled ahead.
  PendingStep run(Weights& weights, Step& step, const Tensor& drawn = {});
  void freeGraphs() { graphs_.clear(); }

 private:
  /// The hidden state of each chunk's last token: [chunks, D].
  Tensor forward(Weights& weights, Pass& pass, const Tensor& drawn);
  Features featuresOf(Weights& weights, const Pass& pass, std::span<const PicturePart> parts);
  /// `hidden` has a row for each sequence that draws.
  PendingStep draw(const Weights& weights, const Step& step, const Tensor& hidden) const;

  const Decoder& decoder_;
  FeatureCache& features_;
  KeptActivations& kept_;
  KvCache cache_;
  RouteLog routes_;
  DecodeGraphs graphs_;
};

}  // namespace cohort
