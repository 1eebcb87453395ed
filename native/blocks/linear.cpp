#include "native/blocks/linear.h"

#include <c10/util/accumulate.h>

#include "native/blocks/lora.h"

namespace cohort {

Linear::Linear(const std::string& slot, std::vector<int64_t> modules, int64_t inputs, bool hasBias, int salt)
    : slots_(slot), modules_(std::move(modules)), inputs_(inputs), hasBias_(hasBias), salt_(salt) {}

int64_t Linear::outputs() const { return c10::sum_integers(modules_); }

void Linear::declare(std::vector<Parameter>& parameters) const {
  parameters.push_back({slots_.weight, ParameterKind::Projection, {outputs(), inputs_}, modules_});
  if (hasBias_) parameters.push_back({slots_.bias, ParameterKind::ProjectionBias, {outputs()}, modules_});
}

Tensor Linear::forward(const BlockPass& pass, const Tensor& x, const Tensor& residual) const {
  const WeightMatrix weight = weightOf(pass);
  const Tensor bias = hasBias_ ? pass.weights[slots_.bias] : Tensor();
  const Tensor output = weight.format() != WeightFormat::Plain ? pass.kernels.quantizedLinear(x, weight, bias, residual)
                        : pass.tokens.isInference ? pass.kernels.linearOnto(x, weight.values, bias, residual)
                                                  : pass.kernels.linear(x, weight.values, bias, residual);
  if (pass.adapter && pass.weights[slots_.a].defined()) LoraUpdate(pass, slots_, salt_).addTo(output, x);
  return output;
}

void Linear::addGradients(const BlockPass& pass, const LazyInput& x, const Tensor& gradOutput,
                          const Bucket& gradients) const {
  if (const Tensor& gradWeight = gradients[slots_.weight]; gradWeight.defined()) {
    pass.kernels.addLinearWeightGradient(gradWeight, gradOutput, x());
  }
  const Tensor& gradBias = gradients[slots_.bias];
  if (!gradBias.defined()) return;
  const Tensor sums = gradOutput.sum(0, false, at::kFloat);
  const bool onlyAdapted = pass.adapter && pass.adapter->biases == TrainedBiases::Adapted;
  for (const auto [start, length] :
       onlyAdapted ? pass.adapter->outputs.at(slots_.weight) : std::vector{Span{0, sums.size(0)}}) {
    gradBias.narrow(0, start, length).add_(sums.narrow(0, start, length));
  }
}

Tensor Linear::backward(const BlockPass& pass, const LazyInput& x, const Tensor& gradOutput,
                        const Bucket& gradients) const {
  addGradients(pass, x, gradOutput, gradients);
  const Tensor gradInput =
      pass.kernels.linearInputGradient(gradOutput, pass.kernels.dequantize(weightOf(pass), gradOutput.scalar_type()));
  if (gradients[slots_.a].defined()) LoraUpdate(pass, slots_, salt_).backward(x(), gradOutput, gradients, gradInput);
  return gradInput;
}

}  // namespace cohort
