#pragma once

#include "native/sampler/request.h"

namespace cohort {

/// One completion in progress: its tokens so far, its next draw, and whether it is over.
class SampledRow {
 public:
  SampledRow(const SampleRequest& request, int64_t member);

  DrawRequest nextDraw() const;
  /// Returns whether the row is finished.
  bool append(const Draw& draw, const TokenBytes& tokenBytes);
  Completion& completion() { return completion_; }

 private:
  void remember(int32_t token);
  bool completesStopString(int32_t token, const TokenBytes& tokenBytes);

  const SampleRequest* request_;
  Completion completion_;
  uint64_t key_ = 0;
  /// Sorted; kept only for the repetition penalty.
  std::vector<int32_t> seen_;
  /// The end of the text, as far back as a stop string could begin.
  std::string tail_;
};

}  // namespace cohort
