// The losses of PPO and the GRPO family, from token log-probs. Autograd differentiates these few vector operations.
//
// Nothing here divides by a batch size: every normaliser arrives as a weight, so rows can be split over passes at will.
#pragma once

#include <cmath>
#include <optional>

#include "native/torch.h"

namespace cohort {

enum class Surrogate { Clipped, Cispo, Sapo, Vespo };

/// Whether the log of the ratio is each token's own, or the mean or sum over its row.
enum class RatioLevel { Token, RowMean, RowSum };

/// Weighs the surrogate by how much likelier the old policy makes a token, or a whole row, than the sampler did.
/// A weight outside its bounds is clamped to them or set to 0.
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
  /// Above 0, each token's surrogate has a weight from 1 to 1 + this, which couples the rows of a prompt.
  double tokenWeightSpan = 0;
  /// Of PPO's value loss, which is clipped where a value has moved further than `valueClip` from the old one.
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
  /// Below `rows`. If the settings couple tokens, a row must be here whole.
  Tensor row;
  int64_t rows = 0;
  Tensor advantage, weight;
  /// Each may be undefined. Without `old` the batch is on-policy.
  Tensor old, reference, sampler, surrogateScale, entropyWeight;
  /// Like `surrogateScale`, but its gradient is wanted.
  Tensor tokenWeight;
  /// All three for a value loss, or none.
  Tensor value, oldValue, valueTarget;
};

/// Sums over a row's scored tokens. Only the first two carry the weights.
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
