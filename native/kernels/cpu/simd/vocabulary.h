// Softmax statistics, their gradient and sampling, for one row of logits. Nothing here sorts.
#pragma once

#include "native/kernels/cpu/simd/vector.h"

namespace cohort::cpu {
namespace {

// Pads a row's last vector. Finite, so that its probability of 0 times its logit is 0.
constexpr float kAbsent = -1e30f;

float largestOf(const float* logits, int64_t count) {
  Floats most = splat(kAbsent);
  forEachVector(count, [&](int64_t i, int64_t n) { most = larger(load(logits + i, n, kAbsent), most); });
  return maxOf(most);
}

/// Also leaves e^(scale * (logit - largest)) in `odds`, unless that is null.
SoftmaxSummary summarizeInto(const float* logits, int64_t count, float scale, float* odds) {
  // Sums go to double every so often: a long tail of tiny terms would vanish beside the top token's 1.
  constexpr int64_t kRun = 64 * kLanes;
  const float largest = largestOf(logits, count);
  double total = 0, weighted = 0;
  for (int64_t start = 0; start < count; start += kRun) {
    Floats runTotal{}, runWeighted{};
    forEachVector(smaller(kRun, count - start), [&](int64_t i, int64_t n) {
      const Floats gap = (load(logits + start + i, n, kAbsent) - largest) * scale;
      const Floats odd = exponential(gap);
      runTotal += odd;
      runWeighted += odd * larger(splat(kAbsent), gap);
      if (odds) store(odds + start + i, odd, n);
    });
    total += sumOf(runTotal);
    weighted += sumOf(runWeighted);
  }
  const double logTotal = __builtin_log(total);
  return {static_cast<float>(double{largest} * scale + logTotal), static_cast<float>(logTotal - weighted / total)};
}

SoftmaxSummary summarize(const float* logits, int64_t count, float scale) {
  return summarizeInto(logits, count, scale, nullptr);
}

/// Leaves out the target's own term, which the caller adds.
void logitGradient(float* logits, int64_t count, float scale, SoftmaxSummary summary, float gradLogprob,
                   float gradEntropy) {
  forEachVector(count, [&](int64_t i, int64_t n) {
    const Floats logprob = load(logits + i, n) * scale - summary.logSumExp;
    store(logits + i, exponential(logprob) * (gradLogprob + gradEntropy * (logprob + summary.entropy)) * -scale, n);
  });
}

/// How many odds reach `threshold`, or with `kByMass` what they add up to.
template <bool kByMass>
float amountFrom(const float* odds, int64_t count, float threshold) {
  Floats amount{};
  forEachVector(count, [&](int64_t i, int64_t n) {
    const Floats odd = load(odds + i, n, -1);
    amount += odd >= threshold ? (kByMass ? odd : splat(1)) : Floats{};
  });
  return sumOf(amount);
}

/// The highest threshold from `floor` to 1 that keeps `wanted`. Positive floats are ordered as their bits are, so
/// bisecting the bits lands exactly on the odds of the last token kept.
template <bool kByMass>
float highestThreshold(const float* odds, int64_t count, float floor, float wanted) {
  uint32_t enough = __builtin_bit_cast(uint32_t, floor);
  uint32_t tooHigh = __builtin_bit_cast(uint32_t, 1.0f) + 1;
  while (tooHigh - enough > 1) {
    const uint32_t middle = enough + (tooHigh - enough) / 2;
    (amountFrom<kByMass>(odds, count, __builtin_bit_cast(float, middle)) >= wanted ? enough : tooHigh) = middle;
  }
  return __builtin_bit_cast(float, enough);
}

/// All the odds from `floor` up.
struct Shortlist {
  int64_t length;
  float floor;
};

/// Copies enough of the highest odds to hold `wanted`. A bisection then has little to sweep.
template <bool kByMass>
Shortlist shortlist(const float* odds, int64_t count, float wanted, float* chosen) {
  float floor = 0x1p-5f;
  while (floor > 0 && amountFrom<kByMass>(odds, count, floor) < wanted) floor = floor > 0x1p-40f ? floor * 0x1p-5f : 0;
  int64_t length = 0;
  forEachVector(count, [&](int64_t i, int64_t n) {
    if (floor > 0 && !anyGreater(load(odds + i, n), splat(floor * 0.99f))) return;
    for (int64_t lane = 0; lane < n; ++lane) {
      chosen[length] = odds[i + lane];
      length += odds[i + lane] >= floor;
    }
  });
  return {length, floor};
}

/// `scratch` holds `count` floats.
float filterThreshold(const float* odds, int64_t count, const SamplingFilters& filters, float* scratch) {
  float threshold = 0;
  if (filters.topK > 0 && filters.topK < count) {
    const auto [length, floor] = shortlist<false>(odds, count, filters.topK, scratch);
    threshold = highestThreshold<false>(scratch, length, floor, filters.topK);
    if (filters.topP < 1) {
      const float wanted = filters.topP * amountFrom<true>(scratch, length, threshold);
      threshold = highestThreshold<true>(scratch, length, threshold, wanted);
    }
  } else if (filters.topP < 1) {
    const float wanted = filters.topP * amountFrom<true>(odds, count, 0);
    // Summed in another order, the shortlist can come out a hair short. Its floor is the answer then.
    const auto [length, floor] = shortlist<true>(odds, count, wanted, scratch);
    threshold = highestThreshold<true>(scratch, length, floor, wanted);
  }
  return larger(threshold, filters.minP);
}

int32_t race(const float* odds, int64_t count, float threshold, uint64_t key) {
  float bestSpeed = 0;
  int64_t winner = 0;
  forEachVector(count, [&](int64_t i, int64_t n) {
    const Bits bits = noiseFrom(i, static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)) >> 1;
    const Floats uniform = (__builtin_convertvector((Ints)bits, Floats) + 0.5f) * 0x1p-31f;
    const Floats odd = load(odds + i, n);
    const Floats kept = odd >= threshold ? odd : Floats{};
    // A waiting time is at least its uniform, so nearly every vector is out before any logarithm is taken.
    if (!anyGreater(kept, uniform * bestSpeed)) return;
    for (int lane = 0; lane < n; ++lane) {
      const float speed = kept[lane] / -__builtin_log1pf(-smaller(uniform[lane], 1 - 0x1p-24f));
      if (speed > bestSpeed) bestSpeed = speed, winner = i + lane;
    }
  });
  return static_cast<int32_t>(winner);
}

int32_t firstLargest(const float* logits, int64_t count) {
  const float largest = largestOf(logits, count);
  int32_t token = 0;
  while (token + 1 < count && logits[token] != largest) ++token;
  return token;
}

Draw draw(const float* logits, int64_t count, const DrawRequest& request, float* scratch) {
  const SamplingFilters& filters = request.filters;
  const bool greedy = filters.temperature == 0;
  const float scale = greedy ? 1 : 1 / filters.temperature;
  float* odds = scratch;
  const SoftmaxSummary summary = summarizeInto(logits, count, scale, odds);

  const float* candidates = logits;
  if (const float penalty = filters.repetitionPenalty; penalty != 1 || request.bannedCount > 0) {
    float* penalized = scratch + count;
    __builtin_memcpy(penalized, logits, count * sizeof(float));
    for (int64_t i = 0; i < request.seenCount; ++i) {
      float& logit = penalized[request.seen[i]];
      logit = logit < 0 ? logit * penalty : logit / penalty;
    }
    for (int64_t i = 0; i < request.bannedCount; ++i) penalized[request.banned[i]] = kAbsent;
    summarizeInto(penalized, count, scale, odds);
    candidates = penalized;
  }
  const int32_t token = greedy ? firstLargest(candidates, count)
                               : race(odds, count, filterThreshold(odds, count, filters, scratch + count), request.key);
  return {token, logits[token] * scale - summary.logSumExp, summary.entropy};
}

}  // namespace
}  // namespace cohort::cpu
