// One token's few query heads against a long run of its own keys.
//
// They would fill only a corner of a query tile, so here the head's elements lie in the lanes. That leaves so little
// arithmetic that the speed is that of reading the cache.
#pragma once

#include "native/kernels/cpu/simd/products.h"

namespace cohort::cpu {
namespace {

constexpr int64_t kOwnKeyBlock = 32;
constexpr int kHeadsAtOnce = 3, kKeysAtOnce = 4;

/// A softmax in progress for `count` consecutive queries: [count, size] scaled queries and weighted sums of values.
struct RunningSoftmax {
  const float* queries;
  float *sums, *most, *total;
  int64_t count;
};

/// Lane i of the result is the sum of the lanes of `vectors[i]`.
COHORT_INLINE Floats sumsOf(Floats* vectors) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      const Floats a = vectors[i], b = vectors[i + half];
      vectors[i] = COHORT_SHUFFLE(a, b, COHORT_ZIP_LOW) + COHORT_SHUFFLE(a, b, COHORT_ZIP_HIGH);
    }
  }
  return vectors[0];
}

/// scores[head, key] for `count` keys. Places after them, up to a whole vector, repeat the last one.
template <int kHeads>
void scoreKeys(const float* queries, int64_t size, KeyHead k, KeyHead v, int64_t count, float* scores) {
  for (int64_t first = 0; first < count; first += kLanes) {
    Floats products[kHeads][kLanes];
    for (int group = 0; group < kLanes; group += kKeysAtOnce) {
      int64_t index[kKeysAtOnce];
      Floats sums[kHeads][kKeysAtOnce] = {};
#pragma GCC unroll 4
      for (int key = 0; key < kKeysAtOnce; ++key) index[key] = smaller(first + group + key, count - 1);
      for (int64_t e = 0; e < size; e += kLanes) {
#pragma GCC unroll 4
        for (int key = 0; key < kKeysAtOnce; ++key) {
          const float* at = k.data + index[key] * k.token + e;
          __builtin_prefetch(at + kOwnKeyBlock * k.token, 0, 2);
          __builtin_prefetch(v.data + index[key] * v.token + e, 0, 2);
#pragma GCC unroll 3
          for (int head = 0; head < kHeads; ++head) sums[head][key] += load(at) * load(queries + head * size + e);
        }
      }
#pragma GCC unroll 3
      for (int head = 0; head < kHeads; ++head) {
#pragma GCC unroll 4
        for (int key = 0; key < kKeysAtOnce; ++key) products[head][group + key] = sums[head][key];
      }
    }
    for (int head = 0; head < kHeads; ++head) store(scores + head * kOwnKeyBlock + first, sumsOf(products[head]));
  }
}

/// Turns one query's scores into weights, and rescales what it has summed so far if its largest score has risen.
void weigh(float* scores, int64_t count, float& most, float& total, float* sums, int64_t size) {
  Floats peaks = splat(most), added{};
  for (int64_t key = 0; key < count; key += kLanes) peaks = larger(load(scores + key), peaks);
  const float peak = maxOf(peaks);
  if (peak > most) {
    const Floats shrink = exponential(splat(most - peak));
    for (int64_t e = 0; e < size; e += kLanes) store(sums + e, load(sums + e) * shrink);
    total *= shrink[0];
    most = peak;
  }
  Floats lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for (int64_t key = 0; key < count; key += kLanes) {
    const Floats weight = lanes < static_cast<float>(count - key) ? exponential(load(scores + key) - peak) : Floats{};
    store(scores + key, weight);
    added += weight;
  }
  total += sumOf(added);
}

template <int kHeads = kHeadsAtOnce>
void addKeyBlock(const RunningSoftmax& softmax, int64_t size, KeyHead k, KeyHead v, int64_t count, int64_t first = 0) {
  for (; first + kHeads <= softmax.count; first += kHeads) {
    alignas(64) float scores[kHeads * kOwnKeyBlock];
    float* sums = softmax.sums + first * size;
    scoreKeys<kHeads>(softmax.queries + first * size, size, k, v, count, scores);
    for (int head = 0; head < kHeads; ++head) {
      weigh(scores + head * kOwnKeyBlock, count, softmax.most[first + head], softmax.total[first + head],
            sums + head * size, size);
    }
    const Product product{scores, kOwnKeyBlock, 1, v.data, v.token, sums, size, count};
    int64_t e = 0;
    for (; e + 4 * kLanes <= size; e += 4 * kLanes) multiplyTile<Mode::Accumulate, kHeads, 4>(product, 0, e);
    for (; e < size; e += kLanes) multiplyTile<Mode::Accumulate, kHeads, 1>(product, 0, e);
  }
  if constexpr (kHeads > 1) addKeyBlock<kHeads - 1>(softmax, size, k, v, count, first);
}

void addOwnKeys(const RunningSoftmax& softmax, const AttentionTask& task, Span keys) {
  for (int64_t done = 0; done < keys.length; done += kOwnKeyBlock) {
    const auto from = [&](KeyHead head) { return KeyHead{head.data + (keys.start + done) * head.token, head.token}; };
    addKeyBlock(softmax, task.headSize, from(task.k), from(task.v), smaller(kOwnKeyBlock, keys.length - done));
  }
}

}  // namespace
}  // namespace cohort::cpu
