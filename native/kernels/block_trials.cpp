// The self-check's cases for gates, DeltaNet, quantised weights and experts.
#include "native/kernels/trial.h"

namespace cohort::trials {
namespace {

void addDeltaNet(Trial& trial, DeltaNetSizes sizes, const Recurrence& plan, bool isCached, Results& results) {
  const int64_t tokens = plan.history.size(0), heads = sizes.valueHeads;
  const int64_t channels = 2 * sizes.keyHeads * sizes.keySize + heads * sizes.valueSize;
  const ConvolutionInputs raw{sizes,
                              trial.values({tokens, channels + 8}).narrow(1, 0, channels),
                              trial.values({kTaps, channels}, 0.5),
                              trial.values({tokens, 2 * heads}),
                              trial.values({heads, 1}),
                              trial.values({heads})};
  const std::array pools{trial.values({4, kHistory, channels}),
                         trial.floats({4, heads, sizes.keySize * sizes.valueSize})};
  const CachePools cache{pools, {}};
  const DeltaRuleInputs inputs = trial.kernels.convolve(raw, plan, isCached ? &cache : nullptr);
  const auto [output, residual] = trial.kernels.deltaRule(inputs, plan, isCached ? &cache : nullptr, true);
  results.insert(results.end(), {inputs.qkv, inputs.beta, inputs.logDecay, output, residual, pools[0], pools[1]});
  if (isCached) return;
  const DeltaRuleGradients grad = trial.kernels.deltaRuleBackward(trial.values(output.sizes()), inputs, residual, plan);
  const Tensor gradQkv = trial.values({tokens, channels + 8}), gradWeight = trial.floats({kTaps, channels});
  trial.kernels.convolveBackward(trial.values({tokens, channels}), raw, plan, gradQkv.narrow(1, 0, channels),
                                 gradWeight);
  results.insert(results.end(), {grad.qkv, grad.logBeta, grad.logDecay, gradQkv, gradWeight});
}

WeightMatrix weightOf(Trial& trial, WeightFormat format, int64_t rows, int64_t columns) {
  if (format == WeightFormat::Plain) return {trial.values({rows, columns}), {}, columns};
  const bool isNf4 = format == WeightFormat::Nf4;
  const Tensor codes = trial.integers({rows, isNf4 ? columns / 2 : columns}, 256).cpu();
  // FP8 has two codes for NaN.
  if (!isNf4) codes.masked_fill_(codes % 128 == 127, 1);
  return {codes.to(at::kByte).to(trial.device), trial.floats({rows, columns / (isNf4 ? 64 : 128)}), columns};
}

/// Routes of two choices each, which leave expert 1 idle and give expert 0 the most.
ExpertGroups groupsOf(Trial& trial, int64_t tokens, int64_t experts) {
  const Tensor second = trial.integers({tokens, 1}, experts - 2) + 2;
  return trial.kernels.groupByExpert(at::cat({at::zeros_like(second), second}, 1).to(at::kInt), experts);
}

}  // namespace

Results gates(Trial& trial) {
  Results results;
  for (const auto& [size, kind] : {std::pair{24, GateKind::Sigmoid}, {13, GateKind::Silu}, {8, GateKind::Silu}}) {
    const Tensor x = trial.values({5, 3, size}), all = trial.values({5, 7, size}, 2),
                 gradAll = trial.values({5, 7, size});
    const Tensor own = all.slice(1, 1, 6, 2);
    results.insert(
        results.end(),
        {trial.kernels.gate(x, own, kind),
         trial.kernels.gateBackward(trial.values(x.sizes()), x, own, kind, gradAll.slice(1, 1, 6, 2)), gradAll});
  }
  return results;
}

Results deltaNet(Trial& trial) {
  const auto node = [](int64_t start, int64_t length) {
    return AttentionSegment{{start, length}, {start, length}, true};
  };
  // A prompt with two branches, the first of which branches again, and a lone token.
  const AttentionLayout tree{{node(0, 10),
                              {{10, 6}, {0, 10}},
                              node(10, 1),
                              {{11, 3}, {10, 1}},
                              node(11, 2),
                              node(13, 1),
                              node(14, 2),
                              node(16, 1)}};
  // In place, then from that run's slot, from another's, from nothing, and with no state at all.
  const CachedRun runs[] = {{{0, 2}, 7, 1, 1}, {{2, 1}, 9, 1, 0}, {{3, 1}, 2, 2, 3}, {{4, 1}, 0, -1, -1}};
  Results results;
  for (const DeltaNetSizes sizes : {DeltaNetSizes{1, 2, 16, 24}, {1, 1, 128, 72}}) {
    addDeltaNet(trial, sizes, Recurrence::ofTrees(tree, trial.device), false, results);
    addDeltaNet(trial, sizes, Recurrence::ofCached(runs, trial.device), true, results);
  }
  return results;
}

Results quantized(Trial& trial) {
  Results results;
  for (const WeightFormat format : {WeightFormat::Nf4, WeightFormat::Fp8}) {
    const WeightMatrix w = weightOf(trial, format, 21, 640);
    results.push_back(trial.kernels.dequantize(w, trial.dtype));
    for (const int64_t rows : {1, 35, 70}) {
      results.push_back(
          trial.kernels.quantizedLinear(trial.values({rows, 640}), w, trial.values({21}), trial.values({rows, 21})));
    }
  }
  return results;
}

Results groupedGemm(Trial& trial) {
  const ExpertGroups groups = groupsOf(trial, 70, 4);
  const WeightMatrix w = weightOf(trial, WeightFormat::Plain, 4 * 24, 40);
  const Tensor x = trial.values({140, 40}), grad = trial.values({140, 24}), gradW = trial.floats({4 * 24, 40});
  trial.kernels.addGroupedWeightGradient(gradW, grad, x, groups);
  return {trial.kernels.groupedLinear(x, w, groups), trial.kernels.groupedInputGradient(grad, w, groups), gradW};
}

Results experts(Trial& trial) {
  Results results;
  for (const bool renormalizes : {false, true}) {
    // Whole numbers, so that many tie. The first token's routes are given.
    const Tensor routes = at::full({6, 3}, -1, at::dtype(at::kInt).device(trial.device));
    routes[0].copy_(at::tensor({40, 2, 7}));
    results.insert(results.end(),
                   {trial.kernels.route(trial.values({6, 70}, 2).round(), routes, renormalizes), routes});
  }
  ExpertGroups groups = groupsOf(trial, 35, 5);
  groups.isInGraph = true;
  results.insert(results.end(), {groups.pairs, groups.tokens, groups.rows, groups.ends, groupsOf(trial, 700, 3).rows});
  for (const auto& [format, inputs] :
       {std::pair{WeightFormat::Plain, 12}, {WeightFormat::Plain, 64}, {WeightFormat::Nf4, 64}}) {
    results.push_back(
        trial.kernels.groupedLinear(trial.values({70, inputs}), weightOf(trial, format, 5 * 18, inputs), groups));
  }
  results.push_back(
      trial.kernels.combineExperts(trial.values({70, 24}), groups, trial.floats({35, 2}), trial.values({35, 24})));
  results.push_back(trial.kernels.combineExperts(trial.values({70, 7}), groups, {}, {}));
  return results;
}

}  // namespace cohort::trials
