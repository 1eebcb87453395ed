#include "native/model/value_head.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>

#include "native/kernels/counter_rng.h"

namespace cohort {
namespace {

constexpr std::string_view kWeight = "value", kBias = "valueBias";

}  // namespace

void addValueHead(BucketLayout& root, int64_t width) {
  root.add({std::string(kWeight), ParameterKind::Vector, {width}});
  root.add({std::string(kBias), ParameterKind::Vector, {1}});
}

bool hasValueHead(const Bucket& root) { return root[kWeight].defined(); }

Tensor valuesOf(const Bucket& root, const Tensor& hidden) {
  return at::mv(hidden.to(at::kFloat), root[kWeight].to(at::kFloat)).add_(root[kBias]);
}

void valuesBackward(const Bucket& root, const Tensor& hidden, const Tensor& gradValues, const Bucket& gradients,
                    const Tensor& gradHidden) {
  gradients[kWeight].add_(at::mv(hidden.to(at::kFloat).t(), gradValues));
  gradients[kBias].add_(gradValues.sum());
  gradHidden.add_(at::outer(gradValues, root[kWeight].to(at::kFloat)));
}

void initValueHeadWeights(const Buckets& masterWeights, uint64_t seed) {
  const BucketLayout& layout = masterWeights.layout(0);
  require(layout.find(kWeight), "the model has no value head");
  const double bound = 1 / std::sqrt(layout.find(kWeight)->shape[0]);
  at::Generator generator = at::detail::createCPUGenerator(foldIn(1, seed));
  const Span mine = masterWeights.range(0);
  for (const std::string_view slot : {kWeight, kBias}) {
    const BucketLayout::Entry& entry = *layout.find(slot);
    const Tensor drawn = at::empty(entry.shape).uniform_(-bound, bound, generator);
    const int64_t start = std::max(entry.offset, mine.start);
    const int64_t length = std::min(entry.offset + drawn.numel(), mine.end()) - start;
    if (length > 0) {
      masterWeights.local(0).narrow(0, start - mine.start, length).copy_(drawn.narrow(0, start - entry.offset, length));
    }
  }
}

}  // namespace cohort
