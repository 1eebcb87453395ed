// Compares every tuned kernel with its portable version, on every instruction set that this processor supports.
#include <numeric>
#include <random>

#include "native/kernels/cpu/cpu_kernels.h"
#include "native/kernels/cpu/thread_governor.h"
#include "native/kernels/trial.h"
#include "native/loss/prefix_tree.h"
#include "test/native/check.h"

namespace cohort::test {
namespace {

const Kernels plain;

using cpu::GemmBackend;

/// A dtype for the tuned kernels' inputs. The plain kernels get the same inputs in float32.
struct Trial {
  at::ScalarType type;

  Tensor random(at::IntArrayRef shape, double stddev = 1) const { return (at::randn(shape) * stddev).to(type); }

  /// In bf16, `actual` may be off by so many roundings of its largest element.
  void check(const Tensor& actual, const Tensor& expected, int roundings = 1,
             std::source_location where = std::source_location::current()) const {
    checkClose(actual, expected, 2e-5 + (type == at::kBFloat16 ? roundings * 0x1p-8 : 0), where);
  }
};

Tensor wide(const Tensor& tensor) { return tensor.defined() ? tensor.to(at::kFloat, false, /*copy=*/true) : tensor; }

void forEachTuned(const std::function<void(const Kernels&)>& body,
                  cpu::GemmBackends backends = {GemmBackend::Packed, GemmBackend::Packed}) {
  for (const cpu::Routines* routines : cpu::supportedRoutines()) {
    const cpu::CpuKernels tuned(*routines, backends);
    const Context context(tuned.describe());
    body(tuned);
  }
}

/// Every instruction set but one emulates the bf16 dot product, so any processor tests the bf16 kernels' logic.
void forEachTrial(const std::function<void(const Kernels&, const Trial&)>& body,
                  cpu::GemmBackends backends = {GemmBackend::Packed, GemmBackend::Packed}) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    const Context context(type);
    forEachTuned([&](const Kernels& tuned) { body(tuned, {type}); }, backends);
  }
}

TEST("small-M GEMMs match for ragged sizes") {
  forEachTrial([](const Kernels& tuned, const Trial& trial) {
    for (const int64_t rows : {1, 2, 3, 8, 9, 17, 40, 83, 256}) {
      for (const auto& [outputs, depth] : {std::pair{1, 1}, {7, 33}, {48, 16}, {1003, 130}, {5, 77}, {50, 4128}}) {
        const Context context(rows, " x ", depth, " -> ", outputs);
        const Tensor x = trial.random({rows, depth}), w = trial.random({outputs, depth});
        const Tensor bias = trial.random({outputs}), residual = trial.random({rows, outputs});
        trial.check(tuned.linear(x, w, {}, {}), plain.linear(wide(x), wide(w), {}, {}));
        trial.check(tuned.linear(x, w, bias, residual), plain.linear(wide(x), wide(w), wide(bias), wide(residual)));
      }
    }
  });
}

TEST("a GEMM that is added to some columns leaves the others alone") {
  forEachTrial([](const Kernels& tuned, const Trial& trial) {
    for (const auto& [rows, depth] : {std::pair{1, 3}, {17, 3}, {17, 65}, {256, 65}, {257, 3}}) {
      // A read past the end of a row of x would meet a NaN.
      const Tensor x = at::full({rows, depth + 1}, NAN, trial.type).narrow(1, 0, depth).normal_();
      const Tensor w = trial.random({53, depth}), actual = trial.random({rows, 70}), expected = wide(actual);
      tuned.addLinear(actual.narrow(1, 5, 53), x, w);
      plain.addLinear(expected.narrow(1, 5, 53), wide(x), wide(w));
      trial.check(actual, expected);
    }
  });
}

TEST("bf16 results are rounded as libtorch rounds them, and NaN and infinity survive") {
  // Each product is exact in float32, and many lie halfway between two bf16 values.
  const Tensor x = at::tensor({1.5f, 1.0078125f, -3.25f}).to(at::kBFloat16).unsqueeze(1);
  const Tensor w = at::randn({1003, 1}, at::kBFloat16);
  w[0] = NAN, w[1] = INFINITY, w[2] = 3e38;
  const Tensor expected = (wide(x) * wide(w).t()).to(at::kBFloat16);
  forEachTuned([&](const Kernels& tuned) { EXPECT(at::allclose(tuned.linear(x, w, {}, {}), expected, 0, 0, true)); });
}

TEST("dropout matches, drops its share, and has masks that are independent between tokens and salts") {
  const Tensor x = at::ones({200, 1003}), keys = at::randint(int64_t{1} << 32, {200}, at::kLong);
  const Tensor first = plain.dropout(x, keys, {1, 0.25}), second = plain.dropout(x, keys, {2, 0.25});
  forEachTrial([&](const Kernels& tuned, const Trial& trial) {
    trial.check(tuned.dropout(x.to(trial.type), keys, {1, 0.25}), first);
  });
  const auto isNear = [](const Tensor& values, double mean) {
    return std::abs(values.to(at::kFloat).mean().item<double>() - mean) < 0.005;
  };
  EXPECT(isNear(first == 0, 0.25) && isNear(first, 1));
  EXPECT(isNear((first == 0) & (second == 0), 0.0625) && isNear((first == 0) & (first.roll(1, 0) == 0), 0.0625));
}

TEST("a row of a small-M or packed GEMM does not depend on the rest of the batch") {
  forEachTrial([](const Kernels& tuned, const Trial& trial) {
    for (const int64_t depth : {16, 101, 1700}) {
      const Tensor x = trial.random({cpu::kMaxSmallM + 40, depth}), w = trial.random({257, depth});
      const Tensor all = tuned.linear(x, w, {}, {});
      for (const int64_t rows : {1, 2, 7, 12, 70, 256}) {
        EXPECT(at::equal(all.narrow(0, 37, rows), tuned.linear(x.narrow(0, 37, rows), w, {}, {})));
      }
    }
  });
}

void checkLargeGemms(const Kernels& tuned, const Trial& trial, int roundings) {
  for (const auto& [rows, outputs, depth] :
       {std::tuple{301, 1701, 45}, {1, 5, 3}, {300, 1, 1}, {1601, 70, 130}, {260, 33, 1603}}) {
    const Context context(rows, " x ", depth, " -> ", outputs);
    const Tensor x = trial.random({rows, depth}), w = trial.random({outputs, depth});
    const Tensor bias = trial.random({outputs}), grad = trial.random({rows, outputs});
    trial.check(tuned.linear(x, w, bias, grad), plain.linear(wide(x), wide(w), wide(bias), wide(grad)), 1 + roundings);
    trial.check(tuned.linearInputGradient(grad, w), plain.linearInputGradient(wide(grad), wide(w)));
    const Tensor gradW = at::randn({outputs, depth}), expected = gradW.clone();
    tuned.addLinearWeightGradient(gradW, grad, x);
    plain.addLinearWeightGradient(expected, wide(grad), wide(x));
    trial.check(gradW, expected, roundings);

    // LoRA's backward pass gives some columns of wider tensors, and a transposed matrix.
    const Tensor someGrad = at::cat({grad, grad}, 1).narrow(1, 1, outputs),
                 someX = at::cat({x, x}, 1).narrow(1, 1, depth);
    const Tensor gradX = plain.linearInputGradient(wide(someGrad), wide(w)), sum = x.clone();
    trial.check(tuned.linearInputGradient(someGrad, w), gradX);
    tuned.addLinear(sum, someGrad, w.t());
    trial.check(sum, gradX + x, 1 + roundings);
    tuned.addLinearWeightGradient(gradW, someGrad, someX);
    plain.addLinearWeightGradient(expected, wide(someGrad), wide(someX));
    trial.check(gradW, expected, roundings);
  }
}

TEST("packed GEMMs match, and never round a weight's gradient") {
  forEachTrial([](const Kernels& tuned, const Trial& trial) { checkLargeGemms(tuned, trial, 0); });
}

TEST("large GEMMs through libtorch match") {
  forEachTrial([](const Kernels& tuned, const Trial& trial) { checkLargeGemms(tuned, trial, 2); },
               {at::hasMKLDNN() ? GemmBackend::OneDnn : GemmBackend::Blas, GemmBackend::Blas});
}

TEST("bf16 is preferred only where it is faster, and libtorch gets its GEMMs only where it has matrix instructions") {
  const cpu::Routines withDot{.name = "",
                              .lanes = 16,
                              .panel = 64,
                              .hasBfloat16Dot = true,
                              .float32 = {},
                              .bfloat16 = {},
                              .sumOfSquares = {},
                              .adamw = {}};
  const cpu::Processor zen4{&withDot}, cooperLake{&withDot, false, true}, sapphireRapids{&withDot, true, true};
  const cpu::Processor graviton3{&cpu::baseline::routines, true}, old{&cpu::baseline::routines};
  for (const auto& processor : {zen4, sapphireRapids}) EXPECT(processor.prefersBfloat16());
  for (const auto& processor : {cooperLake, graviton3, old}) EXPECT(!processor.prefersBfloat16());
  for (const auto& processor : {zen4, old}) EXPECT(processor.fastestBackends().bfloat16 == GemmBackend::Packed);
  EXPECT(sapphireRapids.fastestBackends().bfloat16 == GemmBackend::Blas);
}

TEST("threads pause while they lose time, for longer each time, and return when the other program has gone") {
  cpu::ThreadGovernor governor;
  double now = 0;
  // Returns the share of a minute that was spent with threads. Every tenth region waits for `stall`.
  const auto shareWithThreads = [&](double stall) {
    double threaded = 0;
    for (int region = 0, end = now + 60; now < end; ++region) {
      const bool hasThreads = governor.allowsThreads(now);
      const double elapsed = hasThreads ? 1e-4 + (region % 10 == 0 ? stall : 0) : 1.8e-4;
      now += elapsed;
      if (hasThreads) threaded += elapsed;
      if (hasThreads && governor.timesNextRegion()) governor.record(now, elapsed, 1.8e-4);
    }
    return threaded / 60;
  };
  EXPECT(shareWithThreads(0) > 0.99);
  EXPECT(shareWithThreads(3e-3) < 0.01);
  EXPECT(shareWithThreads(0) > 0.95);
  governor.record(now, 0.03, 1.8e-4);
  EXPECT(!governor.allowsThreads(now) && governor.allowsThreads(now + 0.06));
}

TEST("RMSNorm, RoPE, SwiGLU and GELU match, forward and backward") {
  forEachTrial([](const Kernels& tuned, const Trial& trial) {
    for (const auto& [rows, width] : {std::pair{1, 6}, {5, 64}, {700, 102}}) {
      const Context context(rows, " x ", width);
      const Tensor x = trial.random({rows, width}, 3), w = trial.random({width}), grad = trial.random({rows, width});
      trial.check(tuned.rmsNorm(x, w, {1e-2}), plain.rmsNorm(wide(x), wide(w), {1e-2}));
      for (const Tensor& residual : {Tensor(), trial.random({rows, width})}) {
        const Tensor gradW = at::randn({width}), expected = gradW.clone();
        trial.check(tuned.rmsNormBackward(grad, x, w, {1e-2}, gradW, residual),
                    plain.rmsNormBackward(wide(grad), wide(x), wide(w), {1e-2}, expected, wide(residual)));
        checkClose(gradW, expected);
      }

      const Tensor gateUp = trial.random({rows, 2 * width}, 40);
      trial.check(tuned.swiglu(gateUp), plain.swiglu(wide(gateUp)));
      trial.check(tuned.swigluBackward(grad, gateUp), plain.swigluBackward(wide(grad), wide(gateUp)));

      trial.check(tuned.gelu(x), plain.gelu(wide(x)));
      trial.check(tuned.geluBackward(grad, x), plain.geluBackward(wide(grad), wide(x)));

      const Tensor angles = at::randn({rows, width / 2});
      for (const bool backward : {false, true}) {
        const Tensor heads = trial.random({rows, 5, width}), expected = wide(heads);
        tuned.applyRope(heads.narrow(1, 0, 3), angles.cos(), angles.sin(), backward);
        plain.applyRope(expected.narrow(1, 0, 3), angles.cos(), angles.sin(), backward);
        trial.check(heads, expected);
      }
    }
  });
}

TEST("gates, DeltaNet, quantised weights and experts match") {
  forEachTrial([](const Kernels& tuned, const Trial& trial) {
    for (int which = 0;
         const auto run : {trials::gates, trials::deltaNet, trials::quantized, trials::groupedGemm, trials::experts}) {
      trials::Trial own(tuned, at::kCPU, trial.type, trial.type), other(plain, at::kCPU, at::kFloat, trial.type);
      const trials::Results actual = run(own), expected = run(other);
      for (size_t i = 0; i < actual.size(); ++i) {
        const Context context("case ", which, ", result ", i);
        trial.check(actual[i], expected[i], 4);
      }
      ++which;
    }
  });
}

TEST("the delta rule's sweeps match its chunked form on long trees, from slow decay to fast") {
  const DeltaNetSizes sizes{2, 4, 32, 72};
  std::vector<int64_t> parents(450);
  std::iota(parents.begin(), parents.end(), -1);
  parents[199] = parents[320] = 127, parents[385] = -1;
  const Recurrence plan = Recurrence::ofTrees(treeLayoutOf(parents), at::kCPU);
  const ConvolutionInputs raw{sizes,
                              at::randn({450, 416}),
                              at::randn({kTaps, 416}),
                              at::randn({450, 8}) * 2,
                              at::tensor({-7.0f, -2.0f, 1.0f, 4.0f}),
                              at::randn({4})};
  const DeltaRuleInputs inputs = plain.convolve(raw, plan, nullptr);
  const Tensor grad = at::randn({450, 4, 72});
  const auto resultsOf = [&](const Kernels& kernels) {
    const auto [output, residual] = kernels.deltaRule(inputs, plan, nullptr, true);
    const auto [qkv, logBeta, logDecay] = kernels.deltaRuleBackward(grad, inputs, residual, plan);
    return std::array{output, residual, qkv, logBeta, logDecay};
  };
  const auto expected = resultsOf(plain);
  forEachTuned([&](const Kernels& tuned) {
    const auto actual = resultsOf(tuned);
    for (size_t i = 0; i < actual.size(); ++i) checkClose(actual[i], expected[i], 2e-4);
  });
}

TEST("NF4's codes and scales, and every code's value, are the same to the bit") {
  const Tensor values = at::cat({at::randn({300, kNf4Block}) * at::rand({300, 1}), at::zeros({1, kNf4Block})});
  const Tensor bytes = at::arange(256).to(at::kByte).view({2, 128});
  forEachTrial([&](const Kernels& tuned, const Trial& trial) {
    const WeightMatrix actual = tuned.quantizeNf4(values.to(trial.type)),
                       expected = plain.quantizeNf4(values.to(trial.type));
    EXPECT(actual.values.equal(expected.values) && actual.scales.equal(expected.scales));
    for (const WeightMatrix& w : {WeightMatrix{bytes, at::rand({2, 4}), 256}, {bytes, at::rand({2, 1}), 128}}) {
      EXPECT(tuned.dequantize(w, trial.type).allclose(plain.dequantize(w, trial.type), 0, 0, /*equal_nan=*/true));
    }
  });
}

TEST("scattered rows land where index_copy puts them, whatever the strides") {
  forEachTrial([](const Kernels& tuned, const Trial& trial) {
    const Tensor slots = at::randperm(500).narrow(0, 0, 300);
    const std::pair<Tensor, Tensor> cases[] = {
        {trial.random({500, 77}), trial.random({300, 77})},
        {trial.random({500, 7}), trial.random({7, 300}).t()},
        {trial.random({3, 500, 16}).transpose(0, 1), trial.random({300, 9, 16}).narrow(1, 4, 3)}};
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
  forEachTrial([](const Kernels& tuned, const Trial& trial) {
    for (const auto& [heads, size] : {std::pair{1, 16}, {3, 64}, {7, 48}}) {
      constexpr int64_t kKeys = 150, kRoom = 192;
      const Tensor q = trial.random({kKeys, 2 * heads, size}, 2), kv = trial.random({2, kKeys, 2, size});
      const Tensor expected =
          plain.attend({wide(q), wide(kv[0]), wide(kv[1])}, {{{{0, kKeys}, {0, kKeys}, true}}}).output;
      Tensor first;
      for (const int64_t pageSize : {16, 1, 12, 32, 64}) {
        const Context context(heads, " heads of ", size, ", pages of ", pageSize);
        AttentionLayout layout{{}, toVector<int32_t>(at::randperm(kRoom / pageSize)), pageSize};
        const Tensor pool = at::full({2, 2, kRoom, size}, NAN, trial.type).transpose(1, 2);
        for (int64_t key = 0; key < kKeys; ++key) pool.select(1, layout.slotOf(key)).copy_(kv.select(1, key));
        const auto attend = [&](Span queries, std::vector<AttentionSegment> segments) {
          layout.segments = std::move(segments);
          return tuned.attend({q.narrow(0, queries.start, queries.length), pool[0], pool[1]}, layout).output;
        };
        const Tensor whole = attend({0, kKeys}, {{{0, kKeys}, {0, kKeys}, true}});
        trial.check(whole, expected, 2);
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
  forEachTrial([](const Kernels& tuned, const Trial& trial) {
    std::mt19937 random(7);
    for (int round = 0; round < 24; ++round) {
      const Context context("round ", round);
      const int64_t size = std::array{16, 64, 48, 12}[round % 4], keyHeads = 1 + round % 2;
      const int64_t heads = keyHeads * std::array{1, 3, 7, 2, 20}[round % 5];
      const AttentionLayout layout = (round % 3 < 2 ? treeLayout : bidirectionalLayout)(random);
      const int64_t queries = layout.queries(), keys = queries;
      const Qkv inputs{trial.random({queries, heads + 1, size}, 2).narrow(1, 0, heads),
                       trial.random({keyHeads, keys, size}).transpose(0, 1), trial.random({keys, keyHeads, size})};
      const Qkv wideInputs{wide(inputs.q), wide(inputs.k), wide(inputs.v)};
      const AttentionResult actual = tuned.attend(inputs, layout), expected = plain.attend(wideInputs, layout);
      trial.check(actual.output, expected.output, 2);
      checkClose(actual.logSumExp, expected.logSumExp);

      const Tensor grad = trial.random({queries, heads, size});
      const auto ones = [](const Qkv& like) {
        return Qkv{at::ones_like(like.q), at::ones_like(like.k), at::ones_like(like.v)};
      };
      const Qkv actualGradients = ones(inputs), expectedGradients = ones(wideInputs);
      tuned.attendBackward(grad, inputs, actual, layout, actualGradients);
      plain.attendBackward(wide(grad), wideInputs, expected, layout, expectedGradients);
      trial.check(actualGradients.q, expectedGradients.q, 3);
      trial.check(actualGradients.k, expectedGradients.k, 3);
      trial.check(actualGradients.v, expectedGradients.v, 3);
    }
  });
}

TEST("token scores and their gradient match") {
  forEachTrial([](const Kernels& tuned, const Trial& trial) {
    for (const int64_t vocabulary : {3, 101, 151936}) {
      const Context context("vocabulary ", vocabulary);
      const Tensor logits = trial.random({5, vocabulary}, 4), targets = at::randint(vocabulary, {5}, at::kLong);
      const TokenScores actual = tuned.scoreTokens(logits, targets, 0.7),
                        expected = plain.scoreTokens(logits, targets, 0.7);
      checkClose(actual.logprob, expected.logprob);
      checkClose(actual.entropy, expected.entropy);
      const Tensor grad = at::randn({5});
      for (const Tensor& gradEntropy : {Tensor(), at::randn({5})}) {
        trial.check(tuned.scoreTokensBackward(logits.clone(), targets, 0.7, actual, grad, gradEntropy),
                    plain.scoreTokensBackward(wide(logits), targets, 0.7, expected, grad, gradEntropy));
      }
    }
  });
}

TEST("a likely token's gradient is not lost to bf16 rounding") {
  const Tensor logits = at::tensor({9.f, 0.f, 1.f}).unsqueeze(0), target = at::zeros({1}, at::kLong),
               grad = at::ones({1});
  const TokenScores scores = plain.scoreTokens(logits, target, 1);
  forEachTuned([&](const Kernels& tuned) {
    checkClose(tuned.scoreTokensBackward(logits.to(at::kBFloat16), target, 1, scores, grad, {}),
               plain.scoreTokensBackward(logits, target, 1, scores, grad, {}), 1e-2);
  });
}

TEST("the sampler that does not sort samples the same tokens as the one that does") {
  forEachTrial([](const Kernels& tuned, const Trial& trial) {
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
      const Tensor logits = (at::randn({200, vocabulary}) * at::logspace(-1, 2, 200).unsqueeze(1)).to(trial.type);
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
