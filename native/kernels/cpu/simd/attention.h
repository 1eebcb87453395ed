// Flash attention with one query per SIMD lane.
//
// A tile of queries attends to each shared prefix once, whichever sequences they belong to, and then to each
// sequence's own keys. Keys and values are read in place, and the softmax needs no reduction across lanes.
#pragma once

#include "native/kernels/cpu/simd/decode_attention.h"
#include "native/kernels/cpu/simd/elementwise.h"

namespace cohort::cpu {
namespace {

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

template <typename T>
class QueryTile {
 public:
  QueryTile(const AttentionTask<T>& task, Span queries)
      : task_(task), first_(task.tokens.start * task.headsPerKey + queries.start), count_(queries.length) {}

  template <typename Element>
  Element* at(const QueryHeads<Element>& heads, int64_t lane) const {
    const int64_t query = first_ + lane;
    return heads.data + query / task_.headsPerKey * heads.token + query % task_.headsPerKey * heads.head;
  }

  /// Copies the tile's heads into `rows` [kPanel, headSize], and packs them into `columns`, whose rows are kPanel long.
  void gather(const QueryHeads<T>& heads, T* rows, float* columns) const {
    const int64_t size = task_.headSize;
    for (int64_t lane = 0; lane < count_; ++lane)
      __builtin_memcpy(rows + lane * size, at(heads, lane), size * sizeof(T));
    packTransposed(rows, size, count_, size, {columns, kPanel});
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
  const AttentionTask<T>& task_;
  int64_t first_, count_;
};

/// result[key, lane] = Σ_e head[key, e] * columns[e, lane]
template <typename T>
void dotWithKeys(const AttentionTask<T>& task, Matrix<T> head, const KeyBlock& block, const float* columns,
                 float* result) {
  forEachRun(task, block.keys, [&](int64_t slot, int64_t offset, int64_t length) {
    multiply<Mode::Overwrite>(
        Gemm<T>{head.data + slot * head.stride, head.stride, kPerWord<T>, columns + block.firstLane, kPanel,
                result + offset * kPanel + block.firstLane, kPanel, wordsFor<T>(task.headSize)},
        length, block.vectors);
  });
}

/// Replaces the scores of one vector of lanes by `weigh(key)`, packed as `addWeightedKeys` takes them.
template <typename T, typename Weigh>
COHORT_INLINE void packWeights(const KeyBlock& block, float* scores, Weigh weigh) {
  for (int64_t key = 0; key < block.keys.length; key += kPerWord<T>, scores += kPanel) {
    store(scores, interleaveRounded<T>([&](int i) __attribute__((always_inline)) {
            return key + i < block.keys.length ? weigh(key + i) : Floats{};
          }));
  }
}

/// columns[e, lane] += Σ_key head[key, e] * weights[key, lane]
template <typename T>
void addWeightedKeys(const AttentionTask<T>& task, Matrix<T> head, const KeyBlock& block, const float* weights,
                     float* columns) {
  KeyWords<T>(task, head, block.keys).forEachPart([&](Matrix<const float> keys, int64_t offset, int64_t words) {
    multiply<Mode::Accumulate>(
        Gemm<T>{reinterpret_cast<const T*>(keys.data), kPerWord<T>, keys.stride * kPerWord<T>,
                weights + offset * kPanel + block.firstLane, kPanel, columns + block.firstLane, kPanel, words},
        task.headSize, block.vectors);
  });
}

template <typename T>
void prefetchKeys(const AttentionTask<T>& task, Matrix<T> head, Span keys) {
  forEachRun(task, keys, [&](int64_t first, int64_t, int64_t length) {
    for (int64_t slot = first; slot < first + length; ++slot) {
      prefetchRange(head.data + slot * head.stride, 0, task.headSize * sizeof(T));
    }
  });
}

template <typename T>
void attend(const AttentionTask<T>& task, Span queries) {
  const QueryTile<T> tile(task, queries);
  const int64_t size = task.headSize;
  const float scale = scoreScale(task);
  alignas(64) T rows[kPanel * kMaxHeadSize];
  alignas(64) float q[kMaxHeadSize * kPanel], sums[kMaxHeadSize * kPanel];
  alignas(64) float scores[kKeyBlock * kPanel], runningMax[kPanel], total[kPanel];
  Prefetcher<T>(task, task.segments[0].keys).advance(kPagedKeyBlock);
  tile.gather(task.q, rows, q);
  __builtin_memset(sums, 0, size * kPanel * sizeof(float));
  // The running maximum starts finite, so that a lane that has seen no key yet does not compute inf - inf.
  for (int lane = 0; lane < kPanel; ++lane) runningMax[lane] = -1e30f, total[lane] = 0;

  tile.forEachKeyBlock(2, [&](const KeyBlock& block) {
    const Span next{block.keys.start + block.keys.length, block.keysAfter};
    prefetchKeys(task, task.k, next);
    dotWithKeys(task, task.k, block, q, scores);
    prefetchKeys(task, task.v, next);
    for (int64_t lane = block.firstLane; lane < block.firstLane + block.vectors * kLanes; lane += kLanes) {
      const Floats visible = load(block.visible + lane) - static_cast<float>(block.offset);
      const Floats before = load(runningMax + lane);
      Floats peak = before;
      for (int key = 0; key < block.keys.length; ++key) {
        float* at = scores + key * kPanel + lane;
        const Floats score = visible > static_cast<float>(key) ? load(at) : splat(-kInfinity);
        store(at, score);
        peak = larger(score, peak);
      }
      const Floats rescale = exponential((before - peak) * scale);
      Floats sum{};
      packWeights<T>(block, scores + lane, [&](int64_t key) __attribute__((always_inline)) {
        const Floats weight = exponential((load(scores + key * kPanel + lane) - peak) * scale);
        sum += weight;
        return weight;
      });
      store(runningMax + lane, peak);
      store(total + lane, load(total + lane) * rescale + sum);
      for (int64_t e = 0; e < size; ++e) store(sums + e * kPanel + lane, load(sums + e * kPanel + lane) * rescale);
    }
    addWeightedKeys(task, task.v, block, scores, sums);
  });

  // The packed queries are no longer needed, so the row-major sums reuse their memory.
  float* const rowMajorSums = q;
  packTransposed(sums, kPanel, size, queries.length, {rowMajorSums, size});
  tile.forEachSegment([&](const AttentionSegment& segment, int64_t begin, int64_t end, int64_t) {
    if (segment.queries.length > 1) return;
    const bool isLast = end == queries.length;
    addOwnKeys<T>({rows + begin * size, rowMajorSums + begin * size, runningMax + begin, total + begin, end - begin},
                  task, segment.keys, isLast ? Span{} : (&segment + 1)->keys);
  });
  for (int64_t lane = 0; lane < queries.length; ++lane) {
    T* output = tile.at(task.output, lane);
    const float inverse = 1 / total[lane];
    for (int64_t e = 0; e < size; e += kLanes) store(output + e, load(rowMajorSums + lane * size + e) * inverse);
    *tile.at(task.logSumExp, lane) = runningMax[lane] * scale + __builtin_logf(total[lane]);
  }
}

/// A tile's heads as both operands that the backward pass needs: with the head dimension as the depth, and the queries.
template <typename T>
struct PackedHeads {
  alignas(64) float columns[kMaxHeadSize / kPerWord<T> * kPanel], rows[kPanel / kPerWord<T> * kMaxHeadSize];

  PackedHeads(const QueryTile<T>& tile, const QueryHeads<T>& heads, int64_t count, int64_t size) {
    alignas(64) T gathered[kPanel * kMaxHeadSize];
    tile.gather(heads, gathered, columns);
    packRows<T>([&](int64_t lane) { return gathered + lane * size; }, count, size, {rows, size});
  }
};

template <typename T>
void attendBackward(const AttentionTask<T>& task, const AttentionGradients<T>& gradients, Span queries) {
  const QueryTile<T> tile(task, queries);
  const int64_t size = task.headSize;
  const float scale = scoreScale(task);
  const PackedHeads<T> q(tile, task.q, queries.length, size), grad(tile, gradients.output, queries.length, size);
  alignas(64) float gradQ[kMaxHeadSize * kPanel], scores[kKeyBlock * kPanel], gradWeights[kKeyBlock * kPanel];
  alignas(64) T weights[kKeyBlock * kPanel], gradScores[kKeyBlock * kPanel];
  alignas(64) float logSumExp[kPanel] = {}, meanGrad[kPanel] = {};
  __builtin_memset(gradQ, 0, size * kPanel * sizeof(float));
  for (int64_t lane = 0; lane < queries.length; ++lane) {
    const T *output = tile.at(task.output, lane), *gradOutput = tile.at(gradients.output, lane);
    Floats dot{};
    for (int64_t e = 0; e < size; e += kLanes) dot += load(output + e) * load(gradOutput + e);
    meanGrad[lane] = sumOf(dot);
    logSumExp[lane] = *tile.at(task.logSumExp, lane);
  }

  tile.forEachKeyBlock(1, [&](const KeyBlock& block) {
    dotWithKeys(task, task.k, block, q.columns, scores);
    dotWithKeys(task, task.v, block, grad.columns, gradWeights);
    const int64_t endLane = block.firstLane + block.vectors * kLanes;
    for (int64_t lane = block.firstLane; lane < endLane; lane += kLanes) {
      const Floats visible = load(block.visible + lane) - static_cast<float>(block.offset);
      const Floats normalizer = load(logSumExp + lane), mean = load(meanGrad + lane);
      packWeights<T>(block, scores + lane, [&](int key) __attribute__((always_inline)) {
        const int64_t at = key * kPanel + lane;
        const Floats weight =
            visible > static_cast<float>(key) ? exponential(load(scores + at) * scale - normalizer) : Floats{};
        const Floats gradScore = weight * (load(gradWeights + at) - mean) * scale;
        store(weights + at, weight);
        store(gradScores + at, gradScore);
        return gradScore;
      });
    }
    addWeightedKeys(task, task.k, block, scores, gradQ);

    const bool isShared = block.sharedRow >= 0;
    const auto addToKeys = [&](Matrix<float> target, const T* perKey, const float* perQuery) {
      float* first = target.data + (isShared ? block.sharedRow : block.keys.start) * target.stride;
      multiply<Mode::Accumulate>(
          Gemm<T>{perKey + block.firstLane, kPanel, kPerWord<T>, perQuery + block.firstLane / kPerWord<T> * size, size,
                  first, target.stride, wordsFor<T>(smaller(endLane, queries.length) - block.firstLane)},
          block.keys.length, size / kLanes);
    };
    addToKeys(isShared ? gradients.sharedK : gradients.k, gradScores, q.rows);
    addToKeys(isShared ? gradients.sharedV : gradients.v, weights, grad.rows);
  });

  forEachVector(queries.length, [&](int64_t first, int64_t count) {
    alignas(64) float rowMajor[kLanes * kMaxHeadSize];
    packTransposed(gradQ + first, kPanel, size, count, {rowMajor, size});
    for (int64_t i = 0; i < count; ++i) add(rowMajor + i * size, size, tile.at(gradients.q, first + i));
  });
}

}  // namespace
}  // namespace cohort::cpu
