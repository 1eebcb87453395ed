// Plain-data arguments of the kernels. No libtorch header: the per-instruction-set sources include this too.
#pragma once

#include <cmath>
#include <cstdint>

namespace cohort {

constexpr int64_t divideUp(int64_t count, int64_t size) { return (count + size - 1) / size; }

struct Span {
  int64_t start = 0;
  int64_t length = 0;

  int64_t end() const { return start + length; }
};

/// A range of queries and a range of keys that they attend to. Under `causal` the last query sees the last key, and
/// each earlier query one key fewer; otherwise all see all.
struct AttentionSegment {
  Span queries, keys;
  bool causal = false;
};

/// A CPU reads paged keys in blocks of this many. If the sampler shares only whole blocks, a query's result does not
/// depend on what was shared, even in its last bit.
inline constexpr int64_t kPagedKeyBlock = 32;

struct SamplingFilters {
  /// 0 is greedy; log-probs are then reported at temperature 1.
  float temperature = 1;
  int64_t topK = 0;
  float topP = 1;
  float minP = 0;
  float repetitionPenalty = 1;
};

/// The inputs for sampling one token from one row of logits.
struct TokenRequest {
  SamplingFilters filters;
  /// Key of the counter-based RNG. A token's noise depends only on this key and the token id.
  uint64_t key = 0;
  /// The distinct ids that the repetition penalty applies to.
  const int32_t* seen = nullptr;
  int64_t seenCount = 0;
  /// Ids that are never sampled. They are masked before top-k, top-p and min-p apply.
  const int32_t* banned = nullptr;
  int64_t bannedCount = 0;
};

/// `logprob` and `entropy` are over the whole vocabulary at the temperature, before any penalty or filter.
struct SampledToken {
  int32_t token = 0;
  float logprob = 0;
  float entropy = 0;
};

// Multipliers of the 32-bit hash behind the counter-based RNG for sampling and dropout, found by Chris Wellons's
// hash-prospector project. Both are below 2^31, so the portable kernel can apply them in int64 without overflow.
inline constexpr uint32_t kMixFirst = 0x21f0aaad;
inline constexpr uint32_t kMixSecond = 0x735a2d97;

struct Dropout {
  /// Differs between layers and modules, so that one token gets an independent mask in each.
  uint32_t salt = 0;
  double probability = 0;
};

struct AdamwUpdate {
  double learningRate = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weightDecay = 0;
  /// Multiplies the gradient first, which implements gradient clipping.
  double gradientScale = 1;
  /// Counts from 1.
  int64_t step = 1;

  double decay() const { return 1 - learningRate * weightDecay; }
  /// With the first moment's bias correction.
  double stepSize() const { return learningRate / (1 - std::pow(beta1, step)); }
  double secondCorrection() const { return 1 - std::pow(beta2, step); }
};

}  // namespace cohort
