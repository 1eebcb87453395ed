// The CUDA back end's log-probs and draw.
#include "native/kernels/cuda/cuda_kernels.h"
#include "native/kernels/cuda/operands.h"

namespace cohort::cuda {
namespace {

/// Packs the requests, followed by their seen and banned ids, so that one copy uploads them.
std::vector<int32_t> packRequests(std::span<const TokenRequest> requests) {
  static_assert(sizeof(PackedRequest) % sizeof(int32_t) == 0);
  std::vector<int32_t> words(requests.size() * sizeof(PackedRequest) / sizeof(int32_t));
  int64_t ids = 0;
  for (size_t row = 0; row < requests.size(); ++row) {
    const TokenRequest& request = requests[row];
    const PackedRequest packed{
        request.filters, request.key, {ids, request.seenCount}, {ids + request.seenCount, request.bannedCount}};
    std::memcpy(reinterpret_cast<char*>(words.data()) + row * sizeof packed, &packed, sizeof packed);
    words.insert(words.end(), request.seen, request.seen + request.seenCount);
    words.insert(words.end(), request.banned, request.banned + request.bannedCount);
    ids = packed.banned.end();
  }
  return words;
}

Format formatOfLogits(const Tensor& logits) { return formatOf({logits}, logits.size(1)); }

}  // namespace

TokenScores CudaKernels::scoreTokens(const Tensor& logits, const Tensor& targets, double temperature) const {
  if (!launches("logprob")) return Kernels::scoreTokens(logits, targets, temperature);
  const std::vector<Tensor> all = emptyFloats({3, logits.size(0)}, logits).unbind();
  runtime_.launch(ScoreTask{formatOfLogits(logits), address(logits), address<int64_t>(targets), address<float>(all[0]),
                            address<float>(all[1]), address<float>(all[2]), sizeOf(logits, 0), sizeOf(logits, 1),
                            static_cast<float>(1 / temperature)});
  return {all[0], all[1], all[2]};
}

Tensor CudaKernels::scoreTokensBackward(const Tensor& logits, const Tensor& targets, double temperature,
                                        const TokenScores& scores, const Tensor& gradLogprob,
                                        const Tensor& gradEntropy) const {
  if (!launches("logprob")) {
    return Kernels::scoreTokensBackward(logits, targets, temperature, scores, gradLogprob, gradEntropy);
  }
  runtime_.launch(ScoreBackwardTask{formatOfLogits(logits), address(logits), address<int64_t>(targets),
                                    address<float>(scores.entropy), address<float>(scores.logSumExp),
                                    address<float>(gradLogprob), address<float>(gradEntropy), sizeOf(logits, 0),
                                    sizeOf(logits, 1), static_cast<float>(1 / temperature)});
  return logits;
}

std::vector<SampledToken> CudaKernels::sampleTokens(const Tensor& logits,
                                                    std::span<const TokenRequest> requests) const {
  return launches("sampling") ? startSampling(logits, requests).wait() : Kernels::sampleTokens(logits, requests);
}

PendingTokens CudaKernels::startSampling(const Tensor& logits, std::span<const TokenRequest> requests) const {
  if (!launches("sampling")) return Kernels::startSampling(logits, requests);
  const int32_t rows = requests.size();
  const bool penalizes =
      std::ranges::any_of(requests, [](const TokenRequest& own) { return own.filters.repetitionPenalty != 1; });
  const Tensor words = toTensor(packRequests(requests), logits.device());
  const Tensor scratch = penalizes ? emptyFloats(logits.sizes(), logits) : Tensor();
  const Tensor samples = logits.new_empty({rows * int64_t{sizeof(SampledToken)}}, at::kByte),
               ids = logits.new_empty({rows}, at::kLong);
  const auto* packed = address<PackedRequest>(words);
  runtime_.launch(SampleTask{formatOfLogits(logits), address(logits), packed,
                             reinterpret_cast<const int32_t*>(packed + rows), address<float>(scratch),
                             address<SampledToken>(samples), address<int64_t>(ids), rows, sizeOf(logits, 1)});
  return {startReading<SampledToken>(samples), ids};
}

}  // namespace cohort::cuda
