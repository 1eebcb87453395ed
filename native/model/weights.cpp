#include "native/model/weights.h"

namespace cohort {

Weights::Weights(const Buckets& stored, const Buckets* adapter, bool float32Head, bool gatherAll)
    : stored_(stored), adapter_(adapter) {
  const int64_t count = gatherAll || stored.resident() ? stored.count() : 1;
  for (int64_t bucket = 0; bucket < count; ++bucket) held_.push_back(adapted(stored.gather(bucket)(), bucket));
  head_ = float32Head ? headOf(root()).to(at::kFloat) : headOf(root());
}

Bucket Weights::adapted(const Bucket& base, int64_t bucket) const {
  return adapter_ && bucket < adapter_->count() ? base.with(adapter_->views()[bucket]) : base;
}

Bucket Weights::layer(int64_t index, int64_t next) {
  if (holdsAllLayers()) return held_[index + 1];
  const std::function<Bucket()> wanted = fetchingIndex_ == index ? std::move(fetching_) : stored_.gather(index + 1);
  fetchingIndex_ = next;
  fetching_ = fetchingIndex_ >= 0 ? stored_.gather(next + 1) : nullptr;
  return adapted(wanted(), index + 1);
}

}  // namespace cohort
