// Compares every tuned kernel with its portable version, on every instruction set that this processor supports.
#include <numeric>
#include <random>

#include "native/kernels/cpu/cpu_kernels.h"
#include "native/loss/prefix_tree.h"
#include "test/native/check.h"

namespace cohort::test {
namespace {

const Kernels plain;

void forEachTuned(const std::function<void(const Kernels&)>& body) {
  for (const cpu::Routines* routines : cpu::supportedRoutines()) {
    const cpu::CpuKernels tuned(*routines, cpu::GemmBackend::Blas);
    const Context context(tuned.describe());
    body(tuned);
  }
}

TEST("small-M GEMMs match for ragged sizes") {
  forEachTuned([](const Kernels& tuned) {
    for (const int64_t rows : {1, 3, 16, 17, 40, 64, 83, 256}) {
      for (const auto& [outputs, depth] : {std::pair{1, 1}, {7, 33}, {48, 16}, {1003, 130}}) {
        const Context context(rows, " x ", depth, " -> ", outputs);
        const Tensor x = at::randn({rows, depth}), w = at::randn({outputs, depth});
        const Tensor bias = at::randn({outputs}), residual = at::randn({rows, outputs});
        checkClose(tuned.linear(x, w, {}, {}), plain.linear(x, w, {}, {}));
        checkClose(tuned.linear(x, w, bias, residual), plain.linear(x, w, bias, residual));
      }
    }
  });
}

TEST("a GEMM that is added to some columns leaves the others alone") {
  forEachTuned([](const Kernels& tuned) {
    for (const int64_t rows : {1, 17, 256, 257}) {
      const Tensor x = at::randn({rows, 3}), w = at::randn({53, 3}), actual = at::randn({rows, 70}),
                   expected = actual.clone();
      tuned.addLinear(actual.narrow(1, 5, 53), x, w);
      plain.addLinear(expected.narrow(1, 5, 53), x, w);
      checkClose(actual, expected);
    }
  });
}

TEST("dropout matches, drops its share, and has masks that are independent between tokens and salts") {
  const Tensor x = at::ones({200, 1003}), keys = at::randint(int64_t{1} << 32, {200}, at::kLong);
  const Tensor first = plain.dropout(x, keys, {1, 0.25}), second = plain.dropout(x, keys, {2, 0.25});
  forEachTuned([&](const Kernels& tuned) { checkClose(tuned.dropout(x, keys, {1, 0.25}), first); });
  const auto isNear = [](const Tensor& values, double mean) {
    return std::abs(values.to(at::kFloat).mean().item<double>() - mean) < 0.005;
  };
  EXPECT(isNear(first == 0, 0.25) && isNear(first, 1));
  EXPECT(isNear((first == 0) & (second == 0), 0.0625) && isNear((first == 0) & (first.roll(1, 0) == 0), 0.0625));
}

TEST("small-M GEMMs upcast bf16 weights exactly") {
  forEachTuned([](const Kernels& tuned) {
    for (const int64_t rows : {1, 16, 64, 83}) {
      const Tensor x = at::randn({rows, 77}), w = at::randn({1003, 77}, at::kBFloat16),
                   bias = at::randn({1003}, at::kBFloat16);
      EXPECT(at::equal(tuned.linear(x, w, bias, {}), tuned.linear(x, w.to(at::kFloat), bias.to(at::kFloat), {})));
      checkClose(tuned.linear(x, w, bias, {}), plain.linear(x, w, bias, {}), 1e-2);
    }
  });
}

TEST("a row of a small-M GEMM does not depend on the rest of the batch") {
  forEachTuned([](const Kernels& tuned) {
    const Tensor x = at::randn({70, 100}), w = at::randn({50, 100});
    EXPECT(at::equal(tuned.linear(x, w, {}, {})[37], tuned.linear(x.narrow(0, 37, 1), w, {}, {})[0]));
  });
}

TEST("large GEMMs through oneDNN match") {
  if (!at::hasMKLDNN()) return;
  for (const cpu::Routines* routines : cpu::supportedRoutines()) {
    const cpu::CpuKernels tuned(*routines, cpu::GemmBackend::OneDnn);
    for (const auto& [rows, outputs, depth] : {std::tuple{301, 1700, 45}, {1, 5, 3}, {300, 1, 1}}) {
      const Context context(tuned.describe(), " ", rows, " x ", depth, " -> ", outputs);
      const Tensor x = at::randn({rows, depth}), w = at::randn({outputs, depth});
      const Tensor bias = at::randn({outputs}), grad = at::randn({rows, outputs});
      checkClose(tuned.linear(x, w, bias, grad), plain.linear(x, w, bias, grad));
      checkClose(tuned.linearInputGradient(grad, w), plain.linearInputGradient(grad, w));
      const Tensor gradW = at::randn_like(w), expected = gradW.clone();
      tuned.addLinearWeightGradient(gradW, grad, x, at::kFloat);
      plain.addLinearWeightGradient(expected, grad, x, at::kFloat);
      checkClose(gradW, expected);
    }
  }
}

TEST("RMSNorm, RoPE and SwiGLU match, forward and backward") {
  forEachTuned([](const Kernels& tuned) {
    for (const auto& [rows, width] : {std::pair{1, 6}, {5, 64}, {300, 102}}) {
      const Context context(rows, " x ", width);
      const Tensor x = at::randn({rows, width}) * 3, w = at::randn({width}), grad = at::randn({rows, width});
      checkClose(tuned.rmsNorm(x, w, 1e-2), plain.rmsNorm(x, w, 1e-2));
      for (const Tensor& residual : {Tensor(), at::randn({rows, width})}) {
        const Tensor gradW = at::randn({width}), expected = gradW.clone();
        checkClose(tuned.rmsNormBackward(grad, x, w, 1e-2, gradW, residual),
                   plain.rmsNormBackward(grad, x, w, 1e-2, expected, residual));
        checkClose(gradW, expected);
      }

      const Tensor gateUp = at::randn({rows, 2 * width}) * 40;
      checkClose(tuned.swiglu(gateUp), plain.swiglu(gateUp));
      checkClose(tuned.swigluBackward(grad, gateUp), plain.swigluBackward(grad, gateUp));

      const Tensor angles = at::randn({rows, width / 2});
      for (const bool backward : {false, true}) {
        const Tensor heads = at::randn({rows, 5, width}), expected = heads.clone();
        tuned.applyRope(heads.narrow(1, 0, 3), angles.cos(), angles.sin(), backward);
        plain.applyRope(expected.narrow(1, 0, 3), angles.cos(), angles.sin(), backward);
        checkClose(heads, expected);
      }
    }
  });
}

TEST("scattered rows land where index_copy puts them, whatever the strides") {
  forEachTuned([](const Kernels& tuned) {
    const Tensor slots = at::randperm(500).narrow(0, 0, 300);
    const std::pair<Tensor, Tensor> cases[] = {
        {at::randn({500, 77}), at::randn({300, 77})},
        {at::randn({500, 7}), at::randn({7, 300}).t()},
        {at::randn({3, 500, 16}).transpose(0, 1), at::randn({300, 9, 16}).narrow(1, 4, 3)}};
    for (const auto& [pool, rows] : cases) {
      const Tensor expected = pool.clone();
      tuned.scatterRows(pool, slots, rows);
      plain.scatterRows(expected, slots, rows);
      tuned.scatterRows(pool, slots.narrow(0, 0, 40), rows, slots.narrow(0, 40, 40) % 300);
      plain.scatterRows(expected, slots.narrow(0, 0, 40), rows, slots.narrow(0, 40, 40) % 300);
      EXPECT(at::equal(pool, expected));
    }
  });
}

/// A random forest of prefix trees, with nodes of one token or many.
AttentionLayout treeLayout(std::mt19937& random) {
  std::vector<int64_t> parents, trail;
  for (int rows = 1 + random() % 12; rows > 0; --rows) {
    trail.resize(random() % (trail.size() + 1));
    for (int added = 1 + random() % 2 * (random() % (rows == 1 ? 300 : 60)); added > 0; --added) {
      parents.push_back(trail.empty() ? -1 : trail.back());
      trail.push_back(std::ssize(parents) - 1);
    }
  }
  return treeLayoutOf(parents);
}

/// A vision tower's layout: runs of tokens with bidirectional attention.
AttentionLayout bidirectionalLayout(std::mt19937& random) {
  AttentionLayout layout;
  for (const int64_t most : {3, 300, 70}) {
    const Span run{layout.queries(), 1 + static_cast<int64_t>(random() % most)};
    layout.segments.push_back({run, run});
  }
  return layout;
}

TEST("paged attention matches, and gives a query the same bits however its keys are paged, shared and chunked") {
  forEachTuned([](const Kernels& tuned) {
    for (const auto& [heads, size] : {std::pair{1, 16}, {3, 64}, {7, 48}}) {
      constexpr int64_t kKeys = 150, kRoom = 192;
      const Tensor q = at::randn({kKeys, 2 * heads, size}) * 2, kv = at::randn({2, kKeys, 2, size});
      const Tensor expected = plain.attend({q, kv[0], kv[1]}, {{{{0, kKeys}, {0, kKeys}, true}}}).output;
      Tensor first;
      for (const int64_t pageSize : {16, 1, 12, 32, 64}) {
        const Context context(heads, " heads of ", size, ", pages of ", pageSize);
        AttentionLayout layout{{}, toVector<int32_t>(at::randperm(kRoom / pageSize)), pageSize};
        const Tensor pool = at::full({2, 2, kRoom, size}, NAN).transpose(1, 2);
        for (int64_t key = 0; key < kKeys; ++key) pool.select(1, layout.slotOf(key)).copy_(kv.select(1, key));
        const auto attend = [&](Span queries, std::vector<AttentionSegment> segments) {
          layout.segments = std::move(segments);
          return tuned.attend({q.narrow(0, queries.start, queries.length), pool[0], pool[1]}, layout).output;
        };
        const Tensor whole = attend({0, kKeys}, {{{0, kKeys}, {0, kKeys}, true}});
        checkClose(whole, expected);
        EXPECT(whole.equal(first.defined() ? first : first = whole));
        for (const int64_t token : {0, 31, 32, 77, 149}) {
          EXPECT(attend({token, 1}, {{{0, 1}, {0, token + 1}, true}})[0].equal(whole[token]));
        }
        const int64_t shared = std::lcm(pageSize, kPagedKeyBlock);
        const auto leaf = [&](Span queries) {
          return AttentionSegment{queries, {shared, 120 + queries.end() - shared}, true};
        };
        EXPECT(attend({120, 9}, {{{0, 9}, {0, shared}}, leaf({0, 1}), leaf({1, 7}), leaf({8, 1})})
                   .equal(whole.narrow(0, 120, 9)));
      }
    }
  });
}

TEST("attention matches on random layouts, forward and backward") {
  forEachTuned([](const Kernels& tuned) {
    std::mt19937 random(7);
    for (int trial = 0; trial < 24; ++trial) {
      const Context context("trial ", trial);
      const int64_t size = std::array{16, 64, 48, 12}[trial % 4], keyHeads = 1 + trial % 2;
      const int64_t heads = keyHeads * std::array{1, 3, 7, 2, 20}[trial % 5];
      const AttentionLayout layout = (trial % 3 < 2 ? treeLayout : bidirectionalLayout)(random);
      const int64_t queries = layout.queries(), keys = queries;
      const Qkv inputs{at::randn({queries, heads + 1, size}).narrow(1, 0, heads) * 2,
                       at::randn({keyHeads, keys, size}).transpose(0, 1), at::randn({keys, keyHeads, size})};
      const AttentionResult actual = tuned.attend(inputs, layout), expected = plain.attend(inputs, layout);
      checkClose(actual.output, expected.output);
      checkClose(actual.logSumExp, expected.logSumExp);

      const Tensor grad = at::randn({queries, heads, size});
      const auto ones = [&] { return Qkv{at::ones_like(inputs.q), at::ones_like(inputs.k), at::ones_like(inputs.v)}; };
      const Qkv actualGradients = ones(), expectedGradients = ones();
      tuned.attendBackward(grad, inputs, actual, layout, actualGradients);
      plain.attendBackward(grad, inputs, expected, layout, expectedGradients);
      checkClose(actualGradients.q, expectedGradients.q);
      checkClose(actualGradients.k, expectedGradients.k);
      checkClose(actualGradients.v, expectedGradients.v);
    }
  });
}

TEST("token scores and their gradient match") {
  forEachTuned([](const Kernels& tuned) {
    for (const int64_t vocabulary : {3, 101, 151936}) {
      const Context context("vocabulary ", vocabulary);
      const Tensor logits = at::randn({5, vocabulary}) * 4, targets = at::randint(vocabulary, {5}, at::kLong);
      const TokenScores actual = tuned.scoreTokens(logits, targets, 0.7),
                        expected = plain.scoreTokens(logits, targets, 0.7);
      checkClose(actual.logprob, expected.logprob);
      checkClose(actual.entropy, expected.entropy);
      const Tensor grad = at::randn({5});
      for (const Tensor& gradEntropy : {Tensor(), at::randn({5})}) {
        checkClose(tuned.scoreTokensBackward(logits.clone(), targets, 0.7, actual, grad, gradEntropy),
                   plain.scoreTokensBackward(logits, targets, 0.7, expected, grad, gradEntropy));
      }
    }
  });
}

TEST("the sampler that does not sort samples the same tokens as the one that does") {
  forEachTuned([](const Kernels& tuned) {
    std::mt19937_64 random(3);
    const std::vector<int32_t> seen{0, 2, 5, 11, 12, 30, 31, 32};
    for (const int64_t vocabulary : {37, 5003}) {
      std::vector<TokenRequest> requests;
      for (int row = 0; row < 200; ++row) {
        const auto pick = [&](auto... options) { return std::array{options...}[random() % sizeof...(options)]; };
        const SamplingFilters filters{pick(0.f, 0.6f, 1.f, 1.5f), pick(0, 0, 1, 20, 9999),
                                      pick(1.f, 1.f, 0.f, 0.5f, 0.9f), pick(0.f, 0.f, 0.1f, 1.f),
                                      pick(1.f, 1.f, 0.7f, 1.8f)};
        requests.push_back({filters, random(), seen.data(), std::ssize(seen)});
      }
      // From nearly flat to so peaked that most probabilities are exactly 0.
      const Tensor logits = at::randn({200, vocabulary}) * at::logspace(-1, 2, 200).unsqueeze(1);
      const auto actual = tuned.sampleTokens(logits.clone(), requests),
                 expected = plain.sampleTokens(logits.clone(), requests);
      for (size_t row = 0; row < requests.size(); ++row) {
        const Context context("vocabulary ", vocabulary, ", row ", row);
        EXPECT(actual[row].token == expected[row].token);
        EXPECT(std::abs(actual[row].logprob - expected[row].logprob) < 2e-4);
        EXPECT(std::abs(actual[row].entropy - expected[row].entropy) < 2e-4);
      }
    }
  });
}

TEST("AdamW and the gradient norm match") {
  forEachTuned([](const Kernels& tuned) {
    const Tensor start = at::randn({4, 200003});
    start[3].abs_();
    checkClose(tuned.sumOfSquares(start[1]), plain.sumOfSquares(start[1]), 1e-6);
    const Tensor actual = start.clone(), expected = start.clone();
    const AdamwUpdate update{.learningRate = 0.1, .epsilon = 1e-3, .weightDecay = 0.3, .gradientScale = 0.5, .step = 3};
    tuned.adamw({actual[0], actual[1], actual[2], actual[3]}, update);
    plain.adamw({expected[0], expected[1], expected[2], expected[3]}, update);
    for (const int row : {0, 2, 3}) checkClose(actual[row], expected[row], 1e-6);
    EXPECT(!actual[1].any().item<bool>());
  });
}

}  // namespace
}  // namespace cohort::test
