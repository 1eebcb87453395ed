// DeltaNet on the tuned back ends, which differ only in how they run the tasks of delta_rule_tasks.h.
//
// They take the state through one token at a time, in float32, so sampling and training do the same arithmetic. The
// backward pass is three more sweeps of the same kind, and saves no state.
#pragma once

#include "native/kernels/operands.h"

namespace cohort {

using RunSweep = std::function<void(const Sweep&)>;

/// Whether the tuned kernels take these sizes.
bool suitsSweeps(const DeltaNetSizes& sizes);

/// Allocates the result of `Kernels::convolve`, and returns it with its task.
std::pair<DeltaRuleInputs, Convolution> convolutionTask(const ConvolutionInputs& inputs, const Recurrence& plan,
                                                        const CachePools* cache);
Convolution convolutionBackwardTask(const Tensor& gradOutput, const ConvolutionInputs& inputs, const Recurrence& plan,
                                    const Tensor& gradQkv);

DeltaRuleResult sweepDeltaRule(const RunSweep& run, const DeltaRuleInputs& inputs, const Recurrence& plan,
                               const CachePools* cache, bool savesResidual);
DeltaRuleGradients sweepDeltaRuleBackward(const RunSweep& run, const std::function<void(const SweepSums&)>& sum,
                                          const Tensor& gradOutput, const DeltaRuleInputs& inputs,
                                          const Tensor& residual, const Recurrence& plan);

}  // namespace cohort
