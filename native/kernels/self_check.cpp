#include "native/kernels/self_check.h"

#include <algorithm>
#include <cmath>

#include "native/kernels/trial.h"
#include "native/memory/out_of_memory.h"

namespace cohort {
namespace {

using namespace trials;

Results linear(Trial& trial) {
  Results results;
  for (const auto& [rows, outputs, inputs] :
       {std::tuple{5, 136, 72}, {300, 136, 72}, {5, 48, 2624}, {27, 32, 192}, {27, 320, 1024}}) {
    const Tensor x = trial.values({rows, inputs}), w = trial.values({outputs, inputs}, 1 / std::sqrt(inputs));
    const Tensor bias = trial.values({outputs}), other = trial.values({rows, outputs});
    results.push_back(trial.kernels.linear(x, w, bias, other));
    results.push_back(trial.kernels.linearOnto(x, w, {}, other.clone()));
    results.push_back(trial.kernels.linearInputGradient(other, w));
  }
  return results;
}

Results lowRank(Trial& trial) {
  const Span modules[] = {{0, 72}, {136, 24}};
  const Tensor output = trial.values({21, 168});
  trial.kernels.addLowRank(output, trial.values({21, 2 * 20}), trial.values({96, 20}), modules, 0.3);
  return {output};
}

Results weightGradient(Trial& trial) {
  const Tensor x = trial.values({300, 72}), grad = trial.values({300, 136}), gradW = trial.floats({136, 72}) * 20;
  trial.kernels.addLinearWeightGradient(gradW, grad, x);
  return {gradW};
}

Results norm(Trial& trial) {
  Results results;
  for (const auto& [rows, width] : {std::pair{530, 40}, {3, 4101}, {3, 2048}}) {
    const Tensor x = trial.values({rows, width}, 3), w = trial.values({width}), grad = trial.values({rows, width});
    const Tensor gradW = trial.floats({width}), residual = rows == 3 ? trial.values({rows, width}) : Tensor();
    const RmsNormSettings settings{0.5, width == 2048};
    results.push_back(trial.kernels.rmsNorm(x, w, settings));
    results.push_back(trial.kernels.rmsNormBackward(grad, x, w, settings, gradW, residual));
    results.push_back(gradW);
  }
  return results;
}

Results dropout(Trial& trial) {
  const Tensor keys = toTensor(std::vector<int64_t>{0, 7, 0xfedcba98}, trial.device);
  const auto dropped = [&](int64_t width) {
    return trial.kernels.dropout(trial.values({3, width}), keys, {0x87654321, 0.3});
  };
  return {dropped(1001), dropped(1000)};
}

constexpr int64_t kPageSize = 16, kPages = 47;

Tensor pool(Trial& trial, const HeadFormat& heads) {
  return trial.values({heads.keyHeads, kPages * kPageSize, heads.size}).transpose(0, 1);
}

Results transformHeads(Trial& trial) {
  Results results;
  for (const auto& [size, turned, hasNorms] :
       {std::tuple{128, 64, true}, {12, 6, true}, {80, 40, false}, {256, 32, true}, {16, 2, true}}) {
    // As in Qwen3.5, partial RoPE comes with gates and zero-centred norms.
    const bool isPartial = 2 * turned < size;
    const Tensor angles = trial.floats({9, turned}), heads = trial.values({9, 7 + 3 * isPartial, size}),
                 grad = trial.values(heads.sizes());
    const std::array pools{pool(trial, trial.heads(size, 3, 2)), pool(trial, trial.heads(size, 3, 2))};
    const CachePools cache{pools, toTensor(std::vector<int64_t>{3, 700, 5, 6, 7, 100, 0, 33, 34}, trial.device)};
    const Tensor gradQueryNorm = trial.floats({size}), gradKeyNorm = trial.floats({size});
    HeadTransform transform{3, 2, angles.cos(), angles.sin()};
    transform.hasGates = isPartial;
    if (hasNorms) {
      transform.queryNorm = trial.values({size}), transform.keyNorm = trial.values({size}),
      transform.norm = {0.5, isPartial};
      transform.unnormedQueries = trial.values({9, 3, size}), transform.unnormedKeys = trial.values({9, 2, size});
    }
    trial.kernels.transformHeads(heads, transform, &cache);
    trial.kernels.transformHeadsBackward(grad, transform, gradQueryNorm, gradKeyNorm);
    results.insert(results.end(), {heads, pools[0], pools[1], grad, gradQueryNorm, gradKeyNorm});
  }
  return results;
}

Results swiglu(Trial& trial) {
  Results results;
  for (const int64_t width : {1101, 2200}) {
    const Tensor gateUp = trial.values({3, 2 * width}, 2), grad = trial.values({3, width});
    results.insert(results.end(), {trial.kernels.swiglu(gateUp), trial.kernels.swigluBackward(grad, gateUp)});
  }
  return results;
}

/// Gives the segments' keys, of which only the lengths are read, pages in a scattered order.
AttentionLayout paged(std::vector<AttentionSegment> segments) {
  AttentionLayout layout{std::move(segments), {}, kPageSize};
  for (AttentionSegment& segment : layout.segments) {
    segment.keys.start = std::ssize(layout.pages) * kPageSize;
    while (std::ssize(layout.pages) * kPageSize < segment.keys.end()) {
      layout.pages.push_back((5 * layout.pages.size() + 3) % kPages);
    }
  }
  return layout;
}

/// Two rows with a prefix that is worth sharing, and a row that is long enough for its keys to be split.
AttentionLayout decodeStep() {
  return paged({{{0, 2}, {0, 64}}, {{0, 1}, {0, 1}, true}, {{1, 1}, {0, 19}, true}, {{2, 1}, {0, 200}, true}});
}

/// The same, and a chunk of a prefill.
AttentionLayout mixedStep() {
  std::vector<AttentionSegment> segments = decodeStep().segments;
  segments.push_back({{3, 20}, {0, 27}, true});
  return paged(segments);
}

void attendPages(Trial& trial, const HeadFormat& heads, const AttentionLayout& layout, Results& results) {
  const Tensor q = trial.values({layout.queries(), heads.heads + 1, heads.size}, 2).narrow(1, 0, heads.heads);
  const auto [output, logSumExp] =
      trial.kernels.planAttention(layout, heads)->forward({q, pool(trial, heads), pool(trial, heads)});
  results.insert(results.end(), {output, logSumExp});
}

void attendAndBackward(Trial& trial, const HeadFormat& heads, const AttentionLayout& layout, Results& results) {
  const Tensor all = trial.values({layout.queries(), heads.heads + 2 * heads.keyHeads, heads.size});
  const Tensor grad = trial.values({layout.queries(), heads.heads, heads.size});
  const auto split = [&](const Tensor& qkv) { return HeadTransform{heads.heads, heads.keyHeads, {}, {}}.split(qkv); };
  const auto plan = trial.kernels.planAttention(layout, heads);
  const AttentionResult attended = plan->forward(split(all));
  const Qkv gradients = split(at::ones_like(all));
  plan->backward(grad, split(all), attended, gradients);
  results.insert(results.end(), {attended.output, attended.logSumExp, gradients.q, gradients.k, gradients.v});
}

Results attendTrees(Trial& trial, std::initializer_list<HeadFormat> formats) {
  const auto node = [](int64_t start, int64_t length) {
    return AttentionSegment{{start, length}, {start, length}, true};
  };
  // Two prompts with their completions, as in a training micro-batch. One completion branches again.
  const AttentionLayout tree{{node(0, 140),
                              {{140, 151}, {0, 140}},
                              node(140, 1),
                              node(141, 130),
                              {{271, 20}, {141, 130}},
                              node(271, 11),
                              node(282, 9),
                              node(291, 2),
                              {{293, 7}, {291, 2}},
                              node(293, 7)}};
  // A vision tower's windows.
  const AttentionLayout windows{{{{0, 4}, {0, 4}}, {{4, 296}, {4, 296}}}};
  Results results;
  for (const HeadFormat& heads : formats) {
    for (const AttentionLayout& layout : {tree, windows}) attendAndBackward(trial, heads, layout, results);
  }
  return results;
}

/// The head sizes of our own CUDA kernels.
Results treeAttention(Trial& trial) { return attendTrees(trial, {trial.heads(64, 4, 2), trial.heads(128, 4, 1)}); }

Results attention(Trial& trial) {
  Results results = attendTrees(trial, {trial.heads(80, 2, 2), trial.heads(32, 6, 2)});
  // No CUDA kernel reads pages in place for a prefill at this head size, so they are gathered.
  attendPages(trial, trial.heads(80, 6, 2), mixedStep(), results);
  return results;
}

/// The head sizes of FlashInfer's kernels.
Results pagedAttention(Trial& trial) {
  Results results;
  for (const HeadFormat& heads : {trial.heads(64, 7, 1), trial.heads(128, 4, 2), trial.heads(256, 3, 1)}) {
    attendPages(trial, heads, mixedStep(), results);
  }
  return results;
}

Results decodeAttention(Trial& trial) {
  Results results;
  for (const HeadFormat& heads : {trial.heads(64, 9, 1), trial.heads(128, 4, 2), trial.heads(256, 3, 1)}) {
    attendPages(trial, heads, decodeStep(), results);
  }
  return results;
}

Results plainDecodeAttention(Trial& trial) {
  Results results;
  attendPages(trial, trial.heads(40, 4, 2), decodeStep(), results);
  return results;
}

HeadFormat graphHeads(const Trial& trial) { return trial.heads(64, 2, 1); }

/// A small decode step, captured with one layout, input and KV cache, and replayed with others.
Results graphs(Trial& trial) {
  const HeadFormat heads = graphHeads(trial);
  const AttentionLayout captured = paged({{{0, 1}, {0, 1}, true}, {{1, 1}, {0, 2}, true}, {{2, 1}, {0, 3}, true}});
  const AttentionLayout replayed = decodeStep();
  const Tensor x = trial.values({3, 64}), next = trial.values({3, 64}), scale = trial.values({64});
  const Tensor w = trial.values({4 * 64, 64}, 0.1), bias = trial.values({4 * 64}, 0.1),
               output = trial.values({3, 2, 64});
  const std::array before{pool(trial, heads), pool(trial, heads)}, after{pool(trial, heads), pool(trial, heads)};
  std::vector<int64_t> lastSlots;
  replayed.forEachLeaf([&](const auto& chain) { lastSlots.push_back(replayed.slotOf(chain.back().keys.end() - 1)); });
  const Tensor slots = toTensor(lastSlots, trial.device), locations = toTensor(locationsOf(before), trial.device);
  const auto step = [&](const Attention& attention, const CachePools& cache) {
    const Tensor fresh = trial.kernels.linear(trial.kernels.rmsNorm(x, scale, {1e-6}), w, bias, {}).view({3, 4, 64});
    trial.kernels.transformHeads(fresh, {2, 1, {}, {}}, &cache);
    output.copy_(attention.forwardCached(fresh.narrow(1, 0, 2), cache).output);
  };

  const std::unique_ptr<GraphCapturer> graphCapturer = trial.kernels.graphCapturer(heads);
  if (!graphCapturer) {
    x.copy_(next);
    step(*trial.kernels.planAttention(replayed, heads), {after, slots});
    return {output, after[0], after[1]};
  }
  const auto attention = graphCapturer->planDecode({3, 256, kPageSize});
  attention->update(captured);
  const GraphReplay replay = graphCapturer->capture([&] { step(*attention, {before, slots, locations}); });
  upload(locationsOf(after), locations);
  x.copy_(next);
  attention->update(replayed);
  replay();
  // Read while the graph still exists.
  return {output.cpu(), after[0], after[1]};
}

Results logprob(Trial& trial) {
  Results results;
  for (const int64_t vocabulary : {5003, 9000}) {
    const Tensor logits = trial.values({4, vocabulary}, 3), gradToken = trial.floats({4}),
                 towardEntropy = trial.floats({4});
    const Tensor targets = toTensor(std::vector<int64_t>{0, vocabulary - 1, 77, 1024}, trial.device);
    const TokenScores scores = trial.kernels.scoreTokens(logits, targets, 0.7);
    results.insert(results.end(),
                   {scores.logprob, scores.entropy, scores.logSumExp,
                    trial.kernels.scoreTokensBackward(logits.clone(), targets, 0.7, scores, gradToken, {}),
                    trial.kernels.scoreTokensBackward(logits.clone(), targets, 0.7, scores, gradToken, towardEntropy)});
  }
  return results;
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
  for (const int64_t vocabulary : {2003, 2008}) {
    for (const SampledToken& sampled : trial.kernels.sampleTokens(trial.values({28, vocabulary}, 2), requests)) {
      tokens.push_back(sampled.token), logprobs.push_back(sampled.logprob), entropies.push_back(sampled.entropy);
    }
  }
  return {toTensor(tokens, at::kCPU), toTensor(logprobs, at::kCPU), toTensor(entropies, at::kCPU)};
}

Results adamw(Trial& trial) {
  Results results;
  for (const int64_t count : {5003, 5000}) {
    const Tensor state = trial.floats({4, count});
    state[3].abs_();
    const Tensor squares = trial.kernels.sumOfSquares(state[1]);
    trial.kernels.adamw({state[0], state[1], state[2], state[3]},
                        {.learningRate = 0.1, .epsilon = 1e-3, .weightDecay = 0.3, .gradientScale = 0.5, .step = 3});
    results.insert(results.end(), {squares, state[0], state[1], state[2], state[3]});
  }
  return results;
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
                           {"low-rank", lowRank},
                           {"weight-gradient", weightGradient},
                           {"norm", norm},
                           {"rotation", transformHeads},
                           {"swiglu", swiglu},
                           {"gate", gates},
                           {"delta-net", deltaNet},
                           {"quantized", quantized},
                           {"grouped-gemm", groupedGemm},
                           {"experts", experts},
                           {"dropout", dropout},
                           {"attention", attention},
                           {"tree-attention", treeAttention},
                           {"paged-attention", pagedAttention},
                           {"plain-decode-attention", plainDecodeAttention},
                           {"decode-attention", decodeAttention},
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

std::vector<KernelCheck> checkKernels(const Kernels& kernels, at::Device device, at::ScalarType dtype,
                                      const std::function<void(const KernelCheck&)>& onFailure) {
  const at::NoTF32Guard fullPrecision;
  std::vector<KernelCheck> checks;
  for (const Case& which : kCases) {
    try {
      if (which.run == graphs && !kernels.graphCapturer(graphHeads(Trial(kernels, device, dtype, dtype)))) continue;
      checks.push_back(check(which, kernels, device, dtype));
    } catch (const std::exception& error) {
      // An OOM is not the kernel's fault, so it must not disable the kernel.
      if (isOutOfMemory(error)) throw;
      const std::string message = error.what();
      checks.push_back({which.kernel, false, message.substr(0, message.find('\n'))});
    }
    if (!checks.back().passed && onFailure) onFailure(checks.back());
  }
  return checks;
}

bool isKernelName(std::string_view name) {
  return std::ranges::any_of(kCases, [&](const Case& which) { return name == which.kernel; });
}

}  // namespace cohort
