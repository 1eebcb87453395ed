#include "native/kernels/cpu/cpu_kernels.h"
#include "native/kernels/cpu/parallel.h"
#include "native/kernels/delta_rule_sweeps.h"

namespace cohort::cpu {
namespace {

constexpr int64_t kTokensPerSum = 64;
/// The least work that is worth a thread, in elements of state that tokens pass over.
constexpr int64_t kStatePerThread = 1 << 16;

void storeHistory(const Convolution& task, const Tensor& stores, int64_t elementSize) {
  const int32_t* pairs = stores.const_data_ptr<int32_t>();
  const int64_t bytes = task.channels * elementSize;
  char* cached = static_cast<char*>(task.cached);
  forEachRow(stores.size(0), task.channels, [&](int64_t i) {
    const int64_t row = pairs[2 * i], entry = pairs[2 * i + 1];
    if (row < 0) return;
    const char* from = entry >= 0 ? static_cast<const char*>(task.input) + entry * task.inputStride * elementSize
                                  : cached + COHORT_CACHED_ROW(entry) * bytes;
    std::copy_n(from, bytes, cached + row * bytes);
  });
}

}  // namespace

DeltaRuleInputs CpuKernels::convolve(const ConvolutionInputs& inputs, const Recurrence& plan,
                                     const CachePools* cache) const {
  if (!suitsSweeps(inputs.sizes)) return Kernels::convolve(inputs, plan, cache);
  const auto made = convolutionTask(inputs, plan, cache);
  const Convolution& task = made.second;
  withRoutinesFor(inputs.qkv, [&](const auto& routines) {
    forEachRow(task.tokens, kTaps * task.channels, [&](int64_t token) { routines.convolve(task, token); });
  });
  if (cache) storeHistory(task, plan.stores, inputs.qkv.element_size());
  return made.first;
}

void CpuKernels::convolveBackward(const Tensor& gradOutput, const ConvolutionInputs& inputs, const Recurrence& plan,
                                  const Tensor& gradQkv, const Tensor& gradWeight) const {
  if (!suitsSweeps(inputs.sizes)) return Kernels::convolveBackward(gradOutput, inputs, plan, gradQkv, gradWeight);
  const Convolution task = convolutionBackwardTask(gradOutput, inputs, plan, gradQkv);
  const int64_t size = kTaps * task.channels;
  const Tensor partialSums = at::zeros({divideUp(task.tokens, kTokensPerSum), kTaps, task.channels}, at::kFloat);
  float* sums = floats(partialSums);
  withRoutinesFor(gradOutput, [&](const auto& routines) {
    forEachRow(task.tokens, size, [&](int64_t token) { routines.convolveBackward(task, token); });
    forEachPiece(task.tokens, kTokensPerSum, size, [&](int64_t piece, Span tokens) {
      for (int64_t token = tokens.start; token < tokens.end(); ++token)
        routines.tapsBackward(task, token, sums + piece * size);
    });
  });
  gradWeight.add_(partialSums.sum(0));
}

void CpuKernels::runSweep(const Sweep& sweep, const Tensor& like) const {
  int64_t tokens = 0;
  for (const StateRun& run : std::span(sweep.runs, sweep.runCount)) tokens += run.length;
  // A short run's heads go to one thread, which then reads its state as one stream.
  const int64_t together = tokens < 4 * sweep.runCount && sweep.runCount >= 2 * at::get_num_threads() ? sweep.heads : 1;
  const int64_t tasks = sweep.runCount * sweep.heads / together;
  const int64_t work = tokens * sweep.heads * sweep.innerSize * sweep.outerSize;
  withRoutinesFor(like, [&](const auto& routines) {
    const auto run = [&](int64_t task) {
      for (int64_t i = task * together; i < (task + 1) * together; ++i)
        routines.sweep(sweep, sweep.runs[i / sweep.heads], i % sweep.heads);
    };
    forEachTask(tasks, run, divideUp(kStatePerThread * tasks, work));
  });
}

DeltaRuleResult CpuKernels::deltaRule(const DeltaRuleInputs& inputs, const Recurrence& plan, const CachePools* cache,
                                      bool savesResidual) const {
  if (!suitsSweeps(inputs.sizes)) return Kernels::deltaRule(inputs, plan, cache, savesResidual);
  return sweepDeltaRule([&](const Sweep& sweep) { runSweep(sweep, inputs.qkv); }, inputs, plan, cache, savesResidual);
}

DeltaRuleGradients CpuKernels::deltaRuleBackward(const Tensor& gradOutput, const DeltaRuleInputs& inputs,
                                                 const Tensor& residual, const Recurrence& plan) const {
  if (!suitsSweeps(inputs.sizes)) return Kernels::deltaRuleBackward(gradOutput, inputs, residual, plan);
  const auto sum = [&](const SweepSums& task) {
    withRoutinesFor(residual, [&](const auto& routines) {
      forEachRow(task.tokens, inputs.qkv.size(1), [&](int64_t token) { routines.sumSweeps(task, token); });
    });
  };
  return sweepDeltaRuleBackward([&](const Sweep& sweep) { runSweep(sweep, residual); }, sum, gradOutput, inputs,
                                residual, plan);
}

}  // namespace cohort::cpu
