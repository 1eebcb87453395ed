// The losses of PPO and the GRPO family, from token log-probs. Autograd differentiates these few vector operations.
//
// Nothing here divides by a batch size: every normaliser arrives as a weight, so rows can be split into micro-batches
// in any way.
#pragma once

#include <cmath>
#include <optional>

#include "native/torch.h"

namespace cohort {

enum class Surrogate { Clipped, Cispo, Sapo, Vespo };

/// Whether the log importance ratio is per token, or the mean or sum over the row.
enum class RatioLevel { Token, RowMean, RowSum };

/// Importance-sampling correction for the mismatch between sampler and trainer. The surrogate is weighted by p_old /
/// p_sampler, per token or per row. A weight outside its bounds is clamped (truncate) or set to 0 (mask).
enum class Correction { None, TokenTruncate, TokenMask, RowTruncate, RowMask };

/// A setting that depends on the sign of the advantage.
struct BySign {
  double positive = 0, negative = 0;
};

struct LossSettings {
  Surrogate surrogate = Surrogate::Clipped;
  RatioLevel ratioLevel = RatioLevel::Token;
  double epsilonLow = 0.2, epsilonHigh = 0.2;
  /// Caps the unclipped ratio.
  double delta = INFINITY;
  BySign sapoTemperature{1, 1.05}, vespoPower{2, 3}, vespoDecay{3, 2};
  double beta = 0;
  bool klBiasCorrection = true;
  /// Drops the surrogate of a row with a negative advantage whose mean log-prob has fallen by more than this.
  double offPolicyThreshold = INFINITY;
  Correction correction = Correction::None;
  double correctionMin = 0, correctionMax = INFINITY;
  /// TW-GRPO: if above 0, each token's surrogate gets a weight from 1 to 1 + this, which depends on all rows of its
  /// prompt.
  double tokenWeightSpan = 0;
  /// Coefficient and clip range of PPO's value loss.
  double valueWeight = 0, valueClip = INFINITY;

  bool correctsRows() const { return correction == Correction::RowTruncate || correction == Correction::RowMask; }

  /// Whether a token's gradient depends on the other tokens of its row.
  bool couplesTokens() const {
    return ratioLevel != RatioLevel::Token || surrogate == Surrogate::Vespo || std::isfinite(offPolicyThreshold) ||
           correctsRows();
  }
};

/// One entry for each scored token, all float32 but `row`.
struct LossInputs {
  Tensor logprob, entropy;
  /// Each token's row index, below `rows`. If the settings couple tokens, all tokens of a row must be present.
  Tensor row;
  int64_t rows = 0;
  Tensor advantage, weight;
  /// Log-probs under the old policy, the reference and the sampler, then two multipliers. Each may be undefined.
  /// Without `old` the batch is on-policy.
  Tensor old, reference, sampler, surrogateScale, entropyWeight;
  /// Like `surrogateScale`, but the loss also returns its gradient.
  Tensor tokenWeight;
  /// All three for a value loss, or none.
  Tensor value, oldValue, valueTarget;
};

/// Sums over a row's scored tokens. Only the first two are multiplied by the loss weights.
enum class RowStatistic {
  Loss,
  PolicyLoss,
  Kl,
  Entropy,
  ClippedLow,
  ClippedHigh,
  VespoWeight,
  ValueLoss,
  ValueClipped,
  /// The balancing loss, which is not part of `Loss`. One row of each micro-batch has that of all of them.
  Balancing,
  Count
};

struct LossOutputs {
  /// The last three are undefined without an entropy bonus, token weights and a value loss.
  Tensor gradLogprob, gradEntropy, gradTokenWeight, gradValue;
  /// [tokens, RowStatistic::Count]
  Tensor statistics;
};

LossOutputs policyLoss(const LossSettings& settings, const LossInputs& inputs);

}  // namespace cohort
