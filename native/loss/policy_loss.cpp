#include "native/loss/policy_loss.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/autograd.h>

namespace cohort {
namespace {

/// The sum over each token's row, broadcast back to the tokens.
Tensor rowSum(const LossInputs& inputs, const Tensor& values) {
  return at::zeros({inputs.rows}, values.options()).index_add(0, inputs.row, values).index_select(0, inputs.row);
}

Tensor rowMean(const LossInputs& inputs, const Tensor& values) {
  return rowSum(inputs, values) / rowSum(inputs, at::ones_like(values));
}

Tensor bySign(const Tensor& isPositive, BySign setting) {
  return at::where(isPositive, setting.positive, setting.negative).to(at::kFloat);
}

Tensor ratioOf(RatioLevel level, const LossInputs& inputs, const Tensor& logRatio) {
  if (level == RatioLevel::Token) return logRatio.exp();
  return (level == RatioLevel::RowMean ? rowMean(inputs, logRatio) : rowSum(inputs, logRatio)).exp();
}

Tensor correctionOf(const LossSettings& settings, const LossInputs& inputs, const Tensor& old) {
  if (settings.correction == Correction::None) return at::ones_like(old);
  const Tensor gap = old - inputs.sampler;
  const Tensor weight = (settings.correctsRows() ? rowSum(inputs, gap) : gap).exp();
  const Tensor bounded = weight.clamp(settings.correctionMin, settings.correctionMax);
  const bool masks = settings.correction == Correction::TokenMask || settings.correction == Correction::RowMask;
  return masks ? bounded.masked_fill(bounded != weight, 0) : bounded;
}

struct Term {
  Tensor loss, clippedLow, clippedHigh, vespoWeight;
};

Term surrogateOf(const LossSettings& settings, const LossInputs& inputs, const Tensor& logprob, const Tensor& logRatio,
                 const Tensor& correction) {
  const Tensor& advantage = inputs.advantage;
  const Tensor none = at::zeros_like(advantage);
  const Tensor ratio = ratioOf(settings.ratioLevel, inputs, logRatio);
  switch (settings.surrogate) {
    case Surrogate::Clipped: {
      const double low = 1 - settings.epsilonLow, high = 1 + settings.epsilonHigh;
      const Tensor capped = ratio.clamp_max(settings.delta);
      return {-at::minimum(capped * advantage, ratio.clamp(low, high) * advantage), (capped < low) * (advantage < 0),
              (capped > high) * (advantage > 0), none};
    }
    case Surrogate::Cispo:
      return {-ratio.clamp_max(settings.epsilonHigh).detach() * advantage * logprob, none,
              (ratio > settings.epsilonHigh) * (advantage > 0), none};
    case Surrogate::Sapo: {
      const Tensor temperature = bySign(advantage > 0, settings.sapoTemperature);
      return {-advantage * at::sigmoid(temperature * (ratio - 1)) * 4 / temperature, none, none, none};
    }
    case Surrogate::Vespo: {
      // The correction is part of the row's weight here, and a token that it masks is left out of that weight too.
      const Tensor kept = correction > 0;
      const Tensor perToken = logRatio.detach().clamp(-20, 20) + correction.log().clamp(std::log(1e-8), 20);
      const Tensor logWeight = rowSum(inputs, perToken * kept).clamp(std::log(1e-8), 20);
      const Tensor weight = at::exp(bySign(advantage >= 0, settings.vespoPower) * logWeight +
                                    bySign(advantage >= 0, settings.vespoDecay) * (1 - logWeight.exp()));
      return {-weight * advantage * logprob * kept, none, none, weight};
    }
  }
  throw std::invalid_argument("unknown surrogate");
}

Tensor klOf(const LossSettings& settings, const LossInputs& inputs, const Tensor& logprob, const Tensor& logRatio) {
  if (settings.beta == 0) return at::zeros_like(inputs.advantage);
  const Tensor gap = inputs.reference - logprob;
  const Tensor kl = gap.expm1() - gap;
  return settings.klBiasCorrection ? kl * logRatio.exp() : kl;
}

struct ValueTerm {
  Tensor loss, clipped, gradient;
};

ValueTerm valueTermOf(const LossSettings& settings, const LossInputs& inputs) {
  if (!inputs.value.defined()) return {at::zeros_like(inputs.weight), at::zeros_like(inputs.weight), {}};
  const Tensor bounded = inputs.value.clamp(inputs.oldValue - settings.valueClip, inputs.oldValue + settings.valueClip);
  const Tensor error = inputs.value - inputs.valueTarget;
  const Tensor plain = error.square(), ofBounded = (bounded - inputs.valueTarget).square(), clipped = ofBounded > plain;
  return {at::maximum(plain, ofBounded) / 2, clipped,
          error.masked_fill(clipped, 0) * settings.valueWeight * inputs.weight};
}

}  // namespace

LossOutputs policyLoss(const LossSettings& settings, const LossInputs& inputs) {
  const at::AutoGradMode record(true);
  const Tensor logprob = inputs.logprob.detach().requires_grad_();
  const Tensor& old = inputs.old.defined() ? inputs.old : inputs.logprob;
  const Tensor logRatio = logprob - old;
  const Tensor correction = correctionOf(settings, inputs, old);

  Term term = surrogateOf(settings, inputs, logprob, logRatio, correction);
  if (settings.surrogate != Surrogate::Vespo) term.loss = term.loss * correction;
  if (inputs.surrogateScale.defined()) term.loss = term.loss * inputs.surrogateScale;
  if (std::isfinite(settings.offPolicyThreshold)) {
    const Tensor drift = rowMean(inputs, (inputs.sampler.defined() ? inputs.sampler : old) - inputs.logprob);
    term.loss = term.loss * at::logical_or(inputs.advantage >= 0, drift <= settings.offPolicyThreshold);
  }
  LossOutputs outputs;
  if (inputs.tokenWeight.defined()) {
    outputs.gradTokenWeight = term.loss.detach() * inputs.weight;
    term.loss = term.loss * inputs.tokenWeight;
  }
  const Tensor kl = klOf(settings, inputs, logprob, logRatio);
  const Tensor weighted = (term.loss + settings.beta * kl) * inputs.weight;

  outputs.gradLogprob = torch::autograd::grad({weighted.sum()}, {logprob})[0].contiguous();
  const at::NoGradGuard done;
  const ValueTerm value = valueTermOf(settings, inputs);
  outputs.gradValue = value.gradient;
  Tensor total = weighted + settings.valueWeight * value.loss * inputs.weight;
  if (inputs.entropyWeight.defined()) {
    outputs.gradEntropy = -inputs.entropyWeight;
    total = total + outputs.gradEntropy * inputs.entropy;
  }
  outputs.statistics = at::stack({total, weighted, kl, inputs.entropy, term.clippedLow, term.clippedHigh,
                                  term.vespoWeight, value.loss, value.clipped, at::zeros_like(total)},
                                 1);
  return outputs;
}

}  // namespace cohort
