// Benchmarks of the kernels that only some models use, at the sizes of Qwen3.5-0.8B and Qwen3-30B-A3B.
#include <numeric>

#include "bench/native/bench.h"
#include "native/loss/prefix_tree.h"

namespace cohort::bench {
namespace {

void measureDeltaRule(Bench& bench) {
  constexpr int64_t kPrompt = 512, kOwn = 256, kTokens = kPrompt + 8 * kOwn, kHeads = 16, kSize = 128;
  std::vector<int64_t> parents(kTokens);
  std::iota(parents.begin(), parents.end(), -1);
  for (int64_t first = kPrompt; first < kTokens; first += kOwn) parents[first] = kPrompt - 1;
  const Recurrence plan = Recurrence::ofTrees(treeLayoutOf(parents), bench.placement.device);
  const ConvolutionInputs raw{{kHeads, kHeads, kSize, kSize},
                              bench.values({kTokens, 3 * kHeads * kSize}),
                              bench.weights({kTaps, 3 * kHeads * kSize}),
                              bench.values({kTokens, 2 * kHeads}),
                              bench.weights({kHeads}),
                              bench.weights({kHeads})};
  const DeltaRuleInputs inputs = bench.tuned->convolve(raw, plan, nullptr);
  const Tensor grad = bench.values({kTokens, kHeads, kSize});
  const Tensor residual = bench.tuned->deltaRule(inputs, plan, nullptr, true).residual;
  // Two reads of the state and one update.
  const double forward = 6.0 * grad.numel() * kSize;
  bench.compare("delta rule, forward, 512 + 8 x 256", {forward},
                [&](const Kernels& kernels) { kernels.deltaRule(inputs, plan, nullptr, true); });
  bench.compare("delta rule, backward, 512 + 8 x 256", {2 * forward},
                [&](const Kernels& kernels) { kernels.deltaRuleBackward(grad, inputs, residual, plan); });
}

void measureExperts(Bench& bench) {
  constexpr int64_t kExperts = 128, kPerToken = 8, kWidth = 2048, kOutputs = 768;
  const WeightMatrix w{bench.weights({kExperts * kOutputs, kWidth}), {}, kWidth};
  for (const int64_t tokens : {16, 1152}) {
    const Tensor routes =
        bench.random({tokens, kExperts}, at::kFloat).argsort(int64_t{1}).narrow(1, 0, kPerToken).to(at::kInt);
    const ExpertGroups groups = bench.tuned->groupByExpert(routes, kExperts);
    const Tensor x = bench.values({routes.numel(), kWidth});
    const double used = std::ranges::count_if(groups.spans(), [](Span rows) { return rows.length > 0; });
    bench.compare(c10::str("grouped GEMM, ", tokens, " tokens"),
                  {2.0 * x.numel() * kOutputs, used / kExperts * w.values.nbytes()},
                  [&](const Kernels& kernels) { kernels.groupedLinear(x, w, groups); });
  }
}

void measureNf4(Bench& bench) {
  constexpr int64_t kWidth = 2048, kOutputs = 16384;
  const Tensor codes = at::randint(256, {kOutputs, kWidth / 2}, at::device(bench.placement.device).dtype(at::kByte));
  const WeightMatrix w{codes, bench.random({kOutputs, kWidth / kNf4Block}, at::kFloat), kWidth};
  for (const int64_t rows : {1, 16, 128}) {
    const Tensor x = bench.values({rows, kWidth});
    bench.compare(c10::str("NF4 GEMM, ", rows, rows == 1 ? " row" : " rows"),
                  {2.0 * x.numel() * kOutputs, static_cast<double>(codes.nbytes() + w.scales.nbytes())},
                  [&](const Kernels& kernels) { kernels.quantizedLinear(x, w, {}, {}); });
  }
}

}  // namespace

void measureBlocks(Bench& bench) {
  measureDeltaRule(bench);
  measureExperts(bench);
  measureNf4(bench);
}

}  // namespace cohort::bench
