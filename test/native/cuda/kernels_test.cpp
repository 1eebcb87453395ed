// The CUDA back end's kernels on random sizes, compared with the portable ones on the CPU.
#include <random>

#include "native/kernels/kernels.h"
#include "test/native/check.h"

namespace cohort::test {
namespace {

Tensor onGpu(const Tensor& tensor, at::ScalarType dtype = at::kBFloat16) {
  return tensor.defined() ? tensor.to(testDevice(), dtype) : tensor;
}

/// Float32 values that bfloat16 holds exactly.
Tensor rounded(at::IntArrayRef shape, double stddev = 1) {
  return (at::randn(shape) * stddev).to(at::kBFloat16).to(at::kFloat);
}

GPU_TEST("products of a few rows match at any size") {
  const auto kernels = kernelsFor(testDevice(), true);
  std::mt19937 random(1);
  for (int trial = 0; trial < 40; ++trial) {
    const bool isWide = trial % 5 < 2;
    const int64_t rows = 1 + random() % 70, outputs = isWide ? 320 + 32 * (random() % 4) : 16 * (1 + random() % 4);
    const int64_t inputs = 64 * (1 + random() % (trial % 4 ? 64 : 7));
    const Context context(rows, " x ", outputs, " x ", inputs);
    const Tensor x = rounded({rows, inputs}), w = rounded({outputs, inputs}, 1 / std::sqrt(inputs));
    const Tensor bias = trial % 2 ? rounded({outputs}) : Tensor(),
                 residual = trial % 3 ? rounded({rows, outputs}) : Tensor();
    // cuBLAS may round before the bias or the residual, and after it.
    checkClose(kernels->linear(onGpu(x), onGpu(w), onGpu(bias), onGpu(residual)),
               Kernels().linear(x, w, bias, residual), 0x1p-7);
  }
}

GPU_TEST("LoRA's second product matches for any modules and rank, and leaves the other columns alone") {
  const auto kernels = kernelsFor(testDevice(), true);
  std::mt19937 random(1);
  for (int trial = 0; trial < 40; ++trial) {
    const Context context("trial ", trial);
    const int64_t rows = 1 + random() % 40, rank = 4 * (1 + random() % 10);
    std::vector<Span> modules;
    int64_t end = 0, adapted = 0;
    for (int count = 1 + trial % 4; count > 0; --count) {
      const Span own = modules.emplace_back(end + 8 * (random() % 3), 8 * (1 + random() % 40));
      end = own.end(), adapted += own.length;
    }
    const Tensor expected = rounded({rows, end + 8}), actual = onGpu(expected);
    const Tensor low = rounded({rows, rank * std::ssize(modules)}), b = rounded({adapted, rank});
    kernels->addLowRank(actual, onGpu(low), onGpu(b), modules, 0.3);
    Kernels().addLowRank(expected, low, b, modules, 0.3);
    checkClose(actual, expected, 0x1p-8);
  }
}

GPU_TEST("the draw gives the portable kernel's tokens under any filters") {
  const auto kernels = kernelsFor(testDevice(), true);
  std::mt19937 random(1);
  const auto pick = [&](auto... options) { return std::array{options...}[random() % sizeof...(options)]; };
  const std::vector<int32_t> seen{0, 3, 4, 17, 20, 41}, banned{2, 3, 40};
  for (int trial = 0; trial < 12; ++trial) {
    const Context context("trial ", trial);
    // Coarse logits have many ties, and some are all negative.
    const Tensor logits = rounded({24, pick(48, 203, 1000)}, pick(0.1, 1.0, 6.0))
                              .add_(pick(0.0, 0.0, -40.0))
                              .to(at::kBFloat16)
                              .to(at::kFloat);
    std::vector<TokenRequest> requests;
    for (uint64_t row = 0; row < 24; ++row) {
      const SamplingFilters filters{pick(1.f, 0.3f, 2.f, 0.f), pick(0, 0, 1, 7, 47), pick(1.f, 0.9f, 0.31f, 0.f),
                                    pick(0.f, 0.f, 0.2f), pick(1.f, 1.f, 1.3f)};
      const bool penalizes = filters.repetitionPenalty != 1;
      requests.push_back({filters, row << 32 | random(), seen.data(), penalizes * 6, banned.data(), pick(0, 3)});
    }
    const auto actual = kernels->sampleTokens(onGpu(logits, trial % 3 ? at::kBFloat16 : at::kFloat), requests);
    const auto expected = Kernels().sampleTokens(logits, requests);
    for (size_t row = 0; row < requests.size(); ++row) {
      const Context inRow("row ", row);
      EXPECT(actual[row].token == expected[row].token && std::abs(actual[row].logprob - expected[row].logprob) < 1e-4);
    }
  }
}

GPU_TEST("logits of NaN give a valid token and a NaN log-prob") {
  const std::vector<TokenRequest> requests{
      {.filters = {.topP = 0.5}}, {.filters = {.temperature = 0}}, {.filters = {.topK = 3}}};
  for (const SampledToken& sampled :
       kernelsFor(testDevice())->sampleTokens(at::full({3, 50}, NAN).to(testDevice()), requests)) {
    EXPECT(sampled.token >= 0 && sampled.token < 50 && std::isnan(sampled.logprob));
  }
}

GPU_TEST("a step at a learning rate of 0 leaves the weights alone, whatever its other settings") {
  const Tensor state = at::rand({4, 100}), there = onGpu(state, at::kFloat);
  kernelsFor(testDevice())
      ->adamw({there[0], there[1], there[2], there[3]}, {.weightDecay = 1e300, .gradientScale = 1e-300});
  checkClose(there[0], state[0], 0);
}

}  // namespace
}  // namespace cohort::test
