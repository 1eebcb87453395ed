#include "native/kernels/delta_rule_sweeps.h"

namespace cohort {
namespace {

void* dataOf(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  TORCH_INTERNAL_ASSERT(tensor.is_contiguous());
  return tensor.data_ptr();
}

Convolution sharedTask(const Tensor& output, const ConvolutionInputs& inputs, const Recurrence& plan) {
  Convolution task{};
  task.sizes = inputs.sizes, task.tokens = output.size(0), task.channels = output.size(1);
  task.input = inputs.qkv.const_data_ptr(), task.inputStride = inputs.qkv.stride(0);
  task.weight = dataOf(inputs.weight), task.history = plan.history.const_data_ptr<int32_t>();
  task.output = dataOf(output);
  return task;
}

/// The tensors of a `Sweep`, each [T, heads, size].
struct SweepTensors {
  bool isReverse, solves;
  std::array<Tensor, 3> inner;
  std::array<Tensor, 2> outer, outputs;
};

void sweepLevels(const RunSweep& run, const SweepTensors& tensors, const DeltaRuleInputs& inputs,
                 const Recurrence& plan, Tensor states = {}) {
  const int32_t heads = inputs.sizes.valueHeads;
  const auto operandOf = [&](const Tensor& tensor) -> SweepOperand {
    if (!tensor.defined()) return {nullptr, 0, 1};
    TORCH_INTERNAL_ASSERT(tensor[0].is_contiguous());
    return {tensor.const_data_ptr(), tensor.stride(0), static_cast<int32_t>(heads / tensor.size(1))};
  };
  const auto& [isReverse, solves, inner, outer, outputs] = tensors;
  const auto outputAt = [&](int i) { return tensors.outputs[i].defined() ? tensors.outputs[i].data_ptr() : nullptr; };
  Sweep sweep{isReverse,
              solves,
              heads,
              static_cast<int32_t>(inner[0].size(2)),
              static_cast<int32_t>(outer[0].size(2)),
              {operandOf(inner[0]), operandOf(inner[1]), operandOf(inner[2])},
              {operandOf(outer[0]), operandOf(outer[1])},
              {outputAt(0), outputAt(1)},
              outputs[!isReverse].stride(0),
              inputs.beta.const_data_ptr<float>(),
              inputs.logDecay.const_data_ptr<float>()};
  const RunLevels& way = isReverse ? plan.backward : plan.forward;
  if (!states.defined()) states = inputs.beta.new_empty({way.slots, heads, sweep.innerSize, sweep.outerSize});
  sweep.states = states.data_ptr<float>();
  for (const Span level : way.levels) {
    sweep.runs = static_cast<const StateRun*>(way.onDevice.const_data_ptr()) + level.start;
    sweep.runCount = level.length;
    run(sweep);
  }
}

}  // namespace

bool suitsSweeps(const DeltaNetSizes& sizes) {
  return (sizes.keySize | sizes.valueSize) % 8 == 0 && std::max(sizes.keySize, sizes.valueSize) <= Sweep::kMaxSize;
}

std::pair<DeltaRuleInputs, Convolution> convolutionTask(const ConvolutionInputs& inputs, const Recurrence& plan,
                                                        const CachePools* cache) {
  const Tensor gates = inputs.qkv.new_empty({2, inputs.qkv.size(0), inputs.sizes.valueHeads}, at::kFloat);
  const DeltaRuleInputs result{inputs.sizes, inputs.qkv.new_empty(inputs.qkv.sizes()), gates[0], gates[1]};
  Convolution task = sharedTask(result.qkv, inputs, plan);
  task.cached = cache ? dataOf(cache->pools[0]) : nullptr;
  task.gates = dataOf(inputs.gates), task.logRate = dataOf(inputs.logRate), task.timeBias = dataOf(inputs.timeBias);
  task.beta = result.beta.data_ptr<float>(), task.logDecay = result.logDecay.data_ptr<float>();
  return {result, task};
}

Convolution convolutionBackwardTask(const Tensor& gradOutput, const ConvolutionInputs& inputs, const Recurrence& plan,
                                    const Tensor& gradQkv) {
  TORCH_INTERNAL_ASSERT(gradQkv.size(0) == 1 || gradQkv.stride(0) == inputs.qkv.stride(0));
  Convolution task = sharedTask(gradOutput, inputs, plan);
  task.readerOffsets = plan.readerOffsets.const_data_ptr<int32_t>(),
  task.readers = plan.readers.const_data_ptr<int32_t>();
  task.gradInput = gradQkv.data_ptr();
  return task;
}

DeltaRuleResult sweepDeltaRule(const RunSweep& run, const DeltaRuleInputs& inputs, const Recurrence& plan,
                               const CachePools* cache, bool savesResidual) {
  const auto [q, k, v] = inputs.split(inputs.qkv);
  const DeltaRuleResult result{v.new_empty(v.sizes()), savesResidual ? v.new_empty(v.sizes()) : Tensor()};
  sweepLevels(run, {false, true, {k, k, q}, {v}, {result.residual, result.output}}, inputs, plan,
              cache ? cache->pools[1] : Tensor());
  return result;
}

DeltaRuleGradients sweepDeltaRuleBackward(const RunSweep& run, const std::function<void(const SweepSums&)>& sum,
                                          const Tensor& gradOutput, const DeltaRuleInputs& inputs,
                                          const Tensor& residual, const Recurrence& plan) {
  const auto [q, k, v] = inputs.split(inputs.qkv);
  const int64_t tokens = v.size(0), heads = v.size(1);
  const Tensor gradQkv = at::empty_like(inputs.qkv), gradV = inputs.split(gradQkv).v;
  const std::vector<Tensor> of = inputs.beta.new_empty({3, tokens, heads, k.size(2)}).unbind();
  const Tensor &ofQuery = of[0], &ofWrite = of[1], &ofRead = of[2];
  // X is the state's gradient, then its transpose, and then the state's transpose.
  sweepLevels(run, {true, true, {q, k, k}, {gradOutput}, {gradV}}, inputs, plan);
  sweepLevels(run, {true, false, {gradOutput, residual, gradV}, {q, k}, {ofWrite}}, inputs, plan);
  sweepLevels(run, {false, false, {gradV, residual, gradOutput}, {k}, {ofRead, ofQuery}}, inputs, plan);

  const Tensor gradLogBeta = at::empty_like(inputs.beta), terms = inputs.beta.new_empty({heads, tokens});
  sum({inputs.sizes, static_cast<int32_t>(tokens), dataOf(inputs.qkv), dataOf(gradQkv), dataOf(residual),
       ofQuery.data_ptr<float>(), ofWrite.data_ptr<float>(), ofRead.data_ptr<float>(), gradLogBeta.data_ptr<float>(),
       terms.data_ptr<float>()});
  // A token's descendants are one range. The terms largely cancel, so they are summed in float64.
  const Tensor before = at::constant_pad_nd(terms, {1, 0}).cumsum(1, at::kDouble);
  const Tensor gradLogDecay = before.index_select(1, plan.subtreeEnds) - before.narrow(1, 0, tokens);
  return {gradQkv, gradLogBeta, gradLogDecay.t().to(at::kFloat)};
}

}  // namespace cohort
