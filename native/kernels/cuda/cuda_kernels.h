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
  void addLinearWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x) const override;

  Tensor dequantize(const WeightMatrix& w, at::ScalarType dtype) const override;
  Tensor quantizedLinear(const Tensor& x, const WeightMatrix& w, const Tensor& bias,
                         const Tensor& residual) const override;
  bool capturesQuantized() const override { return launches("quantized"); }

  Tensor rmsNorm(const Tensor& x, const Tensor& w, RmsNormSettings settings) const override;
  Tensor rmsNormBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& w, RmsNormSettings settings,
                         const Tensor& gradW, const Tensor& gradResidual) const override;
  void transformHeads(const Tensor& heads, const HeadTransform& transform, const CachePools* cache) const override;
  void transformHeadsBackward(const Tensor& gradHeads, const HeadTransform& transform, const Tensor& gradQueryNorm,
                              const Tensor& gradKeyNorm) const override;
  Tensor swiglu(const Tensor& gateUp) const override;
  Tensor swigluBackward(const Tensor& gradOutput, const Tensor& gateUp) const override;
  Tensor gate(const Tensor& x, const Tensor& gates, GateKind kind) const override;
  Tensor gateBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& gates, GateKind kind,
                      const Tensor& gradGates) const override;
  Tensor dropout(const Tensor& x, const Tensor& keys, Dropout dropout) const override;

  DeltaRuleInputs convolve(const ConvolutionInputs& inputs, const Recurrence& plan,
                           const CachePools* cache) const override;
  void convolveBackward(const Tensor& gradOutput, const ConvolutionInputs& inputs, const Recurrence& plan,
                        const Tensor& gradQkv, const Tensor& gradWeight) const override;
  DeltaRuleResult deltaRule(const DeltaRuleInputs& inputs, const Recurrence& plan, const CachePools* cache,
                            bool savesResidual) const override;
  DeltaRuleGradients deltaRuleBackward(const Tensor& gradOutput, const DeltaRuleInputs& inputs, const Tensor& residual,
                                       const Recurrence& plan) const override;
  bool capturesDeltaNet(const DeltaNetSizes& sizes) const override;

  Tensor route(const Tensor& logits, const Tensor& routes, bool renormalizes) const override;
  ExpertGroups groupByExpert(const Tensor& routes, int64_t experts) const override;
  Tensor groupedLinear(const Tensor& x, const WeightMatrix& w, const ExpertGroups& groups) const override;
  Tensor groupedInputGradient(const Tensor& gradOutput, const WeightMatrix& w,
                              const ExpertGroups& groups) const override;
  void addGroupedWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x,
                                const ExpertGroups& groups) const override;
  Tensor combineExperts(const Tensor& x, const ExpertGroups& groups, const Tensor& weights,
                        const Tensor& residual) const override;
  bool capturesExperts() const override { return launches("experts"); }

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
  bool fusesHeads(int64_t size, int64_t turned) const;
  bool usesFlash(const HeadFormat& heads) const;
  /// Our fastest kernel for a pass in which every sequence has one query, if any.
  std::optional<PagedKernel> decodeKernel(const HeadFormat& heads) const;
  Tensor runGate(const Tensor& gradOutput, const Tensor& x, const Tensor& gates, GateKind kind,
                 const Tensor& gradGates) const;
  /// Our own product. `ends` is undefined for a single matrix.
  Tensor runGroupedGemm(const Tensor& x, const WeightMatrix& w, const Tensor& ends, const Tensor& bias,
                        const Tensor& residual) const;
  /// Whether ATen's grouped GEMM takes matrices with these sides.
  bool usesGroupedMm(const Tensor& x, int64_t otherSide) const;
  void addColumnSums(const Tensor& target, const Tensor& partialSums) const;

  Runtime runtime_;
  std::map<std::string, std::string, std::less<>> disabled_;
};

}  // namespace cohort::cuda
