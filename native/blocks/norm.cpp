#include "native/blocks/norm.h"

namespace cohort {

void Norm::declare(std::vector<Parameter>& parameters) const {
  parameters.push_back({weight_, ParameterKind::Vector, {width_}});
  if (spec_.layerNorm) parameters.push_back({bias_, ParameterKind::NormBias, {width_}});
}

Tensor Norm::weightGradient(const Bucket& weights, const Bucket& gradients) const {
  return gradients[weight_].defined() ? gradients[weight_] : at::zeros_like(weights[weight_], at::kFloat);
}

Tensor Norm::forward(const Kernels& kernels, const Bucket& weights, const Tensor& x) const {
  if (!spec_.layerNorm) return kernels.rmsNorm(x, weights[weight_], settings());
  const at::ScalarType type = x.scalar_type();
  return at::layer_norm(x, {width_}, weights[weight_].to(type), weights[bias_].to(type), spec_.epsilon);
}

Tensor Norm::backward(const Kernels& kernels, const Bucket& weights, const Bucket& gradients, const Tensor& x,
                      const Tensor& gradOutput, const Tensor& gradResidual) const {
  const Tensor &weight = weights[weight_], &gradWeight = gradients[weight_];
  if (!spec_.layerNorm) {
    return kernels.rmsNormBackward(gradOutput, x, weight, settings(), weightGradient(weights, gradients), gradResidual);
  }
  // Runs in float32, so that the weight gradient, a sum over all tokens, is not rounded to bf16.
  const Tensor w = weight.to(at::kFloat), b = weights[bias_].to(at::kFloat), input = x.to(at::kFloat);
  const auto [output, mean, inverseStd] = at::native_layer_norm(input, {width_}, w, b, spec_.epsilon);
  const auto [gradX, gradW, gradB] = at::native_layer_norm_backward(gradOutput.to(at::kFloat), input, {width_}, mean,
                                                                    inverseStd, w, b, {true, true, true});
  if (gradWeight.defined()) gradWeight.add_(gradW);
  if (gradients[bias_].defined()) gradients[bias_].add_(gradB);
  return (gradResidual.defined() ? gradX.add_(gradResidual) : gradX).to(x.scalar_type());
}

}  // namespace cohort
