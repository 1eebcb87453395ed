#include "native/model/gradients.h"

#include "native/profile.h"

namespace cohort {

Gradients::Gradients(const Buckets& stored, const Placement& placement, bool sumsLater)
    : stored_(stored), placement_(placement), sumsLater_(sumsLater), root_(open(0)) {}

Bucket Gradients::open(int64_t bucket) const {
  if (stored_.resident()) return stored_.views()[bucket];
  const BucketLayout& layout = stored_.layout(bucket);
  return layout.view(at::zeros({layout.size()}, at::dtype(at::kFloat).device(placement_.device)));
}

void Gradients::close(int64_t bucket, const Bucket& gradient) {
  if (stored_.resident() && (sumsLater_ || !isLastMicroBatch_ || !placement_.group)) return;
  // One reduction overlaps with the next layer's backward pass. More in flight would only hold more unsharded gradients
  // in memory.
  std::exchange(inFlight_, [] {})();
  inFlight_ = reduce(bucket, gradient.flat());
}

WaitHandle Gradients::reduce(int64_t bucket, const Tensor& full) const {
  ProcessGroup* group = placement_.group.get();
  if (placement_.zeroStage == 0) return group->allReduce(full);
  const WaitHandle arrival = group ? group->reduceScatter(full) : [] {};
  if (stored_.resident()) return arrival;
  return [&local = stored_.local(bucket), shard = group ? group->shardOf(full) : full, arrival] {
    arrival();
    local.add_(shard.to(local.device()));
  };
}

void Gradients::sumAll() {
  for (int64_t bucket = 1; bucket < stored_.count(); ++bucket) close(bucket, open(bucket));
  finish();
}

void Gradients::finish() {
  const Phase phase("summing gradients");
  close(0, root_);
  std::exchange(inFlight_, [] {})();
}

}  // namespace cohort
