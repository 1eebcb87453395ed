#include "native/kernels/cuda/tree_plan.h"

#include <algorithm>
#include <map>

namespace cohort::cuda {
namespace {

// Fewer steps than this are not worth the partial results.
constexpr int64_t kMinSplitSteps = 16;

TreeRange rangeOf(int64_t first, int64_t end, const AttentionSegment& segment) {
  const int64_t diagonal = segment.causal ? segment.keys.end() - segment.queries.end() : TreeRange::kNoMask;
  return {static_cast<int32_t>(first), static_cast<int32_t>(end), static_cast<int32_t>(diagonal)};
}

int64_t stepsOf(const TreeRange& range) { return divideUp(range.end - range.first, kTreeTile); }

int64_t stepsOf(std::span<const TreeRange> ranges) {
  int64_t steps = 0;
  for (const TreeRange& range : ranges) steps += stepsOf(range);
  return steps;
}

/// Calls `visit` with each tile of `rows`.
void forEachTile(Span rows, const auto& visit) {
  for (int64_t first = rows.start; first < rows.end(); first += kTreeTile) {
    visit(Span{first, std::min<int64_t>(kTreeTile, rows.end() - first)});
  }
}

TreeTile tileOf(Span rows, size_t firstRange, size_t endRange, int32_t partial = -1) {
  return {static_cast<int32_t>(rows.start), static_cast<int32_t>(rows.length), static_cast<int32_t>(firstRange),
          static_cast<int32_t>(endRange), partial};
}

void addTile(TreePlan& plan, Span rows, std::span<const TreeRange> ranges, int32_t partial = -1) {
  plan.tiles.push_back(tileOf(rows, plan.ranges.size(), plan.ranges.size() + ranges.size(), partial));
  plan.ranges.insert(plan.ranges.end(), ranges.begin(), ranges.end());
}

/// Removes so many steps from the front of `ranges`, and returns them.
std::vector<TreeRange> takeSteps(std::span<TreeRange>& ranges, int64_t steps) {
  std::vector<TreeRange> taken;
  while (!ranges.empty() && steps > 0) {
    TreeRange& range = ranges.front();
    taken.push_back({range.first, static_cast<int32_t>(std::min<int64_t>(range.end, range.first + steps * kTreeTile)),
                     range.diagonal});
    steps -= stepsOf(taken.back());
    range.first = taken.back().end;
    if (range.first == range.end) ranges = ranges.subspan(1);
  }
  return taken;
}

}  // namespace

TreePlan planQueryTiles(const AttentionLayout& layout, int64_t group) {
  TreePlan plan;
  std::vector<TreeRange> ranges;
  layout.forEachLeaf([&](std::span<const AttentionSegment> chain) {
    const Span queries = chain.back().queries;
    forEachTile({queries.start * group, queries.length * group}, [&](Span rows) {
      ranges.clear();
      for (const AttentionSegment& segment : chain) {
        TreeRange& range = ranges.emplace_back(rangeOf(segment.keys.start, segment.keys.end(), segment));
        range.end = std::min<int64_t>(range.end, divideUp(rows.end(), group) + range.diagonal);
      }
      addTile(plan, rows, ranges);
    });
  });
  std::ranges::reverse(plan.tiles);
  return plan;
}

TreePlan planKeyTiles(const AttentionLayout& layout, int64_t group, int64_t keys, int64_t fullTiles) {
  // From each edge to the next, all keys belong to the same segments.
  std::map<int64_t, std::vector<const AttentionSegment*>> edges{{0, {}}, {keys, {}}};
  for (const AttentionSegment& segment : layout.segments) edges[segment.keys.start], edges[segment.keys.end()];
  for (const AttentionSegment& segment : layout.segments) {
    for (auto edge = edges.find(segment.keys.start); edge->first < segment.keys.end(); ++edge)
      edge->second.push_back(&segment);
  }
  std::vector<std::pair<Span, std::vector<TreeRange>>> whole;
  int64_t total = 0;
  for (auto edge = edges.begin(); edge->first < keys; ++edge) {
    forEachTile({edge->first, std::next(edge)->first - edge->first}, [&](Span rows) {
      std::vector<TreeRange>& ranges = whole.emplace_back(rows, std::vector<TreeRange>()).second;
      for (const AttentionSegment* segment : edge->second) {
        TreeRange& range =
            ranges.emplace_back(rangeOf(segment->queries.start * group, segment->queries.end() * group, *segment));
        range.first = std::max<int64_t>(range.first, (rows.start - range.diagonal) * group);
      }
      total += stepsOf(ranges);
    });
  }

  const int64_t share = std::max(kMinSplitSteps, total / fullTiles * 3 / 4);
  // Not sorted, because neighbours read the same queries, and find them in the L2 cache if they run together.
  std::ranges::stable_partition(whole, [&](const auto& tile) { return stepsOf(tile.second) > share / 4; });
  TreePlan plan;
  for (auto& [rows, ranges] : whole) {
    const int64_t steps = stepsOf(ranges), pieces = divideUp(steps, share);
    if (pieces <= 1) {
      addTile(plan, rows, ranges);
      continue;
    }
    const int32_t first = plan.partials;
    for (std::span left(ranges); !left.empty();)
      addTile(plan, rows, takeSteps(left, divideUp(steps, pieces)), plan.partials++);
    plan.sums.push_back(tileOf(rows, first, plan.partials));
  }
  return plan;
}

}  // namespace cohort::cuda
