#include <cmath>

#include "native/kernels/kernels.h"

namespace cohort {

Tensor Kernels::sumOfSquares(const Tensor& flat) const {
  return flat.square().sum().to(flat.is_mps() ? at::kFloat : at::kDouble);
}

void Kernels::adamw(const AdamwState& state, const AdamwUpdate& update) const {
  const Tensor gradient = state.gradient.mul_(update.gradientScale);
  state.firstMoment.lerp_(gradient, 1 - update.beta1);
  state.secondMoment.mul_(update.beta2).addcmul_(gradient, gradient, 1 - update.beta2);
  const Tensor denominator = state.secondMoment.sqrt().div_(std::sqrt(update.secondCorrection())).add_(update.epsilon);
  state.weights.mul_(update.decay()).addcdiv_(state.firstMoment, denominator, -update.stepSize());
  gradient.zero_();
}

}  // namespace cohort
