// Splits attention into parallel tasks that write to disjoint memory.
#include "native/kernels/cpu/cpu_kernels.h"
#include "native/kernels/cpu/parallel.h"

namespace cohort::cpu {
namespace {

using Segments = std::span<const AttentionSegment>;

KeyHead keyHead(const Tensor& tensor, int64_t head) {
  return {tensor.data_ptr<float>() + head * tensor.stride(1), tensor.stride(0)};
}

QueryHeads queryHeads(const Tensor& tensor, int64_t firstHead) {
  return {tensor.data_ptr<float>() + firstHead * tensor.stride(1), tensor.stride(0), tensor.stride(1)};
}

AttentionTask makeTask(const Qkv& inputs, const AttentionResult& attended, const AttentionLayout& layout, Span tokens,
                       Segments segments, int64_t head) {
  const int64_t headsPerKey = inputs.q.size(1) / inputs.k.size(1);
  return {.tokens = tokens,
          .segments = segments.data(),
          .segmentCount = std::ssize(segments),
          .pages = layout.pages.empty() ? nullptr : layout.pages.data(),
          .pageSize = layout.pageSize,
          .headsPerKey = headsPerKey,
          .headSize = inputs.q.size(2),
          .q = queryHeads(inputs.q, head * headsPerKey),
          .output = queryHeads(attended.output, head * headsPerKey),
          .logSumExp = queryHeads(attended.logSumExp, head * headsPerKey),
          .k = keyHead(inputs.k, head),
          .v = keyHead(inputs.v, head)};
}

template <typename Visit>
void forEachTile(const AttentionTask& task, int64_t tile, Visit visit) {
  const int64_t queries = task.tokens.length * task.headsPerKey;
  for (int64_t start = 0; start < queries; start += tile) visit(Span{start, std::min(tile, queries - start)});
}

/// Calls `visit` with the segments of each tree of the layout.
template <typename Visit>
void forEachTree(Segments all, Visit visit) {
  for (size_t first = 0, end = 0; first < all.size(); first = end) {
    while (end < all.size() && all[end].queries.start < all[first].queries.end()) ++end;
    visit(all.subspan(first, end - first));
  }
}

/// Consecutive leaves of one tree, with the segments above them.
struct Run {
  Span tokens;
  std::vector<AttentionSegment> segments;
};

/// Splits each tree into about `count` runs with equal numbers of queries.
std::vector<Run> splitIntoRuns(const AttentionLayout& layout, int64_t count) {
  std::vector<Run> runs;
  layout.forEachLeaf([&](Segments chain) {
    const Span tree = chain.front().queries, leaf = chain.back().queries;
    const bool isFirst = leaf.start == tree.start || runs.back().tokens.length >= divideUp(tree.length, count);
    Run& run = isFirst ? runs.emplace_back(Run{{leaf.start, 0}, {}}) : runs.back();
    run.tokens.length += leaf.length;
    for (const AttentionSegment& segment : chain) {
      if (isFirst || segment.queries.start == leaf.start) run.segments.push_back(segment);
    }
  });
  return runs;
}

}  // namespace

AttentionResult CpuKernels::attend(const Qkv& inputs, const AttentionLayout& layout) const {
  const Tensor& q = inputs.q;
  if (!handlesHeadSize(q.size(2))) return Kernels::attend(inputs, layout);
  const AttentionResult result{at::empty(q.sizes(), q.options()), at::empty({q.size(0), q.size(1)}, q.options())};
  // A small decode batch uses small tiles, so that it still spreads over all threads.
  const bool hasEnoughWork = q.size(0) * q.size(1) >= routines_.queryTile * at::get_num_threads();
  std::vector<std::pair<AttentionTask, Span>> tiles;
  forEachTree(layout.segments, [&](Segments tree) {
    for (int64_t head = 0; head < inputs.k.size(1); ++head) {
      const AttentionTask task = makeTask(inputs, result, layout, tree.front().queries, tree, head);
      int64_t tile = hasEnoughWork ? routines_.queryTile : routines_.lanes;
      // A token split over two tiles reads its own keys twice. When it has many, leaving lanes idle is cheaper.
      const bool staysWhole = tree.back().queries.length == 1 && tree.back().keys.length >= tree.front().keys.length;
      if (staysWhole && task.headsPerKey <= tile) tile -= tile % task.headsPerKey;
      forEachTile(task, tile, [&](Span s) { tiles.emplace_back(task, s); });
    }
  });
  forEachTask(std::ssize(tiles), [&](int64_t i) { routines_.attend(tiles[i].first, tiles[i].second); });
  return result;
}

void CpuKernels::attendBackward(const Tensor& gradOutput, const Qkv& inputs, const AttentionResult& attended,
                                const AttentionLayout& layout, const Qkv& gradients) const {
  const int64_t keyHeads = inputs.k.size(1), size = inputs.k.size(2);
  if (!handlesHeadSize(size)) return Kernels::attendBackward(gradOutput, inputs, attended, layout, gradients);

  // Each run accumulates the shared keys' gradient in a buffer of its own. The buffers are then added in a fixed order.
  const std::vector<Run> runs = splitIntoRuns(layout, divideUp(2 * at::get_num_threads(), keyHeads));
  std::vector<std::pair<AttentionTask, AttentionGradients>> tasks;
  std::vector<std::pair<Span, Tensor>> sharedSums;
  for (const auto& [tokens, segments] : runs) {
    int64_t sharedKeys = 0;
    for (const AttentionSegment& segment : segments) sharedKeys += segment.causal ? 0 : segment.keys.length;
    const Tensor sums = at::zeros({2, sharedKeys, keyHeads, size}, inputs.k.options());
    for (int64_t first = 0; const auto& [queries, keys, causal] : segments) {
      if (!causal)
        sharedSums.emplace_back(keys, sums.narrow(1, std::exchange(first, first + keys.length), keys.length));
    }
    for (int64_t head = 0; head < keyHeads; ++head) {
      const AttentionTask task = makeTask(inputs, attended, layout, tokens, segments, head);
      const int64_t firstHead = head * task.headsPerKey;
      tasks.push_back(
          {task,
           {queryHeads(gradOutput, firstHead), queryHeads(gradients.q, firstHead), keyHead(gradients.k, head),
            keyHead(gradients.v, head), keyHead(sums[0], head), keyHead(sums[1], head)}});
    }
  }
  forEachTask(std::ssize(tasks), [&](int64_t i) {
    forEachTile(tasks[i].first, routines_.queryTile,
                [&](Span tile) { routines_.attendBackward(tasks[i].first, tasks[i].second, tile); });
  });
  for (const auto& [keys, sums] : sharedSums) {
    gradients.k.narrow(0, keys.start, keys.length).add_(sums[0]);
    gradients.v.narrow(0, keys.start, keys.length).add_(sums[1]);
  }
}

}  // namespace cohort::cpu
