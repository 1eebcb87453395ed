// The CUDA back end. A kernel that is disabled, or missing from the build, falls back to its portable version.
#pragma once

#include <map>
#include <optional>

#include "native/kernels/cuda/paged_attention.h"
#include "native/kernels/cuda/runtime.h"

namespace cohort::cuda {

class CudaKernels final : public Kernels {
 public:
  explicit CudaKernels(Runtime runtime) : runtime_(std::move(runtime)) {}

  /// `describe` reports `reason`.
  void disable(std::string_view kernel, const std::string& reason);
  /// Compares each kernel with its portable version, and disables those that differ or throw.
  void disableFaulty();
  /// Each disabled kernel, with the reason.
  const auto& disabled() const { return disabled_; }

  std::string describe() const override;

  Tensor linear(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) const override;
  Tensor linearOnto(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) const override;
  void addLowRank(const Tensor& output, const Tensor& low, const Tensor& b, std::span<const Span> modules,
                  double scale) const override;
  void addLinearWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x,
                               at::ScalarType precision) const override;

  Tensor rmsNorm(const Tensor& x, const Tensor& w, double epsilon) const override;
  Tensor rmsNormBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& w, double epsilon,
                         const Tensor& gradW, const Tensor& gradResidual) const override;
  void transformHeads(const Tensor& heads, const HeadTransform& transform, const CachePools* cache) const override;
  void transformHeadsBackward(const Tensor& gradHeads, const HeadTransform& transform, const Tensor& gradQueryNorm,
                              const Tensor& gradKeyNorm) const override;
  Tensor swiglu(const Tensor& gateUp) const override;
  Tensor swigluBackward(const Tensor& gradOutput, const Tensor& gateUp) const override;
  Tensor dropout(const Tensor& x, const Tensor& keys, Dropout dropout) const override;

  std::shared_ptr<const Attention> planAttention(AttentionLayout layout, const HeadFormat& heads) const override;
  std::unique_ptr<GraphCapturer> graphCapturer(const HeadFormat& heads) const override;
  /// Attention works in tiles of 64 keys, and a shorter node would leave most of its tile empty.
  int64_t minSharedTokens() const override { return 64; }

  TokenScores scoreTokens(const Tensor& logits, const Tensor& targets, double temperature) const override;
  Tensor scoreTokensBackward(const Tensor& logits, const Tensor& targets, double temperature, const TokenScores& scores,
                             const Tensor& gradLogprob, const Tensor& gradEntropy) const override;
  std::vector<SampledToken> sampleTokens(const Tensor& logits, std::span<const TokenRequest> requests) const override;
  PendingTokens startSampling(const Tensor& logits, std::span<const TokenRequest> requests) const override;

  Tensor sumOfSquares(const Tensor& flat) const override;
  void adamw(const AdamwState& state, const AdamwUpdate& update) const override;

 private:
  enum class Gemm { Cublas, Small, Tiled };

  bool uses(std::string_view kernel) const { return !disabled_.contains(kernel); }
  bool launches(std::string_view kernel) const { return runtime_.launch && uses(kernel); }
  bool usesTensorCores(std::string_view kernel) const { return runtime_.hasBfloat16 && launches(kernel); }
  /// The fastest kernel for `linear`.
  Gemm gemmFor(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) const;
  bool fusesHeads(int64_t size) const;
  bool usesFlash(const HeadFormat& heads) const;
  /// Our fastest kernel for a pass in which every sequence has one query, if any.
  std::optional<PagedKernel> decodeKernel(const HeadFormat& heads) const;
  void addColumnSums(const Tensor& target, const Tensor& partialSums) const;

  Runtime runtime_;
  std::map<std::string, std::string, std::less<>> disabled_;
};

}  // namespace cohort::cuda
