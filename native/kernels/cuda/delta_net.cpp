#include "native/kernels/cuda/cuda_kernels.h"
#include "native/kernels/cuda/operands.h"
#include "native/kernels/delta_rule_sweeps.h"

namespace cohort::cuda {
namespace {

/// Enough tokens for a block that adding the blocks' weight gradients is cheap.
constexpr int64_t kTokensPerSum = 64;

const PoolLocation* locationOf(const CachePools* cache, size_t index) {
  return cache ? poolOf(*cache, index).current : nullptr;
}

}  // namespace

bool CudaKernels::capturesDeltaNet(const DeltaNetSizes& sizes) const {
  return launches("delta-net") && suitsSweeps(sizes);
}

DeltaRuleInputs CudaKernels::convolve(const ConvolutionInputs& inputs, const Recurrence& plan,
                                      const CachePools* cache) const {
  if (!capturesDeltaNet(inputs.sizes)) return Kernels::convolve(inputs, plan, cache);
  const auto [result, convolution] = convolutionTask(inputs, plan, cache);
  const ConvolveTask task{convolution, isBfloat16(inputs.qkv), locationOf(cache, 0)};
  runtime_.launch(task);
  if (cache) runtime_.launch(StoreHistoryTask{task, address<int32_t>(plan.stores), sizeOf(plan.stores, 0)});
  return result;
}

void CudaKernels::convolveBackward(const Tensor& gradOutput, const ConvolutionInputs& inputs, const Recurrence& plan,
                                   const Tensor& gradQkv, const Tensor& gradWeight) const {
  if (!capturesDeltaNet(inputs.sizes)) return Kernels::convolveBackward(gradOutput, inputs, plan, gradQkv, gradWeight);
  const ConvolveTask task{convolutionBackwardTask(gradOutput, inputs, plan, gradQkv), isBfloat16(gradOutput), nullptr};
  const Tensor sums = emptyFloats({divideUp(task.tokens, kTokensPerSum), gradWeight.numel()}, gradOutput);
  runtime_.launch(task);
  runtime_.launch(TapsBackwardTask{task, address<float>(sums), sizeOf(sums, 0)});
  addColumnSums(gradWeight, sums);
}

DeltaRuleResult CudaKernels::deltaRule(const DeltaRuleInputs& inputs, const Recurrence& plan, const CachePools* cache,
                                       bool savesResidual) const {
  if (!capturesDeltaNet(inputs.sizes)) return Kernels::deltaRule(inputs, plan, cache, savesResidual);
  const auto run = [&](const Sweep& sweep) {
    runtime_.launch(SweepTask{sweep, isBfloat16(inputs.qkv), locationOf(cache, 1)});
  };
  return sweepDeltaRule(run, inputs, plan, cache, savesResidual);
}

DeltaRuleGradients CudaKernels::deltaRuleBackward(const Tensor& gradOutput, const DeltaRuleInputs& inputs,
                                                  const Tensor& residual, const Recurrence& plan) const {
  if (!capturesDeltaNet(inputs.sizes)) return Kernels::deltaRuleBackward(gradOutput, inputs, residual, plan);
  const auto run = [&](const Sweep& sweep) { runtime_.launch(SweepTask{sweep, isBfloat16(residual), nullptr}); };
  const auto sum = [&](const SweepSums& sums) { runtime_.launch(SweepSumsTask{sums, isBfloat16(residual)}); };
  return sweepDeltaRuleBackward(run, sum, gradOutput, inputs, residual, plan);
}

}  // namespace cohort::cuda
