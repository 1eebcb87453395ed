#include "native/model/value_head.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>

#include "native/model/counted_key.h"

namespace cohort {

Tensor valuesOf(const Bucket& outer, const Tensor& hidden) {
  return at::mv(hidden.to(at::kFloat), outer[Slot::Value].to(at::kFloat)).add_(outer[Slot::ValueBias]);
}

void valuesBackward(const Bucket& outer, const Tensor& hidden, const Tensor& gradValues, const Bucket& gradients,
                    const Tensor& gradHidden) {
  gradients[Slot::Value].add_(at::mv(hidden.to(at::kFloat).t(), gradValues));
  gradients[Slot::ValueBias].add_(gradValues.sum());
  gradHidden.add_(at::outer(gradValues, outer[Slot::Value].to(at::kFloat)));
}

void drawValueHead(const Buckets& masters, uint64_t seed) {
  const BucketLayout& layout = masters.layout(0);
  require(layout.find(Slot::Value), "the model has no value head");
  const double bound = 1 / std::sqrt(layout.find(Slot::Value)->shape[0]);
  at::Generator generator = at::detail::createCPUGenerator(absorb(1, seed));
  const Span mine = masters.range(0);
  for (const Slot slot : {Slot::Value, Slot::ValueBias}) {
    const BucketLayout::Entry& entry = *layout.find(slot);
    const Tensor drawn = at::empty(entry.shape).uniform_(-bound, bound, generator);
    const int64_t start = std::max(entry.offset, mine.start);
    const int64_t length = std::min(entry.offset + drawn.numel(), mine.end()) - start;
    if (length > 0) {
      masters.local(0).narrow(0, start - mine.start, length).copy_(drawn.narrow(0, start - entry.offset, length));
    }
  }
}

}  // namespace cohort
