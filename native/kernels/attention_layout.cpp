#include "native/kernels/attention_layout.h"

namespace cohort {

std::vector<int64_t> AttentionLayout::slotsOf(std::span<const AttentionSegment> chain) const {
  std::vector<int64_t> slots;
  for (const AttentionSegment& segment : chain) {
    for (int64_t key = segment.keys.start; key < segment.keys.end(); ++key) slots.push_back(slotOf(key));
  }
  return slots;
}

void AttentionLayout::forEachLeaf(const std::function<void(std::span<const AttentionSegment>)>& visit) const {
  std::vector<AttentionSegment> chain;
  for (size_t i = 0; i < segments.size(); ++i) {
    const Span queries = segments[i].queries;
    while (!chain.empty() && chain.back().queries.end() <= queries.start) chain.pop_back();
    chain.push_back(segments[i]);
    if (i + 1 == segments.size() || segments[i + 1].queries.start >= queries.end()) visit(chain);
  }
}

}  // namespace cohort
