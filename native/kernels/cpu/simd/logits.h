// Softmax statistics, their gradient and sampling, for one row of logits. Top-k and top-p need no sort.
//
// `probs` are unnormalized probabilities, scaled so that the likeliest token has 1.
#pragma once

#include "native/kernels/cpu/simd/bfloat16.h"

namespace cohort::cpu {
namespace {

// For padding and banned tokens. It is finite, so that probability * logit is 0 and not NaN.
constexpr float kMaskedLogit = -1e30f;

template <typename T>
float largestOf(const T* logits, int64_t count) {
  Floats most = splat(kMaskedLogit);
  forEachVector(count,
                [&](int64_t i, int64_t n) { most = larger(filled(load(logits + i, n), n, kMaskedLogit), most); });
  return maxOf(most);
}

/// Also writes exp(scale * (logit - largest)) to `probs`, unless that is null.
template <typename T>
SoftmaxSummary summarizeInto(const T* logits, int64_t count, float scale, float* probs) {
  // Partial sums are added in double, or a long tail of tiny terms would be rounded away beside the top token's 1.
  constexpr int64_t kRun = 64 * kLanes;
  const float largest = largestOf(logits, count);
  double total = 0, weighted = 0;
  for (int64_t start = 0; start < count; start += kRun) {
    Floats runTotal{}, runWeighted{};
    forEachVector(smaller(kRun, count - start), [&](int64_t i, int64_t n) {
      const Floats gap = (filled(load(logits + start + i, n), n, kMaskedLogit) - largest) * scale;
      const Floats prob = exponential(gap);
      runTotal += prob;
      runWeighted += prob * larger(splat(kMaskedLogit), gap);
      if (probs) store(probs + start + i, prob, n);
    });
    total += sumOf(runTotal);
    weighted += sumOf(runWeighted);
  }
  const double logTotal = __builtin_log(total);
  return {static_cast<float>(double{largest} * scale + logTotal), static_cast<float>(logTotal - weighted / total)};
}

template <typename T>
TokenScore scoreToken(const T* logits, int64_t count, float scale, int64_t target) {
  const SoftmaxSummary summary = summarizeInto(logits, count, scale, nullptr);
  return {toFloat(logits[target]) * scale - summary.logSumExp, summary};
}

template <typename T>
void logitGradient(T* logits, int64_t count, float scale, int64_t target, SoftmaxSummary summary, float gradLogprob,
                   float gradEntropy) {
  const auto throughSoftmax = [&](Floats logit) {
    const Floats logprob = logit * scale - summary.logSumExp;
    return exponential(logprob) * (gradLogprob + gradEntropy * (logprob + summary.entropy)) * -scale;
  };
  // The target's two terms nearly cancel when it is likely, so they are added before any rounding to bf16.
  const Floats ofTarget = throughSoftmax(load(logits + target, 1)) + gradLogprob * scale;
  forEachVector(count, [&](int64_t i, int64_t n) { store(logits + i, throughSoftmax(load(logits + i, n)), n); });
  store(logits + target, ofTarget, 1);
}

/// The number of `probs` at or above `threshold`, or with `kByMass` their sum.
template <bool kByMass>
float amountFrom(const float* probs, int64_t count, float threshold) {
  Floats amount{};
  forEachVector(count, [&](int64_t i, int64_t n) {
    const Floats prob = filled(load(probs + i, n), n, -1);
    amount += prob >= threshold ? (kByMass ? prob : splat(1)) : Floats{};
  });
  return sumOf(amount);
}

/// The highest threshold from `floor` to 1 that keeps a count or mass of `wanted`. Positive floats sort like their bit
/// patterns, so bisecting the bits lands exactly on the probability of the last token kept.
template <bool kByMass>
float highestThreshold(const float* probs, int64_t count, float floor, float wanted) {
  uint32_t enough = __builtin_bit_cast(uint32_t, floor);
  uint32_t tooHigh = __builtin_bit_cast(uint32_t, 1.0f) + 1;
  while (tooHigh - enough > 1) {
    const uint32_t middle = enough + (tooHigh - enough) / 2;
    (amountFrom<kByMass>(probs, count, __builtin_bit_cast(float, middle)) >= wanted ? enough : tooHigh) = middle;
  }
  return __builtin_bit_cast(float, enough);
}

/// The probabilities at or above `floor`.
struct Shortlist {
  int64_t length;
  float floor;
};

/// Copies the highest probabilities, enough to cover `wanted`, so that the bisection scans a short list.
template <bool kByMass>
Shortlist shortlist(const float* probs, int64_t count, float wanted, float* chosen) {
  float floor = 0x1p-5f;
  while (floor > 0 && amountFrom<kByMass>(probs, count, floor) < wanted) floor = floor > 0x1p-40f ? floor * 0x1p-5f : 0;
  int64_t length = 0;
  forEachVector(count, [&](int64_t i, int64_t n) {
    if (floor > 0 && !anyGreater(load(probs + i, n), splat(floor * 0.99f))) return;
    for (int64_t lane = 0; lane < n; ++lane) {
      chosen[length] = probs[i + lane];
      length += probs[i + lane] >= floor;
    }
  });
  return {length, floor};
}

/// `scratch` holds `count` floats.
float filterThreshold(const float* probs, int64_t count, const SamplingFilters& filters, float* scratch) {
  float threshold = 0;
  if (filters.topK > 0 && filters.topK < count) {
    const auto [length, floor] = shortlist<false>(probs, count, filters.topK, scratch);
    threshold = highestThreshold<false>(scratch, length, floor, filters.topK);
    if (filters.topP < 1) {
      const float wanted = filters.topP * amountFrom<true>(scratch, length, threshold);
      threshold = highestThreshold<true>(scratch, length, threshold, wanted);
    }
  } else if (filters.topP < 1) {
    const float wanted = filters.topP * amountFrom<true>(probs, count, 0);
    // The shortlist is summed in a different order, so rounding can leave it just below `wanted`. The result is then
    // `floor`.
    const auto [length, floor] = shortlist<true>(probs, count, wanted, scratch);
    threshold = highestThreshold<true>(scratch, length, floor, wanted);
  }
  return larger(threshold, filters.minP);
}

/// Samples by Gumbel-max, in the form argmax(probability / exponential noise). See `Kernels::sampleTokens`.
int32_t gumbelMax(const float* probs, int64_t count, float threshold, uint64_t key) {
  float bestScore = 0;
  int64_t winner = 0;
  forEachVector(count, [&](int64_t i, int64_t n) {
    const Bits bits = randomBits(i, static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)) >> 1;
    const Floats uniform = (__builtin_convertvector((Ints)bits, Floats) + 0.5f) * 0x1p-31f;
    const Floats prob = load(probs + i, n);
    const Floats kept = prob >= threshold ? prob : Floats{};
    // The noise -log(1 - u) is at least u, so nearly every vector is rejected before any logarithm is taken.
    if (!anyGreater(kept, uniform * bestScore)) return;
    for (int lane = 0; lane < n; ++lane) {
      const float score = kept[lane] / -__builtin_log1pf(-smaller(uniform[lane], 1 - 0x1p-24f));
      if (score > bestScore) bestScore = score, winner = i + lane;
    }
  });
  return static_cast<int32_t>(winner);
}

template <typename T>
int32_t firstLargest(const T* logits, int64_t count) {
  const float largest = largestOf(logits, count);
  int32_t token = 0;
  while (token + 1 < count && toFloat(logits[token]) != largest) ++token;
  return token;
}

template <typename T>
SampledToken sampleToken(const T* logits, int64_t count, const TokenRequest& request, float* scratch) {
  const SamplingFilters& filters = request.filters;
  const bool greedy = filters.temperature == 0;
  const float scale = greedy ? 1 : 1 / filters.temperature;
  float* probs = scratch;
  const SoftmaxSummary summary = summarizeInto(logits, count, scale, probs);

  float* penalized = nullptr;
  if (const float penalty = filters.repetitionPenalty; penalty != 1 || request.bannedCount > 0) {
    penalized = scratch + count;
    forEachVector(count, [&](int64_t i, int64_t n) { store(penalized + i, load(logits + i, n), n); });
    for (int64_t i = 0; i < request.seenCount; ++i) {
      float& logit = penalized[request.seen[i]];
      logit = logit < 0 ? logit * penalty : logit / penalty;
    }
    for (int64_t i = 0; i < request.bannedCount; ++i) penalized[request.banned[i]] = kMaskedLogit;
    summarizeInto(penalized, count, scale, probs);
  }
  const int32_t token =
      greedy ? (penalized ? firstLargest(penalized, count) : firstLargest(logits, count))
             : gumbelMax(probs, count, filterThreshold(probs, count, filters, scratch + count), request.key);
  return {token, toFloat(logits[token]) * scale - summary.logSumExp, summary.entropy};
}

}  // namespace
}  // namespace cohort::cpu
