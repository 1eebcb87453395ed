// The tuned CPU back end, for float32 activations under float32 or bf16 weights.
#pragma once

#include "native/kernels/cpu/routines.h"
#include "native/kernels/kernels.h"

namespace cohort::cpu {

/// Up to this many rows, a library GEMM loses more by repacking the weights than it gains from better blocking.
inline constexpr int64_t kMaxSmallM = 256;

/// The libtorch library that runs large GEMMs.
enum class GemmBackend { Blas, OneDnn };

/// The routine tables that this processor can run, fastest first.
std::vector<const Routines*> supportedRoutines();
GemmBackend fastestGemmBackend();

/// x wᵀ + bias through oneDNN. `w` may be a transposed view.
Tensor oneDnnLinear(const Tensor& x, const Tensor& w, const Tensor& bias = {});

class CpuKernels final : public Kernels {
 public:
  CpuKernels(const Routines& routines, GemmBackend gemmBackend);

  std::string describe() const override;
  int64_t batchInvariantRows() const override { return kMaxSmallM; }

  Tensor linear(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) const override;
  void addLinear(const Tensor& output, const Tensor& x, const Tensor& w) const override;
  Tensor linearInputGradient(const Tensor& gradOutput, const Tensor& w) const override;
  void addLinearWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x,
                               at::ScalarType precision) const override;

  Tensor rmsNorm(const Tensor& x, const Tensor& w, double epsilon) const override;
  Tensor rmsNormBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& w, double epsilon,
                         const Tensor& gradW, const Tensor& gradResidual) const override;
  void applyRope(const Tensor& heads, const Tensor& cos, const Tensor& sin, bool backward) const override;
  Tensor swiglu(const Tensor& gateUp) const override;
  Tensor swigluBackward(const Tensor& gradOutput, const Tensor& gateUp) const override;
  Tensor dropout(const Tensor& x, const Tensor& keys, Dropout dropout) const override;
  void scatterRows(const Tensor& pool, const Tensor& slots, const Tensor& rows, const Tensor& picks) const override;

  AttentionResult attend(const Qkv& inputs, const AttentionLayout& layout) const override;
  void attendBackward(const Tensor& gradOutput, const Qkv& inputs, const AttentionResult& attended,
                      const AttentionLayout& layout, const Qkv& gradients) const override;

  TokenScores scoreTokens(const Tensor& logits, const Tensor& targets, double temperature) const override;
  Tensor scoreTokensBackward(const Tensor& logits, const Tensor& targets, double temperature, const TokenScores& scores,
                             const Tensor& gradLogprob, const Tensor& gradEntropy) const override;
  std::vector<SampledToken> sampleTokens(const Tensor& logits, std::span<const TokenRequest> requests) const override;

  Tensor sumOfSquares(const Tensor& flat) const override;
  void adamw(const AdamwState& state, const AdamwUpdate& update) const override;

 private:
  /// Small-M GEMM. `residual` is null, or has the strides of `output`.
  void smallMLinear(const Tensor& output, const Tensor& x, const Tensor& w, const Tensor& bias,
                    const float* residual) const;
  /// True only for float32, because libtorch already sends bf16 GEMMs to oneDNN.
  bool usesOneDnn(at::ScalarType type) const { return gemmBackend_ == GemmBackend::OneDnn && type == at::kFloat; }
  bool handlesHeadSize(int64_t size) const { return size % routines_.lanes == 0 && size <= kMaxHeadSize; }

  const Routines& routines_;
  /// AVX2 routines for batches that would leave half of AVX-512's lanes idle, since on Zen 4 idle lanes cost as much as
  /// used ones. The results are bit-identical.
  const Routines& smallBatchRoutines_;
  GemmBackend gemmBackend_;
};

}  // namespace cohort::cpu
