// Decode attention: the few query heads of one token attend to a long span of its own keys.
//
// They would fill little of a query tile, so here the SIMD lanes run over the keys, and then over the head dimension.
// Every sum has the same terms in the same order as in the query tile, so a token's result is bit-identical whether it
// was decoded or prefilled, and whichever of its keys were shared.
#pragma once

#include "native/kernels/cpu/simd/microkernel.h"

namespace cohort::cpu {
namespace {

constexpr int kHeadsAtOnce = 3;
/// The keys that a query tile takes at once, unless they are paged.
constexpr int64_t kKeyBlock = 48;

template <typename T>
COHORT_INLINE int64_t slotOf(const AttentionTask<T>& task, int64_t key) {
  if (!task.pages) return key;
  // 32-bit division is several times faster on older processors.
  const uint32_t page = static_cast<uint32_t>(key) / static_cast<uint32_t>(task.pageSize);
  return (task.pages[page] - int64_t{page}) * task.pageSize + key;
}

/// Calls `visit(slot, offset, length)` for each run of `keys` that is contiguous in memory.
template <typename T, typename Visit>
COHORT_INLINE void forEachRun(const AttentionTask<T>& task, Span keys, Visit visit) {
  for (int64_t offset = 0, end; offset < keys.length; offset = end) {
    const int64_t slot = slotOf(task, keys.start + offset);
    end = task.pages ? offset + task.pageSize - slot % task.pageSize : keys.length;
    while (end < keys.length && slotOf(task, keys.start + end) == slot + end - offset) end += task.pageSize;
    visit(slot, offset, smaller(end, keys.length) - offset);
  }
}

template <typename T>
COHORT_INLINE void findSlots(const AttentionTask<T>& task, Span keys, int64_t* slots) {
  forEachRun(task, keys, [&](int64_t slot, int64_t offset, int64_t length) {
    for (int64_t i = 0; i < length; ++i) slots[offset + i] = slot + i;
  });
}

template <typename T>
COHORT_INLINE float scoreScale(const AttentionTask<T>& task) {
  return 1 / __builtin_sqrtf(task.headSize);
}

/// A block of one head's keys or values, as an operand whose depth runs over the keys. float32 is read in place. In
/// bf16 a word holds two keys, so they are interleaved first.
template <typename T>
class KeyWords {
 public:
  KeyWords(const AttentionTask<T>& task, Matrix<T> head, Span keys) : task_(task), head_(head), keys_(keys) {
    if constexpr (kPerWord<T> == 2) {
      int64_t slots[kKeyBlock];
      findSlots(task, keys, slots);
      packRows<T>([&](int64_t key) { return head.data + slots[key] * head.stride; }, keys.length, task.headSize,
                  {packed_, task.headSize});
    }
  }

  /// Calls `visit(words, first, count)` for each run of rows of words that have one stride.
  template <typename Visit>
  COHORT_INLINE void forEachPart(Visit visit) const {
    if constexpr (kPerWord<T> == 2) {
      visit(Matrix<const float>{packed_, task_.headSize}, 0, wordsFor<T>(keys_.length));
    } else {
      forEachRun(task_, keys_, [&](int64_t slot, int64_t offset, int64_t length) {
        visit(Matrix<const float>{head_.data + slot * head_.stride, head_.stride}, offset, length);
      });
    }
  }

 private:
  const AttentionTask<T>& task_;
  Matrix<T> head_;
  Span keys_;
  alignas(64) float packed_[kPerWord<T> == 2 ? kKeyBlock / 2 * kMaxHeadSize : 1];
};

/// Online-softmax state for `count` consecutive queries. The queries and the weighted sums of values are [count, size];
/// the running maximum of the unscaled scores and the denominator are [count].
template <typename T>
struct OnlineSoftmax {
  const T* queries;
  float *sums, *runningMax, *total;
  int64_t count;
};

/// Prefetches the keys and values of the next block a few at a time, so that memory stays busy through all the
/// arithmetic on this one. The hardware prefetcher cannot follow the block table.
template <typename T>
class Prefetcher {
 public:
  /// For the first block of `keys`.
  Prefetcher(const AttentionTask<T>& task, Span keys) : task_(task), count_(smaller(keys.length, kPagedKeyBlock)) {
    findSlots(task, {keys.start, count_}, slots_);
  }

  COHORT_INLINE void advance(int64_t keys) {
    for (const int64_t end = smaller(next_ + keys, count_); next_ < end; ++next_) {
      prefetchRange(task_.k.data + slots_[next_] * task_.k.stride, 0, task_.headSize * sizeof(T));
      prefetchRange(task_.v.data + slots_[next_] * task_.v.stride, 0, task_.headSize * sizeof(T));
    }
  }

 private:
  const AttentionTask<T>& task_;
  int64_t slots_[kPagedKeyBlock], count_, next_ = 0;
};

/// Packs `keys` into `columns`, whose rows are kPagedKeyBlock long.
template <typename T>
void transposeKeys(const AttentionTask<T>& task, Span keys, float* columns, Prefetcher<T>& ahead) {
  forEachRun(task, keys, [&](int64_t slot, int64_t offset, int64_t length) {
    const auto [k, stride] = task.k;
    for (int64_t first = 0; first < length; first += kLanes) {
      // Half of the next block is prefetched here.
      ahead.advance(kLanes / 2);
      const int64_t count = smaller<int64_t>(kLanes, length - first);
      const Matrix<float> to{columns + offset + first, kPagedKeyBlock};
      offset % kLanes == 0 ? packTransposed(k + (slot + first) * stride, stride, count, task.headSize, to)
                           : packTransposed<false>(k + (slot + first) * stride, stride, count, task.headSize, to);
    }
  });
}

/// Turns one query's scores into softmax weights, and rescales its accumulators if the running maximum has risen.
template <typename T>
COHORT_INLINE void updateSoftmax(const OnlineSoftmax<T>& softmax, int64_t query, const AttentionTask<T>& task,
                                 float* scores, int64_t count, T* weights) {
  const float before = softmax.runningMax[query], scale = scoreScale(task);
  Floats peaks = splat(before);
  for (int64_t key = 0; key < count; key += kLanes) {
    const Floats score = filled(load(scores + key), count - key, -kInfinity);
    store(scores + key, score);
    peaks = larger(score, peaks);
  }
  const float peak = maxOf(peaks);
  const Floats rescale = exponential(splat(before - peak) * scale);
  float* sums = softmax.sums + query * task.headSize;
  for (int64_t e = 0; e < task.headSize; e += kLanes) store(sums + e, load(sums + e) * rescale);
  for (int64_t key = 0; key < count; key += kLanes) {
    const Floats weight = exponential((load(scores + key) - peak) * scale);
    store(scores + key, weight);
    store(weights + key, weight);
  }
  float added = 0;
  for (int64_t key = 0; key < count; ++key) added += scores[key];
  softmax.runningMax[query] = peak;
  softmax.total[query] = (splat(softmax.total[query]) * rescale + added)[0];
}

template <int kHeads = kHeadsAtOnce, typename T>
void addKeyBlock(const OnlineSoftmax<T>& softmax, const AttentionTask<T>& task, int64_t keys, const float* columns,
                 const KeyWords<T>& values, Prefetcher<T>& ahead, int64_t first = 0) {
  constexpr int kVectors = kPagedKeyBlock / kLanes < 4 ? kPagedKeyBlock / kLanes : 4;
  const int64_t size = task.headSize;
  for (; first + kHeads <= softmax.count; first += kHeads) {
    alignas(64) float scores[kHeads * kPagedKeyBlock];
    alignas(64) T weights[kHeads * kPagedKeyBlock];
    ahead.advance(4);
    const T* queries = softmax.queries + first * size;
    const Gemm<T> scoring{queries,        size,   kPerWord<T>,    columns,
                          kPagedKeyBlock, scores, kPagedKeyBlock, wordsFor<T>(size)};
    for (int64_t key = 0; key < keys; key += kVectors * kLanes) {
      multiplyTile<Mode::Overwrite, kHeads, kVectors>(scoring, 0, key);
    }
    for (int head = 0; head < kHeads; ++head) {
      ahead.advance(2);
      updateSoftmax(softmax, first + head, task, scores + head * kPagedKeyBlock, keys, weights + head * kPagedKeyBlock);
    }
    float* sums = softmax.sums + first * size;
    values.forEachPart([&](Matrix<const float> v, int64_t offset, int64_t words) {
      ahead.advance(3);
      const Gemm<T> gemm{weights + offset, kPagedKeyBlock, kPerWord<T>, v.data, v.stride, sums, size, words};
      int64_t e = 0;
      for (; e + 4 * kLanes <= size; e += 4 * kLanes) multiplyTile<Mode::Accumulate, kHeads, 4>(gemm, 0, e);
      for (; e < size; e += kLanes) multiplyTile<Mode::Accumulate, kHeads, 1>(gemm, 0, e);
    });
  }
  if constexpr (kHeads > 1) addKeyBlock<kHeads - 1>(softmax, task, keys, columns, values, ahead, first);
}

/// `following` are the keys that will be read next, or empty.
template <typename T>
void addOwnKeys(const OnlineSoftmax<T>& softmax, const AttentionTask<T>& task, Span keys, Span following) {
  // Columns past a short block's end are never written, and their scores are masked.
  alignas(64) float columns[kMaxHeadSize * kPagedKeyBlock];
  const int64_t end = keys.start + keys.length;
  for (int64_t first = keys.start; first < end; first += kPagedKeyBlock) {
    const Span block{first, smaller(kPagedKeyBlock, end - first)};
    const int64_t next = first + block.length;
    Prefetcher<T> ahead(task, next < end ? Span{next, end - next} : following);
    transposeKeys(task, block, columns, ahead);
    addKeyBlock(softmax, task, block.length, columns, KeyWords<T>(task, task.v, block), ahead);
    ahead.advance(kPagedKeyBlock);
  }
}

}  // namespace
}  // namespace cohort::cpu
