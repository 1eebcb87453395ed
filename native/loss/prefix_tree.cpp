#include "native/loss/prefix_tree.h"

#include <bit>
#include <numeric>

namespace cohort {
namespace {

int64_t commonLength(const Path& a, const Path& b) {
  const int64_t end = std::min(a.length(), b.length());
  int64_t i = a.prompt == b.prompt ? a.prompt->length() : 0;
  while (i < end && a[i] == b[i]) ++i;
  return i;
}

/// Lowers `shared`, which is between neighbours, wherever a branch would save fewer than `minSaving` tokens. The run
/// before such a branch is then repeated in each of its children.
void dropShortRuns(std::vector<int64_t>& shared, std::span<const int64_t> lengths, int64_t minSaving) {
  struct Node {
    int64_t first, last, start;
  };
  for (std::vector<Node> nodes{{0, std::ssize(shared), 0}}; !nodes.empty();) {
    auto [first, last, start] = nodes.back();
    nodes.pop_back();
    if (first == last) continue;
    const int64_t end = *std::min_element(shared.begin() + first, shared.begin() + last);
    // A path that ends here is no branch. It stays with the next, which covers it at no cost.
    while (first < last && lengths[first] == end) ++first;
    const int64_t extraChildren = std::count(shared.begin() + first, shared.begin() + last, end);
    const int64_t childStart = (end - start) * extraChildren >= minSaving ? end : start;
    for (int64_t i = first; i <= last; ++i) {
      if (i < last && shared[i] > end) continue;
      nodes.push_back({std::exchange(first, i + 1), i, childStart});
      if (i < last) shared[i] = childStart;
    }
  }
}

}  // namespace

PrefixTree::PrefixTree(std::span<const Path> paths, int64_t minSaving, bool mergesRows) : order_(paths.size()) {
  if (paths.empty()) return;
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, [&](int64_t first, int64_t second) {
    const Path &a = paths[first], &b = paths[second];
    const int64_t common = commonLength(a, b);
    return common < b.length() && (common == a.length() || a[common] < b[common]);
  });
  std::vector<int64_t> shared, lengths;
  for (size_t rank = 0; rank + 1 < paths.size(); ++rank) {
    const Path &a = paths[order_[rank]], &b = paths[order_[rank + 1]];
    shared.push_back(
        std::min(commonLength(a, b), mergesRows ? INT64_MAX : std::min(a.prompt->length(), b.prompt->length())));
    lengths.push_back(a.length());
  }
  dropShortRuns(shared, lengths, minSaving);
  least_.push_back(std::move(shared));
  for (size_t width = 1; width < least_.back().size(); width *= 2) {
    std::vector<int64_t> level(least_.back().size() - width);
    for (size_t i = 0; i < level.size(); ++i) level[i] = std::min(least_.back()[i], least_.back()[i + width]);
    least_.push_back(std::move(level));
  }
}

int64_t PrefixTree::shared(int64_t rank, int64_t other) const {
  const auto [first, last] = std::minmax(rank, other);
  const int level = std::bit_width<uint64_t>(last - first) - 1;
  return std::min(least_[level][first], least_[level][last - (int64_t{1} << level)]);
}

AttentionLayout treeLayoutOf(std::span<const int64_t> parents) {
  const int64_t count = std::ssize(parents);
  // Where each token's subtree ends. It is a node's last token if it has any child but the next token.
  std::vector<int64_t> ends(count);
  for (int64_t token = count - 1; token >= 0; --token) {
    ends[token] = std::max(ends[token], token + 1);
    if (parents[token] >= 0) ends[parents[token]] = std::max(ends[parents[token]], ends[token]);
  }
  AttentionLayout layout;
  for (int64_t start = 0, end = 1; start < count; start = end++) {
    while (end < ends[start] && ends[end] == ends[start]) ++end;
    const Span node{start, end - start};
    layout.segments.push_back({node, node, true});
    if (ends[start] > end) layout.segments.push_back({{end, ends[start] - end}, node});
  }
  return layout;
}

}  // namespace cohort
