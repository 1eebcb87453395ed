// Decode attention: the few query heads of one token attend to a long span of its own keys.
//
// They would fill little of a query tile, so here the SIMD lanes run over the keys, and then over the head dimension.
// Every sum has the same terms in the same order as in the query tile, so a token's result is bit-identical whether it
// was decoded or prefilled, and whichever of its keys were shared.
#pragma once

#include "native/kernels/cpu/simd/gemm.h"

namespace cohort::cpu {
namespace {

constexpr int kHeadsAtOnce = 3;

COHORT_INLINE int64_t slotOf(const AttentionTask& task, int64_t key) {
  if (!task.pages) return key;
  // 32-bit division is several times faster on older processors.
  const uint32_t page = static_cast<uint32_t>(key) / static_cast<uint32_t>(task.pageSize);
  return (task.pages[page] - int64_t{page}) * task.pageSize + key;
}

/// Calls `visit(slot, offset, length)` for each run of `keys` that is contiguous in memory.
template <typename Visit>
COHORT_INLINE void forEachRun(const AttentionTask& task, Span keys, Visit visit) {
  for (int64_t offset = 0, end; offset < keys.length; offset = end) {
    const int64_t slot = slotOf(task, keys.start + offset);
    end = task.pages ? offset + task.pageSize - slot % task.pageSize : keys.length;
    while (end < keys.length && slotOf(task, keys.start + end) == slot + end - offset) end += task.pageSize;
    visit(slot, offset, smaller(end, keys.length) - offset);
  }
}

/// Online-softmax state for `count` consecutive queries. The scaled queries and the weighted sums of values are [count,
/// size]; the running maximum and the denominator are [count].
struct OnlineSoftmax {
  const float* queries;
  float *sums, *runningMax, *total;
  int64_t count;
};

/// Prefetches the keys and values of the next block a few at a time, so that memory stays busy through all the
/// arithmetic on this one. The hardware prefetcher cannot follow the block table.
class Prefetcher {
 public:
  /// For the first block of `keys`.
  Prefetcher(const AttentionTask& task, Span keys) : task_(task), count_(smaller(keys.length, kPagedKeyBlock)) {
    forEachRun(task, {keys.start, count_}, [&](int64_t slot, int64_t offset, int64_t length) {
      for (int64_t i = 0; i < length; ++i) slots_[offset + i] = slot + i;
    });
  }

  COHORT_INLINE void advance(int64_t keys) {
    for (const int64_t end = smaller(next_ + keys, count_); next_ < end; ++next_) {
      const float *key = task_.k.data + slots_[next_] * task_.k.token,
                  *value = task_.v.data + slots_[next_] * task_.v.token;
      for (int64_t e = 0; e < task_.headSize; e += kLineFloats) {
        __builtin_prefetch(key + e, 0, 3);
        __builtin_prefetch(value + e, 0, 3);
      }
    }
  }

 private:
  const AttentionTask& task_;
  int64_t slots_[kPagedKeyBlock], count_, next_ = 0;
};

/// Writes `keys` into `columns` [size, kPagedKeyBlock].
void transposeKeys(const AttentionTask& task, Span keys, float* columns, Prefetcher& ahead) {
  const KeyHead k = task.k;
  // Half of the next block is prefetched here, in steps of this many elements of a head.
  const int64_t stepMask = task.headSize / 4 - 1;
  forEachRun(task, keys, [&](int64_t slot, int64_t offset, int64_t length) {
    if (offset % kLanes != 0) {
      return transpose<false>(k.data + slot * k.token, k.token, length, task.headSize, columns + offset,
                              kPagedKeyBlock);
    }
    forEachVector(length, [&](int64_t first, int64_t count) {
      for (int64_t e = 0; e < task.headSize; e += kLanes) {
        if ((e & stepMask) == 0) ahead.advance(larger(kLanes / 8, 1));
        Floats block[kLanes];
        loadTransposed(k.data + (slot + first) * k.token + e, k.token, count, kLanes, block);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) store(columns + (e + i) * kPagedKeyBlock + offset + first, block[i]);
      }
    });
  });
}

/// Turns one query's scores into softmax weights, and rescales its accumulators if the running maximum has risen.
void updateSoftmax(float* scores, int64_t count, float& runningMax, float& total, float* sums, int64_t size) {
  Floats lanes, peaks = splat(runningMax);
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for (int64_t key = 0; key < count; key += kLanes) {
    const Floats score = lanes < static_cast<float>(count - key) ? load(scores + key) : splat(-kInfinity);
    store(scores + key, score);
    peaks = larger(score, peaks);
  }
  const float peak = maxOf(peaks);
  const Floats rescale = exponential(splat(runningMax - peak));
  for (int64_t e = 0; e < size && peak > runningMax; e += kLanes) store(sums + e, load(sums + e) * rescale);
  for (int64_t key = 0; key < count; key += kLanes) store(scores + key, exponential(load(scores + key) - peak));
  float added = 0;
  for (int64_t key = 0; key < count; ++key) added += scores[key];
  runningMax = peak;
  total = (splat(total) * rescale + added)[0];
}

template <int kHeads = kHeadsAtOnce>
void addKeyBlock(const OnlineSoftmax& softmax, const AttentionTask& task, Span keys, const float* columns,
                 Prefetcher& ahead, int64_t first = 0) {
  constexpr int kVectors = kPagedKeyBlock / kLanes < 4 ? kPagedKeyBlock / kLanes : 4;
  const int64_t size = task.headSize;
  for (; first + kHeads <= softmax.count; first += kHeads) {
    alignas(64) float scores[kHeads * kPagedKeyBlock];
    ahead.advance(4);
    const Gemm scoring{softmax.queries + first * size, size, 1, columns, kPagedKeyBlock, scores, kPagedKeyBlock, size};
    for (int64_t key = 0; key < keys.length; key += kVectors * kLanes) {
      multiplyTile<Mode::Overwrite, kHeads, kVectors>(scoring, 0, key);
    }
    float* sums = softmax.sums + first * size;
    for (int head = 0; head < kHeads; ++head) {
      ahead.advance(2);
      updateSoftmax(scores + head * kPagedKeyBlock, keys.length, softmax.runningMax[first + head],
                    softmax.total[first + head], sums + head * size, size);
    }
    forEachRun(task, keys, [&](int64_t slot, int64_t offset, int64_t length) {
      ahead.advance(3);
      const KeyHead v = task.v;
      const Gemm gemm{scores + offset, kPagedKeyBlock, 1, v.data + slot * v.token, v.token, sums, size, length};
      int64_t e = 0;
      for (; e + 4 * kLanes <= size; e += 4 * kLanes) multiplyTile<Mode::Accumulate, kHeads, 4>(gemm, 0, e);
      for (; e < size; e += kLanes) multiplyTile<Mode::Accumulate, kHeads, 1>(gemm, 0, e);
    });
  }
  if constexpr (kHeads > 1) addKeyBlock<kHeads - 1>(softmax, task, keys, columns, ahead, first);
}

/// `following` are the keys that will be read next, or empty.
void addOwnKeys(const OnlineSoftmax& softmax, const AttentionTask& task, Span keys, Span following) {
  // Columns past a short block's end are never written, and their scores are masked.
  alignas(64) float columns[kMaxHeadSize * kPagedKeyBlock];
  const int64_t end = keys.start + keys.length;
  for (int64_t first = keys.start; first < end; first += kPagedKeyBlock) {
    const Span block{first, smaller(kPagedKeyBlock, end - first)};
    const int64_t next = first + block.length;
    Prefetcher ahead(task, next < end ? Span{next, end - next} : following);
    transposeKeys(task, block, columns, ahead);
    addKeyBlock(softmax, task, block, columns, ahead);
    ahead.advance(kPagedKeyBlock);
  }
}

}  // namespace
}  // namespace cohort::cpu
