#include "native/kernels/self_check.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>

#include "native/memory/out_of_memory.h"

namespace cohort {
namespace {

using Results = std::vector<Tensor>;

/// One side of a comparison. Both sides generate the same random inputs.
class Trial {
 public:
  Trial(const Kernels& kernels, at::Device device, at::ScalarType dtype, at::ScalarType rounding)
      : kernels(kernels), device(device), dtype(dtype), rounding_(rounding) {}

  Tensor weights(at::IntArrayRef shape, double stddev = 1) {
    return (at::randn(shape, random_) * stddev).to(rounding_).to(dtype).to(device);
  }
  /// Activations, which on a CPU are always float32.
  Tensor values(at::IntArrayRef shape, double stddev = 1) { return weights(shape, stddev).to(heads().dtype); }
  Tensor floats(at::IntArrayRef shape) { return at::randn(shape, random_).to(device); }

  HeadFormat heads() const { return {device.is_cpu() ? at::kFloat : dtype, 64, 4, 2}; }
  std::shared_ptr<const Attention> plan(const AttentionLayout& layout) const {
    return kernels.planAttention(layout, heads());
  }

  const Kernels& kernels;
  const at::Device device;
  const at::ScalarType dtype;

 private:
  at::ScalarType rounding_;
  at::Generator random_ = at::detail::createCPUGenerator(7);
};

Results linear(Trial& trial) {
  Results results;
  for (const int64_t rows : {5, 300}) {
    const Tensor x = trial.values({rows, 72}), w = trial.weights({136, 72});
    const Tensor bias = trial.weights({136}), other = trial.values({rows, 136});
    results.push_back(trial.kernels.linear(x, w, bias, other));
    results.push_back(trial.kernels.linearInputGradient(other, w));
  }
  return results;
}

Results weightGradient(Trial& trial) {
  const Tensor x = trial.values({300, 72}), grad = trial.values({300, 136}), gradW = trial.floats({136, 72}) * 20;
  trial.kernels.addLinearWeightGradient(gradW, grad, x, trial.dtype);
  return {gradW};
}

Results norm(Trial& trial) {
  Results results;
  for (const auto& [rows, width] : {std::pair{530, 40}, {3, 4100}}) {
    const Tensor x = trial.values({rows, width}, 3), w = trial.weights({width}), grad = trial.values({rows, width});
    const Tensor gradW = trial.floats({width}), residual = rows == 3 ? trial.values({rows, width}) : Tensor();
    results.push_back(trial.kernels.rmsNorm(x, w, 0.5));
    results.push_back(trial.kernels.rmsNormBackward(grad, x, w, 0.5, gradW, residual));
    results.push_back(gradW);
  }
  return results;
}

Results dropout(Trial& trial) {
  const Tensor keys = toTensor(std::vector<int64_t>{0, 7, 0xfedcba98}, trial.device);
  return {trial.kernels.dropout(trial.values({3, 1001}), keys, {0x87654321, 0.3})};
}

Results rope(Trial& trial) {
  const Tensor angles = trial.floats({9, 32}), forward = trial.values({9, 7, 64}), backward = forward.clone();
  trial.kernels.applyRope(forward.narrow(1, 0, 5), angles.cos(), angles.sin(), false);
  trial.kernels.applyRope(backward.narrow(1, 0, 5), angles.cos(), angles.sin(), true);
  return {forward, backward};
}

Results swiglu(Trial& trial) {
  const Tensor gateUp = trial.values({7, 2 * 1100}, 2), grad = trial.values({7, 1100});
  return {trial.kernels.swiglu(gateUp), trial.kernels.swigluBackward(grad, gateUp)};
}

constexpr int32_t kPages = 50, kPageSize = 16;

/// A layout over pages that are out of order.
AttentionLayout paged(std::vector<AttentionSegment> segments) {
  AttentionLayout layout{std::move(segments), {}, kPageSize};
  for (int32_t page = 0; page * kPageSize < layout.segments.back().keys.end(); ++page) {
    layout.pages.push_back(page * 7 % kPages);
  }
  return layout;
}

Results attentionWith(Trial& trial, int64_t heads, int64_t keyHeads, int64_t size) {
  const int64_t allHeads = heads + 2 * keyHeads;
  const HeadFormat format{trial.heads().dtype, size, heads, keyHeads};
  // Two prefix trees, packed as in a training micro-batch. The first is three nodes deep.
  const AttentionLayout packed{{{{0, 140}, {0, 140}, true},
                                {{140, 151}, {0, 140}},
                                {{140, 1}, {140, 1}, true},
                                {{141, 130}, {141, 130}, true},
                                {{271, 20}, {141, 130}},
                                {{271, 3}, {271, 3}, true},
                                {{274, 17}, {274, 17}, true},
                                {{291, 2}, {291, 2}, true},
                                {{293, 7}, {291, 2}},
                                {{293, 7}, {293, 7}, true}}};
  const Tensor all = trial.values({300, allHeads, size}), grad = trial.values({300, heads, size});
  const auto split = [&](const Tensor& qkv) {
    return Qkv{qkv.narrow(1, 0, heads), qkv.narrow(1, heads, keyHeads), qkv.narrow(1, heads + keyHeads, keyHeads)};
  };
  // A vision tower's windowed attention.
  const AttentionLayout bidirectional{{{{0, 4}, {0, 4}}, {{4, 296}, {4, 296}}}};
  Results results;
  for (const AttentionLayout& layout : {packed, bidirectional}) {
    const auto plan = trial.kernels.planAttention(layout, format);
    const AttentionResult attended = plan->forward(split(all));
    const Qkv gradients = split(at::zeros_like(all));
    plan->backward(grad, split(all), attended, gradients);
    results.insert(results.end(), {attended.output, attended.logSumExp, gradients.q, gradients.k, gradients.v});
  }

  // A paged KV cache: a prefill that continues earlier keys, and decode steps with long keys, short keys and one row.
  const Tensor cache = trial.values({2 * keyHeads, kPages * kPageSize, size}).transpose(0, 1);
  const AttentionLayout cached[] = {
      paged({{{0, 3}, {0, 3}, true}, {{3, 2}, {16, 29}, true}}),
      paged({{{0, 3}, {0, 64}},
             {{0, 2}, {64, 32}},
             {{0, 1}, {96, 600}, true},
             {{1, 1}, {704, 1}, true},
             {{2, 1}, {720, 5}, true},
             {{3, 1}, {736, 20}, true}}),
      paged({{{0, 3}, {0, 32}}, {{0, 1}, {32, 40}, true}, {{1, 1}, {80, 2}, true}, {{2, 1}, {96, 17}, true}}),
      paged({{{0, 1}, {0, 13}, true}})};
  for (const AttentionLayout& layout : cached) {
    const Tensor q = trial.values({layout.queries(), allHeads, size}).narrow(1, 0, heads);
    const AttentionResult step = trial.kernels.planAttention(layout, format)
                                     ->forward({q, cache.narrow(1, 0, keyHeads), cache.narrow(1, keyHeads, keyHeads)});
    results.insert(results.end(), {step.output, step.logSumExp});
  }
  return results;
}

Results attention(Trial& trial) {
  Results results;
  for (const auto& [heads, keyHeads, size] : {std::tuple{6, 2, 64}, {4, 1, 128}, {2, 2, 80}}) {
    for (const Tensor& result : attentionWith(trial, heads, keyHeads, size)) results.push_back(result);
  }
  return results;
}

/// A small decode step, captured with one layout and input and replayed with others.
Results graphs(Trial& trial) {
  const AttentionLayout captured = paged({{{0, 1}, {0, 4}, true}, {{1, 1}, {16, 4}, true}, {{2, 1}, {32, 4}, true}});
  const AttentionLayout replayed =
      paged({{{0, 1}, {0, 500}, true}, {{1, 2}, {512, 64}}, {{1, 1}, {576, 2}, true}, {{2, 1}, {592, 20}, true}});
  const Tensor x = trial.values({3, 48}), next = trial.values({3, 48}), scale = trial.weights({48});
  const Tensor w = trial.weights({6 * 64, 48}, 0.1), bias = trial.weights({6 * 64}, 0.1);
  const Tensor keys = trial.values({2, 800, 64}).transpose(0, 1), values = trial.values({2, 800, 64}).transpose(0, 1);
  const Tensor slots = toTensor(std::vector{replayed.slotOf(499), replayed.slotOf(577), replayed.slotOf(611)},
                                trial.device),
               output = trial.values({3, 4, 64});
  const auto step = [&](const Attention& attention) {
    const Tensor heads = trial.kernels.linear(trial.kernels.rmsNorm(x, scale, 1e-6), w, bias, {}).view({3, 6, 64});
    values.index_copy_(0, slots, heads.narrow(1, 4, 2));
    output.copy_(attention.forward({heads.narrow(1, 0, 4), keys, values}).output);
  };

  const std::unique_ptr<GraphCapturer> graphCapturer = trial.kernels.graphCapturer(trial.heads());
  if (!graphCapturer) {
    x.copy_(next);
    step(*trial.plan(replayed));
    return {output};
  }
  const auto attention = graphCapturer->planDecode({3, 512, kPageSize});
  attention->update(captured);
  const GraphReplay replay = graphCapturer->capture([&] { step(*attention); });
  x.copy_(next);
  attention->update(replayed);
  replay();
  // Read while the graph still exists.
  return {output.cpu()};
}

Results logprob(Trial& trial) {
  const Tensor logits = trial.values({4, 5003}, 3), gradToken = trial.floats({4}), towardEntropy = trial.floats({4});
  const Tensor targets = toTensor(std::vector<int64_t>{0, 5002, 77, 1024}, trial.device);
  const TokenScores scores = trial.kernels.scoreTokens(logits, targets, 0.7);
  return {scores.logprob, scores.entropy, scores.logSumExp,
          trial.kernels.scoreTokensBackward(logits.clone(), targets, 0.7, scores, gradToken, {}),
          trial.kernels.scoreTokensBackward(logits.clone(), targets, 0.7, scores, gradToken, towardEntropy)};
}

Results sampling(Trial& trial) {
  std::vector<int32_t> seen;
  for (int32_t id = 0; id < 2003; id += 2) seen.push_back(id);
  const SamplingFilters filters[] = {
      {}, {.temperature = 0}, {.topK = 5}, {.topP = 0.4}, {.minP = 0.3}, {0, 0, 1, 0, 3}, {1.3, 40, 0.8, 0.01, 1.7}};
  std::vector<TokenRequest> requests;
  for (uint64_t row = 0; row < 28; ++row) {
    requests.push_back({filters[row % 7], (row + 1) * 0x9e3779b97f4a7c15, seen.data(), std::ssize(seen), seen.data(),
                        row < 14 ? 0 : 900});
  }
  std::vector<int32_t> tokens;
  std::vector<float> logprobs, entropies;
  for (const SampledToken& sampled : trial.kernels.sampleTokens(trial.values({28, 2003}, 2), requests)) {
    tokens.push_back(sampled.token), logprobs.push_back(sampled.logprob), entropies.push_back(sampled.entropy);
  }
  return {toTensor(tokens, at::kCPU), toTensor(logprobs, at::kCPU), toTensor(entropies, at::kCPU)};
}

Results adamw(Trial& trial) {
  const Tensor state = trial.floats({4, 5003});
  state[3].abs_();
  const Tensor squares = trial.kernels.sumOfSquares(state[1]);
  trial.kernels.adamw({state[0], state[1], state[2], state[3]},
                      {.learningRate = 0.1, .epsilon = 1e-3, .weightDecay = 0.3, .gradientScale = 0.5, .step = 3});
  return {squares, state[0], state[1], state[2], state[3]};
}

/// The largest absolute error, relative to the largest expected value. Integers and all-zero results must be exact.
double errorOf(const Tensor& actual, const Tensor& expected) {
  if (actual.sizes() != expected.sizes()) return INFINITY;
  const double gap = (actual.cpu().to(at::kDouble) - expected).abs().max().item<double>();
  if (gap == 0) return 0;
  return std::isnan(gap) || !expected.is_floating_point() ? INFINITY : gap / expected.abs().max().item<double>();
}

struct Case {
  const char* kernel;
  Results (*run)(Trial&);
  /// Whether its results are rounded to the activations' dtype.
  bool rounds = true;
};

constexpr Case kCases[] = {{"linear", linear},
                           {"weight-gradient", weightGradient},
                           {"norm", norm},
                           {"rotation", rope},
                           {"swiglu", swiglu},
                           {"dropout", dropout},
                           {"attention", attention},
                           {"logprob", logprob},
                           {"sampling", sampling, false},
                           {"adamw", adamw, false},
                           {"graphs", graphs}};

KernelCheck check(const Case& which, const Kernels& kernels, at::Device device, at::ScalarType dtype) {
  const Kernels portable;
  Trial tuned(kernels, device, dtype, dtype), baseline(portable, at::kCPU, at::kFloat, dtype);
  const Results actual = which.run(tuned), expected = which.run(baseline);
  double error = 0;
  for (size_t i = 0; i < expected.size(); ++i) error = std::max(error, errorOf(actual[i], expected[i]));
  const double allowed = which.rounds && dtype != at::kFloat ? 2e-2 : 1e-4;
  char detail[64];
  std::snprintf(detail, sizeof detail, "relative error %.1e, allowed %.0e", error, allowed);
  return {which.kernel, error <= allowed, detail};
}

}  // namespace

std::vector<KernelCheck> checkKernels(const Kernels& kernels, at::Device device, at::ScalarType dtype) {
  const at::NoTF32Guard fullPrecision;
  std::vector<KernelCheck> checks;
  for (const Case& which : kCases) {
    try {
      if (which.run == graphs && !kernels.graphCapturer(Trial(kernels, device, dtype, dtype).heads())) continue;
      checks.push_back(check(which, kernels, device, dtype));
    } catch (const std::exception& error) {
      // An OOM is not the kernel's fault, so it must not disable the kernel.
      if (isOutOfMemory(error)) throw;
      const std::string message = error.what();
      checks.push_back({which.kernel, false, message.substr(0, message.find('\n'))});
    }
  }
  return checks;
}

bool isKernelName(std::string_view name) {
  return std::ranges::any_of(kCases, [&](const Case& which) { return name == which.kernel; });
}

}  // namespace cohort
