// Attention over a paged KV cache, in two steps: each tile writes partial results, which are then merged for each
// query.
#pragma once

#include "native/kernels/cuda/rows/array.h"

namespace cohort::cuda {

/// A query and each head of one GQA group make a packed query, and a tile is the packed queries of one thread block.
enum class TileKind {
  /// One query, with no mask.
  Decode,
  /// Many queries, with no mask.
  Shared,
  Causal
};
inline constexpr int kTileKinds = 3;

/// The packed queries in a tile of FlashInfer's kernels.
constexpr int tileSize(TileKind kind, int headSize) {
  return kind == TileKind::Decode ? 16 : kind == TileKind::Shared || headSize > 128 ? 64 : 128;
}

/// The tiles of one launch, with an entry for each in every array. A tile belongs to a run of queries and keys.
struct Tiles {
  /// The launch has blocks for `capacity` tiles, of which the first `*count` exist.
  int32_t capacity;
  int32_t* count;
  /// 0, 1, 2..., for FlashInfer's map from tiles to runs.
  int32_t* ids;
  /// Which of its run's tiles this is.
  int32_t* index;
  int32_t *firstQuery, *queries, *keys;
  /// The row of the partial results for the run's first query.
  int32_t* firstPartial;
  /// An index into the block table. Entry `capacity` is the table's length.
  int32_t* firstPage;
};

/// Outputs [rows, H, d] and base-2 log-sum-exps [rows, H], each over some of a query's keys.
struct Partials {
  Array outputs;
  float* logSumExps;
};

struct PagedCall {
  Array q, k, v;
  /// In elements. Keys and values have the same strides.
  int64_t queryStride, queryHeadStride, slotStride, keyHeadStride;
  int32_t heads, keyHeads, headSize, pageSize;
  float scale;
  int32_t* pages;
  Tiles tiles;
  Partials partials;
};

/// Decode tiles for any dtype, with one warp for each tile and head. A lane scores one key, and sums a few columns.
struct DecodeAttentionTask {
  static constexpr int kLanes = 32, kColumnsPerLane = 8, kMaxHeadSize = kLanes * kColumnsPerLane;

  PagedCall call;

  template <typename Block>
  COHORT_DEVICE void operator()(const Block& block, int64_t row) const {
    const int32_t tile = static_cast<int32_t>(row) / call.heads, head = static_cast<int32_t>(row) % call.heads;
    if (tile >= *call.tiles.count) return;
    const int32_t keys = call.tiles.keys[tile], size = call.headSize, lane = block.lane();
    const int32_t* pages = call.pages + call.tiles.firstPage[tile];
    const Array q = call.q.from(call.tiles.firstQuery[tile] * call.queryStride + head * call.queryHeadStride);
    const int64_t headStart = head / (call.heads / call.keyHeads) * call.keyHeadStride;

    float largest = -INFINITY, total = 0, sums[kColumnsPerLane] = {};
    for (int32_t first = 0; first < keys; first += kLanes) {
      const int32_t key = first + lane;
      int32_t slot = 0;
      float score = -INFINITY;
      if (key < keys) {
        slot = pages[key / call.pageSize] * call.pageSize + key % call.pageSize;
        const Array k = call.k.from(headStart + slot * call.slotStride);
        score = 0;
        for (int32_t i = 0; i < size; ++i) score += q[i] * k[i];
        score *= call.scale * static_cast<float>(M_LOG2E);
      }
      // Online softmax.
      const float next = fmaxf(largest, block.max(score)), decay = exp2f(largest - next), weight = exp2f(score - next);
      largest = next;
      total = total * decay + block.sum(weight);
      for (float& sum : sums) sum *= decay;
      for (int32_t other = 0; other < kLanes && first + other < keys; ++other) {
        const Array v = call.v.from(headStart + block.fromLane(slot, other) * call.slotStride);
        const float share = block.fromLane(weight, other);
        forEachColumn(lane, [&](int own, int32_t column) { sums[own] += share * v[column]; });
      }
    }
    const int64_t partial = int64_t{call.tiles.firstPartial[tile]} * call.heads + head;
    forEachColumn(
        lane, [&](int own, int32_t column) { call.partials.outputs.set(partial * size + column, sums[own] / total); });
    if (lane == 0) call.partials.logSumExps[partial] = largest + log2f(total);
  }

  /// The loop has a constant bound, so that it is unrolled and the sums stay in registers.
  template <typename Body>
  COHORT_DEVICE void forEachColumn(int32_t lane, Body body) const {
    for (int own = 0; own < kColumnsPerLane; ++own) {
      if (own * kLanes + lane >= call.headSize) return;
      body(own, own * kLanes + lane);
    }
  }
};

/// Merges partial results by their log-sum-exps, with one thread block for each query and head.
struct MergeTask {
  Partials partials;
  /// Query i has the partial results `rows[starts[i]]` to `rows[starts[i + 1] - 1]`.
  const int32_t *starts, *rows;
  Array output;
  /// In base e.
  float* logSumExp;
  int32_t heads, headSize;

  template <typename Block>
  COHORT_DEVICE void operator()(const Block& block, int64_t row) const {
    const int32_t query = static_cast<int32_t>(row) / heads, head = static_cast<int32_t>(row) % heads;
    const int32_t first = starts[query], end = starts[query + 1];
    const auto partial = [&](int32_t i) { return int64_t{rows[i]} * heads + head; };
    float largest = -INFINITY, total = 0;
    for (int32_t i = first; i < end; ++i) largest = fmaxf(largest, partials.logSumExps[partial(i)]);
    const auto weight = [&](int32_t i) { return exp2f(partials.logSumExps[partial(i)] - largest); };
    for (int32_t i = first; i < end; ++i) total += weight(i);
    forEachStrided(block, headSize, [&](int64_t column) {
      float sum = 0;
      for (int32_t i = first; i < end; ++i) sum += weight(i) * partials.outputs[partial(i) * headSize + column];
      output.set(row * headSize + column, sum / total);
    });
    if (block.lane() == 0) logSumExp[row] = (largest + log2f(total)) * static_cast<float>(M_LN2);
  }
};

}  // namespace cohort::cuda
