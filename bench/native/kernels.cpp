// Benchmarks of single kernels, at the sizes of a real step.
#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/autograd.h>

#include "bench/native/bench.h"

namespace cohort::bench {
namespace {

constexpr int64_t kPrompt = 128, kGroup = 8, kLargeVocabulary = 151936;

/// How many copies of a tensor it takes to exceed the caches.
int64_t copiesOf(int64_t bytes) { return std::max<int64_t>(1, kUncachedBytes / bytes); }

/// libtorch's fused attention, on [rows, heads, tokens, d]. It has no shared keys: each row needs its own copy.
Tensor fusedAttention(const Tensor& q, const Tensor& k, const Tensor& v, bool causal, const Tensor& mask = {}) {
  return at::scaled_dot_product_attention(q, k, v, mask.defined() ? std::optional(mask) : std::nullopt, 0, causal,
                                          std::nullopt, /*enable_gqa=*/true);
}

void measureDecodeAttention(Bench& bench) {
  const AttentionSpec& spec = attentionOf(bench.spec.layers);
  constexpr int64_t kRows = 16, kOwn = 256, kGroupKeys = kPrompt + kGroup * kOwn, kKeys = kRows / kGroup * kGroupKeys;
  AttentionLayout layout{.segments = {}, .pageSize = 16};
  for (int64_t row = 0; row < kRows; ++row) {
    const int64_t first = row / kGroup * kGroupKeys;
    if (row % kGroup == 0) layout.segments.push_back({{row, kGroup}, {first, kPrompt}});
    layout.segments.push_back({{row, 1}, {first + kPrompt + row % kGroup * kOwn, kOwn}, true});
  }
  layout.pages = toVector<int32_t>(at::randperm(kKeys / layout.pageSize));
  const Tensor q = bench.values({kRows, spec.heads, spec.headSize});
  const int64_t layers = copiesOf(2 * kKeys * spec.keyHeads * spec.headSize * q.element_size());
  const Tensor cache = bench.values({layers, 2, spec.keyHeads, kKeys, spec.headSize}).transpose(2, 3);
  const Work work{4.0 * layers * q.numel() * (kPrompt + kOwn), static_cast<double>(cache.nbytes())};
  const Tensor copies = bench.values({layers, 2, kRows, spec.keyHeads, kPrompt + kOwn, spec.headSize});
  const auto ours = [&](const Kernels& kernels) {
    const auto attention = kernels.planAttention(layout, headFormatOf(bench.spec.layers, q.scalar_type()));
    for (int64_t layer = 0; layer < layers; ++layer) attention->forward({q, cache[layer][0], cache[layer][1]});
  };
  bench.compare("attention, decode, 16 rows, 128 + 256 keys", work, ours, [&] {
    for (const Tensor& layer : copies.unbind()) fusedAttention(q.unsqueeze(2), layer[0], layer[1], false);
  });
}

void measureTrainingAttention(Bench& bench) {
  const AttentionSpec& spec = attentionOf(bench.spec.layers);
  constexpr int64_t kShared = 512, kOwn = 256, kTokens = kShared + kGroup * kOwn;
  AttentionLayout layout{{{{0, kShared}, {0, kShared}, true}, {{kShared, kGroup * kOwn}, {0, kShared}}}};
  for (int64_t at = kShared; at < kTokens; at += kOwn) layout.segments.push_back({{at, kOwn}, {at, kOwn}, true});
  const auto heads = [&](const Tensor& all) {
    const auto parts = all.split_with_sizes({spec.heads, spec.keyHeads, spec.keyHeads}, 1);
    return Qkv{parts[0], parts[1], parts[2]};
  };
  const Tensor all = bench.values({kTokens, spec.heads + 2 * spec.keyHeads, spec.headSize});
  const Tensor grad = bench.values({kTokens, spec.heads, spec.headSize});
  const Qkv inputs = heads(all), gradients = heads(at::zeros_like(all));
  const HeadFormat format = headFormatOf(bench.spec.layers, all.scalar_type());
  const double pairs = kShared * kShared / 2 + kGroup * kOwn * (kShared + kOwn / 2);
  const double oneGemm = 2 * pairs * spec.heads * spec.headSize;
  const auto leaf = [&](int64_t rows, int64_t count, int64_t tokens) {
    return bench.values({rows, count, tokens, spec.headSize}).clone().requires_grad_();
  };
  const std::vector<Tensor> leaves{leaf(1, spec.heads, kShared),
                                   leaf(1, spec.keyHeads, kShared),
                                   leaf(1, spec.keyHeads, kShared),
                                   leaf(kGroup, spec.heads, kOwn),
                                   leaf(kGroup, spec.keyHeads, kShared + kOwn),
                                   leaf(kGroup, spec.keyHeads, kShared + kOwn)};
  const Tensor mask = at::ones({kOwn, kShared + kOwn}, all.options().dtype(at::kBool)).tril(kShared);
  const auto fused = [&] {
    const at::AutoGradMode record(true);
    return std::vector{fusedAttention(leaves[0], leaves[1], leaves[2], true),
                       fusedAttention(leaves[3], leaves[4], leaves[5], false, mask)};
  };
  bench.compare(
      "attention, forward, 512 + 8 x 256", {2 * oneGemm},
      [&](const Kernels& kernels) { kernels.planAttention(layout, format)->forward(inputs); }, fused);
  const std::vector<Tensor> outputs = fused();
  const AttentionResult attended = bench.tuned->planAttention(layout, format)->forward(inputs);
  bench.compare(
      "attention, backward, 512 + 8 x 256", {5 * oneGemm},
      [&](const Kernels& kernels) {
        kernels.planAttention(layout, format)->backward(grad, inputs, attended, gradients);
      },
      [&] { torch::autograd::grad(outputs, leaves, {leaves[0].detach(), leaves[3].detach()}, /*retain_graph=*/true); });
}

void measureVocabulary(Bench& bench) {
  constexpr int64_t kSlice = 220, kRows = 16;
  const int64_t width = bench.spec.width;
  const Tensor hidden = bench.values({kSlice, width}), head = bench.weights({kLargeVocabulary, width}) * 0.1;
  const Tensor targets = at::randint(kLargeVocabulary, {kSlice}, hidden.options().dtype(at::kLong));
  const Tensor grad = bench.random({kSlice}, at::kFloat), gradHead = bench.random(head.sizes(), at::kFloat);
  const double oneGemm = 2.0 * kSlice * head.numel();
  bench.compare("log-probs of a slice, forward", {oneGemm},
                [&](const Kernels& kernels) { kernels.scoreTokens(kernels.linear(hidden, head, {}, {}), targets, 1); });
  bench.compare("log-probs of a slice, forward and backward", {3 * oneGemm}, [&](const Kernels& kernels) {
    const Tensor logits = kernels.linear(hidden, head, {}, {});
    const TokenScores scores = kernels.scoreTokens(logits, targets, 1);
    const Tensor gradLogits = kernels.scoreTokensBackward(logits, targets, 1, scores, grad, {});
    kernels.addLinearWeightGradient(gradHead, gradLogits, hidden);
    kernels.linearInputGradient(gradLogits, head);
  });

  const Tensor logits = bench.values({kRows, kLargeVocabulary}) * 3;
  for (const bool filters : {false, true}) {
    std::vector<TokenRequest> requests;
    for (uint64_t row = 0; row < kRows; ++row) requests.push_back({{1, filters ? 50 : 0, filters ? 0.9f : 1}, row});
    bench.compare(
        filters ? "sampler, with top-k and top-p" : "sampler, 16 x 151,936", {0, static_cast<double>(logits.nbytes())},
        [&](const Kernels& kernels) { kernels.sampleTokens(logits, requests); },
        [&] {
          const Tensor probs = (filters ? std::get<0>(logits.topk(50)) : logits).softmax(-1, at::kFloat);
          at::multinomial(filters ? probs * (probs.cumsum(-1) - probs < 0.9) : probs, 1).cpu();
        });
  }
}

}  // namespace

void measureGemms(Bench& bench) {
  const int64_t depth = bench.spec.width, outputs = 2 * std::get<MlpSpec>(bench.spec.layers[0].feedForward).width;
  const Tensor w = bench.weights({outputs, depth});
  const Tensor all = bench.weights({copiesOf(w.nbytes()), outputs, depth});
  for (const int64_t rows : {1, 8, 16, 64}) {
    const Tensor x = bench.values({rows, depth});
    const Work work{2.0 * rows * all.numel(), static_cast<double>(all.nbytes())};
    bench.compare(c10::str("small-M GEMM, ", rows, rows == 1 ? " row" : " rows"), work, [&](const Kernels& kernels) {
      for (const Tensor& one : all.unbind()) kernels.linear(x, one, {}, {});
    });
  }

  const int64_t tokens = bench.placement.device.is_cpu() ? 1152 : 8192;
  const Tensor x = bench.values({tokens, depth}), grad = bench.values({tokens, outputs});
  const Tensor gradW = bench.random(w.sizes(), at::kFloat);
  const Work work{2.0 * tokens * w.numel()};
  bench.compare("large GEMM, forward", work, [&](const Kernels& kernels) { kernels.linear(x, w, {}, {}); });
  bench.compare("large GEMM, input gradient", work,
                [&](const Kernels& kernels) { kernels.linearInputGradient(grad, w); });
  bench.compare("large GEMM, weight gradient", work,
                [&](const Kernels& kernels) { kernels.addLinearWeightGradient(gradW, grad, x); });
}

void measureAttention(Bench& bench) {
  measureDecodeAttention(bench);
  measureTrainingAttention(bench);
}

void measureRowKernels(Bench& bench) {
  measureVocabulary(bench);

  const int64_t width = bench.spec.width;
  const Tensor x = bench.values({kUncachedBytes / 8 / width, width}), grad = x.flip(0), w = bench.weights({width});
  const Tensor gradW = bench.random({width}, at::kFloat);
  bench.compare(
      "norm, forward", {0, 2.0 * x.nbytes(), true}, [&](const Kernels& kernels) { kernels.rmsNorm(x, w, {1e-6}); },
      [&] { at::rms_norm(x, {width}, w.to(x.scalar_type()), 1e-6); });
  bench.compare("norm, backward", {0, 3.0 * x.nbytes(), true},
                [&](const Kernels& kernels) { kernels.rmsNormBackward(grad, x, w, {1e-6}, gradW, {}); });

  const Tensor state = bench.random({4, kUncachedBytes / 16}, at::kFloat).abs_();
  bench.compare(
      "AdamW", {0, 2.0 * state.nbytes(), true},
      [&](const Kernels& kernels) { kernels.adamw({state[0], state[1], state[2], state[3]}, {.learningRate = 1e-6}); },
      [&] {
        const Tensor step = at::ones({}, state.options());
        at::_fused_adamw_({state[0]}, {state[1]}, {state[2]}, {state[3]}, {}, {step}, 1e-6, 0.9, 0.999, 0, 1e-8, false,
                          false);
        state[1].zero_();
      });
}

}  // namespace cohort::bench
