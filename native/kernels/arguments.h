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

struct RmsNormSettings {
  double epsilon = 0;
  /// The weight is stored as its difference from 1, which is added in float32.
  bool isZeroCentred = false;
};

enum class GateKind { Sigmoid, Silu };

/// How a frozen weight is stored. A value is its code's level times its block's scale, rounded to the compute dtype.
enum class WeightFormat {
  Plain,
  /// Two 4-bit indexes of `kNf4Levels` in a byte, with the earlier in the high half.
  Nf4,
  /// E4M3.
  Fp8
};

/// The levels of 4-bit NormalFloat (Dettmers et al., "QLoRA", 2023), and the values that share a scale.
#define COHORT_NF4_LEVELS \
  {-1.0f,                 \
   -0.6961928009986877f,  \
   -0.5250730514526367f,  \
   -0.39491748809814453f, \
   -0.28444138169288635f, \
   -0.18477343022823334f, \
   -0.09105003625154495f, \
   0.0f,                  \
   0.07958029955625534f,  \
   0.16093020141124725f,  \
   0.24611230194568634f,  \
   0.33791524171829224f,  \
   0.44070982933044434f,  \
   0.5626170039176941f,   \
   0.7229568362236023f,   \
   1.0f}
inline constexpr float kNf4Levels[16] = COHORT_NF4_LEVELS;
inline constexpr int64_t kNf4Block = 64;

/// A row-major matrix in any `WeightFormat`. Each run of `block` values in a row has one scale.
struct WeightData {
  WeightFormat format;
  const void* values;
  const float* scales;
  int32_t columns, block;
};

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
