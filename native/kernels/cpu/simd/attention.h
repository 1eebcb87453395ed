// Flash attention with one query per SIMD lane.
//
// A tile of queries attends to each shared prefix once, whichever sequences they belong to, and then to each
// sequence's own keys. Keys and values are read in place, and the softmax needs no reduction across lanes.
#pragma once

#include "native/kernels/cpu/simd/decode_attention.h"

namespace cohort::cpu {
namespace {

constexpr int64_t kKeyBlock = 48;

/// Up to kKeyBlock keys, and the range of a tile's SIMD vectors that attend to any of them.
struct KeyBlock {
  Span keys;
  int64_t firstLane, vectors;
  /// The causal mask: for each lane, how many keys of the segment it sees. `offset` is this block's start in the
  /// segment.
  const float* visible;
  int64_t offset;
  /// Its first row in the private gradient buffers, or -1 if its segment is causal.
  int64_t sharedRow;
  /// The length of the segment's next block, or 0.
  int64_t keysAfter;
};

class QueryTile {
 public:
  QueryTile(const AttentionTask& task, Span queries)
      : task_(task), first_(task.tokens.start * task.headsPerKey + queries.start), count_(queries.length) {}

  float* at(const QueryHeads& heads, int64_t lane) const {
    const int64_t query = first_ + lane;
    return heads.data + query / task_.headsPerKey * heads.token + query % task_.headsPerKey * heads.head;
  }

  /// Copies the tile's heads, scaled, into `rows` [kPanel, headSize] and `columns` [headSize, kPanel].
  void gather(const QueryHeads& heads, float scale, float* rows, float* columns) const {
    const int64_t size = task_.headSize;
    for (int64_t lane = 0; lane < count_; ++lane) {
      const float* head = at(heads, lane);
      for (int64_t e = 0; e < size; e += kLanes) store(rows + lane * size + e, load(head + e) * scale);
    }
    transpose(rows, size, count_, size, columns, kPanel);
  }

  /// Calls `visit(segment, begin, end, sharedRow)` for each segment that has queries in this tile, with their lane
  /// range.
  template <typename Visit>
  void forEachSegment(Visit visit) const {
    const int64_t heads = task_.headsPerKey;
    for (int64_t i = 0, sharedRow = 0; i < task_.segmentCount; ++i) {
      const AttentionSegment& segment = task_.segments[i];
      const int64_t begin = larger<int64_t>(segment.queries.start * heads - first_, 0);
      const int64_t end = smaller((segment.queries.start + segment.queries.length) * heads - first_, count_);
      if (begin >= count_) return;
      if (begin < end) visit(segment, begin, end, sharedRow);
      if (!segment.causal) sharedRow += segment.keys.length;
    }
  }

  /// Skips the segments with fewer than `minQueries` queries.
  template <typename Visit>
  void forEachKeyBlock(int64_t minQueries, Visit visit) const {
    const int64_t heads = task_.headsPerKey, size = task_.pages ? kPagedKeyBlock : kKeyBlock;
    forEachSegment([&](const AttentionSegment& segment, int64_t begin, int64_t end, int64_t sharedRow) {
      const auto [queries, keys, causal] = segment;
      if (queries.length < minQueries) return;
      const int64_t past = keys.length - queries.length, firstLane = begin / kLanes * kLanes;
      alignas(64) float visible[kPanel] = {};
      for (int64_t lane = begin; lane < end; ++lane) {
        visible[lane] = causal ? past + (first_ + lane) / heads - queries.start + 1 : keys.length;
      }
      for (int64_t offset = 0, count = visible[end - 1]; offset < count; offset += size) {
        visit(KeyBlock{{keys.start + offset, smaller(size, count - offset)},
                       firstLane,
                       vectorsFor(end - firstLane),
                       visible,
                       offset,
                       causal ? -1 : sharedRow + offset,
                       larger<int64_t>(0, smaller(size, count - offset - size))});
      }
    });
  }

 private:
  const AttentionTask& task_;
  int64_t first_, count_;
};

/// result[key, lane] = Σ_e head[key, e] * columns[e, lane]
void dotWithKeys(const AttentionTask& task, KeyHead head, const KeyBlock& block, const float* columns, float* result) {
  forEachRun(task, block.keys, [&](int64_t slot, int64_t offset, int64_t length) {
    multiply<Mode::Overwrite>({head.data + slot * head.token, head.token, 1, columns + block.firstLane, kPanel,
                               result + offset * kPanel + block.firstLane, kPanel, task.headSize},
                              length, block.vectors);
  });
}

/// columns[e, lane] += Σ_key head[key, e] * weights[key, lane]
void addWeightedKeys(const AttentionTask& task, KeyHead head, const KeyBlock& block, const float* weights,
                     float* columns) {
  forEachRun(task, block.keys, [&](int64_t slot, int64_t offset, int64_t length) {
    multiply<Mode::Accumulate>(
        {head.data + slot * head.token, 1, head.token, weights + offset * kPanel + block.firstLane, kPanel,
         columns + block.firstLane, kPanel, length},
        task.headSize, block.vectors);
  });
}

void prefetchKeys(const AttentionTask& task, KeyHead head, Span keys) {
  forEachRun(task, keys, [&](int64_t first, int64_t, int64_t length) {
    for (int64_t slot = first; slot < first + length; ++slot) {
      for (int64_t e = 0; e < task.headSize; e += kLineFloats)
        __builtin_prefetch(head.data + slot * head.token + e, 0, 2);
    }
  });
}

void attend(const AttentionTask& task, Span queries) {
  const QueryTile tile(task, queries);
  const int64_t size = task.headSize;
  alignas(64) float rows[kPanel * kMaxHeadSize], q[kMaxHeadSize * kPanel], sums[kMaxHeadSize * kPanel];
  alignas(64) float scores[kKeyBlock * kPanel], runningMax[kPanel], total[kPanel];
  Prefetcher(task, task.segments[0].keys).advance(kPagedKeyBlock);
  tile.gather(task.q, 1 / __builtin_sqrtf(size), rows, q);
  __builtin_memset(sums, 0, size * kPanel * sizeof(float));
  // The running maximum starts finite, so that a lane that has seen no key yet does not compute inf - inf.
  for (int lane = 0; lane < kPanel; ++lane) runningMax[lane] = -1e30f, total[lane] = 0;

  tile.forEachKeyBlock(2, [&](const KeyBlock& block) {
    prefetchKeys(task, task.v, block.keys);
    dotWithKeys(task, task.k, block, q, scores);
    for (int64_t lane = block.firstLane; lane < block.firstLane + block.vectors * kLanes; lane += kLanes) {
      const Floats visible = load(block.visible + lane) - static_cast<float>(block.offset);
      const Floats before = load(runningMax + lane);
      Floats peak = before;
      for (int64_t key = 0; key < block.keys.length; ++key) {
        float* at = scores + key * kPanel + lane;
        const Floats score = visible > static_cast<float>(key) ? load(at) : splat(-kInfinity);
        store(at, score);
        peak = larger(score, peak);
      }
      const Floats rescale = exponential(before - peak);
      Floats sum{};
      for (int64_t key = 0; key < block.keys.length; ++key) {
        float* at = scores + key * kPanel + lane;
        const Floats weight = exponential(load(at) - peak);
        store(at, weight);
        sum += weight;
      }
      store(runningMax + lane, peak);
      store(total + lane, load(total + lane) * rescale + sum);
      for (int64_t e = 0; e < size; ++e) store(sums + e * kPanel + lane, load(sums + e * kPanel + lane) * rescale);
    }
    prefetchKeys(task, task.k, {block.keys.start + block.keys.length, block.keysAfter});
    addWeightedKeys(task, task.v, block, scores, sums);
  });

  // The transposed queries are no longer needed, so the row-major sums reuse their memory.
  float* const rowMajorSums = q;
  transpose(sums, kPanel, size, queries.length, rowMajorSums, size);
  tile.forEachSegment([&](const AttentionSegment& segment, int64_t begin, int64_t end, int64_t) {
    if (segment.queries.length > 1) return;
    const bool isLast = end == queries.length;
    addOwnKeys({rows + begin * size, rowMajorSums + begin * size, runningMax + begin, total + begin, end - begin}, task,
               segment.keys, isLast ? Span{} : (&segment + 1)->keys);
  });
  for (int64_t lane = 0; lane < queries.length; ++lane) {
    float* output = tile.at(task.output, lane);
    const float inverse = 1 / total[lane];
    for (int64_t e = 0; e < size; e += kLanes) store(output + e, load(rowMajorSums + lane * size + e) * inverse);
    *tile.at(task.logSumExp, lane) = runningMax[lane] + __builtin_logf(total[lane]);
  }
}

void attendBackward(const AttentionTask& task, const AttentionGradients& gradients, Span queries) {
  const QueryTile tile(task, queries);
  const int64_t size = task.headSize;
  const float scale = 1 / __builtin_sqrtf(size);
  alignas(64) float qRows[kPanel * kMaxHeadSize], q[kMaxHeadSize * kPanel], gradQ[kMaxHeadSize * kPanel];
  alignas(64) float gradRows[kPanel * kMaxHeadSize], grad[kMaxHeadSize * kPanel];
  alignas(64) float weights[kKeyBlock * kPanel], gradScores[kKeyBlock * kPanel];
  alignas(64) float logSumExp[kPanel] = {}, meanGrad[kPanel] = {};
  tile.gather(task.q, scale, qRows, q);
  tile.gather(gradients.output, 1, gradRows, grad);
  __builtin_memset(gradQ, 0, size * kPanel * sizeof(float));
  for (int64_t lane = 0; lane < queries.length; ++lane) {
    const float* output = tile.at(task.output, lane);
    Floats dot{};
    for (int64_t e = 0; e < size; e += kLanes) dot += load(output + e) * load(gradRows + lane * size + e);
    meanGrad[lane] = sumOf(dot);
    logSumExp[lane] = *tile.at(task.logSumExp, lane);
  }

  tile.forEachKeyBlock(1, [&](const KeyBlock& block) {
    dotWithKeys(task, task.k, block, q, weights);
    dotWithKeys(task, task.v, block, grad, gradScores);
    const int64_t endLane = block.firstLane + block.vectors * kLanes;
    for (int64_t lane = block.firstLane; lane < endLane; lane += kLanes) {
      const Floats visible = load(block.visible + lane) - static_cast<float>(block.offset);
      const Floats normalizer = load(logSumExp + lane), mean = load(meanGrad + lane);
      for (int64_t key = 0; key < block.keys.length; ++key) {
        const int64_t at = key * kPanel + lane;
        const Floats weight =
            visible > static_cast<float>(key) ? exponential(load(weights + at) - normalizer) : Floats{};
        store(weights + at, weight);
        store(gradScores + at, weight * (load(gradScores + at) - mean));
      }
    }
    addWeightedKeys(task, task.k, block, gradScores, gradQ);

    const bool isShared = block.sharedRow >= 0;
    const auto addToKeys = [&](const KeyHead& target, const float* perKey, const float* perQuery) {
      float* first = target.data + (isShared ? block.sharedRow : block.keys.start) * target.token;
      multiply<Mode::Accumulate>({perKey + block.firstLane, kPanel, 1, perQuery + block.firstLane * size, size, first,
                                  target.token, smaller(endLane, queries.length) - block.firstLane},
                                 block.keys.length, size / kLanes);
    };
    addToKeys(isShared ? gradients.sharedK : gradients.k, gradScores, qRows);
    addToKeys(isShared ? gradients.sharedV : gradients.v, weights, gradRows);
  });

  transpose(gradQ, kPanel, size, queries.length, qRows, size);
  for (int64_t lane = 0; lane < queries.length; ++lane) {
    float* target = tile.at(gradients.q, lane);
    for (int64_t e = 0; e < size; e += kLanes)
      store(target + e, load(target + e) + load(qRows + lane * size + e) * scale);
  }
}

}  // namespace
}  // namespace cohort::cpu
