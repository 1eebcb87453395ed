#include "native/kernels/cuda/paged_plan.h"

#include <algorithm>
#include <numeric>

#include "native/kernels/cuda/nesting.h"

namespace cohort::cuda {
namespace {

// Fewer keys than this are cheaper to read again than a partial result is to write and merge.
constexpr int64_t kMinCascadeKeys = 64;
// On average over the queries. It bounds the memory of partial results, and the grid of a CUDA graph.
constexpr int64_t kMaxCascadeLevels = 3;
// Two iterations of FlashInfer's kernel, and of ours.
constexpr int64_t kMinPrefillSplitKeys = 128, kMinDecodeSplitKeys = 32;
// For each multiprocessor. Two rounds of decode tiles end more evenly than one.
constexpr int64_t kPrefillTiles = 2, kDecodeTiles = 2 * DecodeTask::kWarpsPerMultiprocessor;

constexpr size_t indexOf(TileKind kind) { return static_cast<size_t>(kind); }

}  // namespace

PlanSizes PlanSizes::of(const PagedPlan& plan) {
  PlanSizes sizes{{}, std::ssize(plan.mergeStarts) - 1, std::ssize(plan.mergeRows), std::ssize(plan.pages)};
  std::ranges::transform(plan.tiles, sizes.tiles.begin(), std::ranges::ssize);
  return sizes;
}

bool PlanSizes::holds(const PlanSizes& other) const {
  return std::ranges::equal(tiles, other.tiles, std::greater_equal()) && queries == other.queries &&
         partials >= other.partials && pages >= other.pages;
}

PagedPlanner::PagedPlanner(const HeadFormat& heads, int64_t multiprocessors, PagedKernel kernel)
    : groupSize_(heads.heads / heads.keyHeads),
      headSize_(heads.size),
      fullTiles_(divideUp((kernel == PagedKernel::FlashInfer ? kPrefillTiles : kDecodeTiles) * multiprocessors,
                          heads.keyHeads)),
      kernel_(kernel) {}

int64_t PagedPlanner::tilesOf(TileKind kind, int64_t queries) const {
  return kernel_ == PagedKernel::PlainDecode ? queries : divideUp(queries * groupSize_, tileSize(kind, headSize_));
}

/// Full tiles for every level, and a part-filled one for each group of four rows.
int64_t PagedPlanner::maxCascadeTiles(int64_t queries) const {
  if (kernel_ == PagedKernel::PlainDecode) return 0;
  return tilesOf(unmasked(), kMaxCascadeLevels * queries) + divideUp(queries, 4);
}

/// Which shared segments get a run of their own. The longest come first, since they save the most for each query.
std::vector<bool> PagedPlanner::chooseCascades(const AttentionLayout& layout,
                                               const std::vector<int64_t>& parents) const {
  const std::vector<AttentionSegment>& segments = layout.segments;
  const int64_t count = std::ssize(segments);
  std::vector<int64_t> keys(count), children(count), flatTiles(count), candidates;
  for (int64_t i = count - 1; i >= 0; --i) {
    const int64_t queries = segments[i].queries.length;
    if (children[i] == 0) flatTiles[i] = tilesOf(unmasked(), queries);
    if (parents[i] >= 0) ++children[parents[i]], flatTiles[parents[i]] += flatTiles[i];
  }
  for (int64_t i = 0; i < count; ++i) {
    // A segment with one child is always flattened into it.
    keys[i] = segments[i].keys.length + (parents[i] >= 0 && children[parents[i]] == 1 ? keys[parents[i]] : 0);
    // Each tile reads the keys once, so long prefill chunks, whose tiles are full already, gain nothing.
    const bool halvesReads = 2 * tilesOf(unmasked(), segments[i].queries.length) <= flatTiles[i];
    const bool decodes = flatTiles[i] == segments[i].queries.length;
    if (children[i] > 1 && keys[i] >= kMinCascadeKeys && (halvesReads || decodes)) candidates.push_back(i);
  }
  std::ranges::stable_sort(candidates, std::greater(), [&](int64_t i) { return keys[i]; });

  std::vector<bool> chosen(count);
  int64_t partialsLeft = kMaxCascadeLevels * layout.queries(), tilesLeft = maxCascadeTiles(layout.queries());
  for (const int64_t i : candidates) {
    const int64_t queries = segments[i].queries.length, tiles = tilesOf(unmasked(), queries);
    chosen[i] = queries <= partialsLeft && tiles <= tilesLeft;
    if (chosen[i]) partialsLeft -= queries, tilesLeft -= tiles;
  }
  return chosen;
}

std::vector<PagedPlanner::Run> PagedPlanner::runsOf(const AttentionLayout& layout, std::vector<int32_t>& pages) const {
  const std::vector<int64_t> parents = parentsOf(layout);
  const std::vector<bool> cascades = chooseCascades(layout, parents);
  std::vector<Run> runs;
  std::vector<Span> flattened;
  for (int64_t i = 0; i < std::ssize(layout.segments); ++i) {
    const auto& [queries, keys, causal] = layout.segments[i];
    if (!isLeaf(parents, i)) {
      TORCH_INTERNAL_ASSERT(keys.length % layout.pageSize == 0, "only whole pages are shared");
      if (!cascades[i]) continue;
    }
    flattened = {keys};
    for (int64_t up = parents[i]; up >= 0 && !cascades[up]; up = parents[up]) {
      flattened.push_back(layout.segments[up].keys);
    }
    const TileKind kind = causal && queries.length > 1 ? TileKind::Causal : unmasked();
    Run& run = runs.emplace_back(Run{kind, queries, std::ssize(pages), 0});
    for (auto span = flattened.rbegin(); span != flattened.rend(); ++span) {
      const auto first = layout.pages.begin() + span->start / layout.pageSize;
      pages.insert(pages.end(), first, first + divideUp(span->length, layout.pageSize));
      run.keys += span->length;
    }
  }
  return runs;
}

/// Cuts each run into pieces of about an equal share of its launch's work. That adds at most `fullTiles_` tiles for
/// each kind, and also splits one long row among many short ones.
std::vector<PagedPlanner::Run> PagedPlanner::splitKeys(const std::vector<Run>& runs, int64_t pageSize) const {
  std::array<int64_t, kTileKinds> work = {};
  for (const Run& run : runs) work[indexOf(run.kind)] += tilesOf(run.kind, run.queries.length) * run.keys;
  const int64_t fewest = kernel_ == PagedKernel::FlashInfer ? kMinPrefillSplitKeys : kMinDecodeSplitKeys;
  std::vector<Run> pieces;
  for (Run run : runs) {
    const int64_t share = std::max(fewest, divideUp(work[indexOf(run.kind)], fullTiles_));
    const int64_t count = std::max<int64_t>(1, (run.keys + share / 2) / share);
    const int64_t pages = divideUp(run.keys, count * pageSize), keys = pages * pageSize;
    // The last piece keeps the keys that a causal mask hides from some query, so that the others need no mask.
    const bool causal = run.kind == TileKind::Causal;
    for (; run.keys - keys >= (causal ? run.queries.length : 1); run.keys -= keys, run.firstPage += pages) {
      pieces.push_back({unmasked(), run.queries, run.firstPage, keys});
    }
    pieces.push_back(run);
  }
  return pieces;
}

PagedPlan PagedPlanner::plan(const AttentionLayout& layout) const {
  PagedPlan plan;
  std::vector<Run> runs = splitKeys(runsOf(layout, plan.pages), layout.pageSize);
  // A GPU starts blocks in order, so a launch ends sooner if the long ones are first.
  std::ranges::stable_sort(runs, std::greater(), &Run::keys);

  plan.mergeStarts.resize(layout.queries() + 1);
  for (const Run& run : runs) {
    for (int64_t query = run.queries.start; query < run.queries.end(); ++query) ++plan.mergeStarts[query + 1];
  }
  std::partial_sum(plan.mergeStarts.begin(), plan.mergeStarts.end(), plan.mergeStarts.begin());
  plan.mergeRows.resize(plan.mergeStarts.back());

  std::vector<int32_t> next = plan.mergeStarts;
  int32_t partial = 0;
  for (const auto& [kind, queries, firstPage, keys] : runs) {
    TORCH_INTERNAL_ASSERT(kernel_ == PagedKernel::FlashInfer || kind == TileKind::Decode);
    for (int32_t index = 0; index < tilesOf(kind, queries.length); ++index) {
      plan.tiles[indexOf(kind)].push_back({index, static_cast<int32_t>(queries.start),
                                           static_cast<int32_t>(queries.length), static_cast<int32_t>(keys), partial,
                                           static_cast<int32_t>(firstPage)});
    }
    for (int64_t query = queries.start; query < queries.end(); ++query) plan.mergeRows[next[query]++] = partial++;
  }
  return plan;
}

PlanSizes PagedPlanner::sizesFor(const DecodeBounds& bounds) const {
  const int64_t rows = bounds.rows, cascadeTiles = maxCascadeTiles(rows);
  const int64_t queriesPerTile =
      cascadeTiles > 0 ? std::min(rows, divideUp(tileSize(TileKind::Decode, headSize_), groupSize_)) : 1;
  PlanSizes sizes{{},
                  rows,
                  (cascadeTiles > 0 ? 1 + kMaxCascadeLevels : 1) * rows + fullTiles_ * queriesPerTile,
                  rows * divideUp(bounds.keys, bounds.pageSize)};
  sizes.tiles[indexOf(TileKind::Decode)] = rows * tilesOf(TileKind::Decode, 1) + cascadeTiles + fullTiles_;
  return sizes;
}

}  // namespace cohort::cuda
