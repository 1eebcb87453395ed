// The losses on a small example, whose values were worked out in float64 from the formulas.
#include "native/loss/policy_loss.h"
#include "test/native/check.h"

namespace cohort::test {
namespace {

/// Two rows, of two tokens and three. The first token of each is clipped.
LossOutputs example(LossSettings settings, bool correctsBias, const Tensor& weight) {
  LossInputs inputs;
  inputs.logprob = at::tensor({-1.f, -0.5f, -2.f, -0.7f, -1.2f});
  inputs.old = at::tensor({-1.3f, -0.5f, -1.6f, -0.8f, -1.2f});
  inputs.reference = at::tensor({-1.1f, -0.6f, -1.8f, -0.7f, -1.f});
  inputs.entropy = at::zeros({5});
  inputs.row = at::tensor({0, 0, 1, 1, 1}, at::kLong);
  inputs.rows = 2;
  inputs.advantage = at::tensor({1.f, 1.f, -0.5f, -0.5f, -0.5f});
  inputs.weight = weight;
  settings.beta = 0.04;
  settings.klBiasCorrection = correctsBias;
  return policyLoss(settings, inputs);
}

TEST("losses and gradient match the worked example") {
  const Tensor byToken = at::full({5}, 1 / 5.0), byRow = 1 / at::tensor({4.f, 4.f, 6.f, 6.f, 6.f});
  const auto is = [](const LossOutputs& outputs, double loss) {
    return std::abs(outputs.statistics.select(1, 0).sum().item<double>() - loss) < 1e-6;
  };
  const LossSettings cispo{.surrogate = Surrogate::Cispo, .epsilonHigh = 5};
  EXPECT(is(example({}, false, byRow), -0.307520) && is(example({}, true, byRow), -0.307550));
  EXPECT(is(example({}, false, byToken), -0.149063) && is(example({}, true, byToken), -0.149106));
  EXPECT(is(example({.ratioLevel = RatioLevel::RowMean}, false, byRow), -0.354326));
  EXPECT(is(example(cispo, false, byToken), 0.038966) && is(example(cispo, true, byToken), 0.038923));
  checkClose(example({}, false, byToken).gradLogprob, at::tensor({0.000761, -0.199239, -0.001771, 0.110517, 0.098229}));
  checkClose(example({}, true, byToken).gradLogprob, at::tensor({0.001080, -0.199200, -0.001073, 0.110517, 0.098400}));
}

}  // namespace
}  // namespace cohort::test
