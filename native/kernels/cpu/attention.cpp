// Splits attention into parallel tasks that write to disjoint memory.
#include "native/kernels/cpu/cpu_kernels.h"
#include "native/kernels/cpu/parallel.h"

namespace cohort::cpu {
namespace {

using Segments = std::span<const AttentionSegment>;

template <typename T>
Matrix<T> keyHead(const Tensor& tensor, int64_t head) {
  return {firstOf<T>(tensor) + head * tensor.stride(1), tensor.stride(0)};
}

template <typename T>
QueryHeads<T> queryHeads(const Tensor& tensor, int64_t firstHead) {
  return {firstOf<T>(tensor) + firstHead * tensor.stride(1), tensor.stride(0), tensor.stride(1)};
}

template <typename T>
AttentionTask<T> makeTask(const Qkv& inputs, const AttentionResult& attended, const AttentionLayout& layout,
                          Span tokens, Segments segments, int64_t head) {
  const int64_t headsPerKey = inputs.q.size(1) / inputs.k.size(1);
  return {.tokens = tokens,
          .segments = segments.data(),
          .segmentCount = std::ssize(segments),
          .pages = layout.pages.empty() ? nullptr : layout.pages.data(),
          .pageSize = layout.pageSize,
          .headsPerKey = headsPerKey,
          .headSize = inputs.q.size(2),
          .q = queryHeads<T>(inputs.q, head * headsPerKey),
          .output = queryHeads<T>(attended.output, head * headsPerKey),
          .logSumExp = queryHeads<float>(attended.logSumExp, head * headsPerKey),
          .k = keyHead<T>(inputs.k, head),
          .v = keyHead<T>(inputs.v, head)};
}

template <typename T, typename Visit>
void forEachTile(const AttentionTask<T>& task, int64_t tile, Visit visit) {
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
  const AttentionResult result{at::empty(q.sizes(), q.options()), at::empty({q.size(0), q.size(1)}, at::kFloat)};
  // A small decode batch uses small tiles, so that it still spreads over all threads.
  const bool hasEnoughWork = q.size(0) * q.size(1) >= routines_.panel * at::get_num_threads();
  withRoutinesFor(q, [&]<typename T>(const TypedRoutines<T>& routines) {
    std::vector<std::pair<AttentionTask<T>, Span>> tiles;
    forEachTree(layout.segments, [&](Segments tree) {
      for (int64_t head = 0; head < inputs.k.size(1); ++head) {
        const auto task = makeTask<T>(inputs, result, layout, tree.front().queries, tree, head);
        int64_t tile = hasEnoughWork ? routines_.panel : routines_.lanes;
        // A token split over two tiles reads its own keys twice. When it has many, leaving lanes idle is cheaper.
        const bool staysWhole = tree.back().queries.length == 1 && tree.back().keys.length >= tree.front().keys.length;
        if (staysWhole && task.headsPerKey <= tile) tile -= tile % task.headsPerKey;
        forEachTile(task, tile, [&](Span s) { tiles.emplace_back(task, s); });
      }
    });
    forEachTask(std::ssize(tiles), [&](int64_t i) { routines.attend(tiles[i].first, tiles[i].second); });
  });
  return result;
}

void CpuKernels::attendBackward(const Tensor& gradOutput, const Qkv& inputs, const AttentionResult& attended,
                                const AttentionLayout& layout, const Qkv& gradients) const {
  const int64_t keyHeads = inputs.k.size(1), size = inputs.k.size(2);
  if (!handlesHeadSize(size)) return Kernels::attendBackward(gradOutput, inputs, attended, layout, gradients);

  // Keys' gradients are summed in float32. Each run sums the shared keys' in a buffer of its own, and the buffers are
  // then added in a fixed order.
  const std::vector<Run> runs = splitIntoRuns(layout, divideUp(2 * at::get_num_threads(), keyHeads));
  const auto zeros = [&](int64_t keys) { return at::zeros({2, keys, keyHeads, size}, at::kFloat); };
  const Tensor totals = zeros(inputs.k.size(0));
  withRoutinesFor(inputs.q, [&]<typename T>(const TypedRoutines<T>& routines) {
    std::vector<std::pair<AttentionTask<T>, AttentionGradients<T>>> tasks;
    std::vector<std::pair<Span, Tensor>> sharedSums;
    for (const auto& [tokens, segments] : runs) {
      int64_t sharedKeys = 0;
      for (const AttentionSegment& segment : segments) sharedKeys += segment.causal ? 0 : segment.keys.length;
      const Tensor sums = zeros(sharedKeys);
      for (int64_t first = 0; const auto& [queries, keys, causal] : segments) {
        if (!causal)
          sharedSums.emplace_back(keys, sums.narrow(1, std::exchange(first, first + keys.length), keys.length));
      }
      for (int64_t head = 0; head < keyHeads; ++head) {
        const auto task = makeTask<T>(inputs, attended, layout, tokens, segments, head);
        const int64_t firstHead = head * task.headsPerKey;
        tasks.push_back({task,
                         {queryHeads<T>(gradOutput, firstHead), queryHeads<T>(gradients.q, firstHead),
                          keyHead<float>(totals[0], head), keyHead<float>(totals[1], head),
                          keyHead<float>(sums[0], head), keyHead<float>(sums[1], head)}});
      }
    }
    forEachTask(std::ssize(tasks), [&](int64_t i) {
      forEachTile(tasks[i].first, routines_.panel,
                  [&](Span tile) { routines.attendBackward(tasks[i].first, tasks[i].second, tile); });
    });
    for (const auto& [keys, sums] : sharedSums) totals.narrow(1, keys.start, keys.length).add_(sums);
    for (int64_t part = 0; const Tensor& gradient : {gradients.k, gradients.v}) {
      const float* from = floats(totals[part++]);
      const QueryHeads<T> to = queryHeads<T>(gradient, 0);
      forEachRow(gradient.size(0), keyHeads * size, [&](int64_t key) {
        for (int64_t head = 0; head < keyHeads; ++head) {
          routines.add(from + (key * keyHeads + head) * size, size, to.data + key * to.token + head * to.head);
        }
      });
    }
  });
}

}  // namespace cohort::cpu
