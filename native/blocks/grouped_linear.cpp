#include "native/blocks/grouped_linear.h"

#include <c10/util/accumulate.h>

namespace cohort {

void GroupedLinear::declare(std::vector<Parameter>& parameters) const {
  parameters.push_back({slots_.weight,
                        ParameterKind::ExpertProjections,
                        {experts_ * c10::sum_integers(modules_), inputs_},
                        modules_,
                        experts_});
}

Tensor GroupedLinear::forward(const BlockPass& pass, const Tensor& x, const ExpertGroups& groups) const {
  const Kernels& kernels = pass.kernels;
  const Tensor output = kernels.groupedLinear(x, weightOf(pass), groups);
  if (!pass.adapter || !pass.weights[slots_.a].defined()) return output;
  const Tensor low = kernels.groupedLinear(x, aOf(pass), groups).mul_(pass.adapter->scale);
  return output.add_(kernels.groupedLinear(low, bOf(pass), groups));
}

Tensor GroupedLinear::backward(const BlockPass& pass, const LazyInput& x, const Tensor& gradOutput,
                               const ExpertGroups& groups, const Bucket& gradients) const {
  const Kernels& kernels = pass.kernels;
  if (const Tensor& gradWeight = gradients[slots_.weight]; gradWeight.defined()) {
    kernels.addGroupedWeightGradient(gradWeight, gradOutput, x(), groups);
  }
  const Tensor gradInput = kernels.groupedInputGradient(gradOutput, weightOf(pass), groups);
  if (!gradients[slots_.a].defined()) return gradInput;
  const Tensor input = x(), low = kernels.groupedLinear(input, aOf(pass), groups).mul_(pass.adapter->scale);
  const Tensor gradLow = kernels.groupedInputGradient(gradOutput, bOf(pass), groups).mul_(pass.adapter->scale);
  kernels.addGroupedWeightGradient(gradients[slots_.b].view({-1, pass.adapter->rank}), gradOutput, low, groups);
  kernels.addGroupedWeightGradient(gradients[slots_.a], gradLow, input, groups);
  return gradInput.add_(kernels.groupedInputGradient(gradLow, aOf(pass), groups));
}

}  // namespace cohort
