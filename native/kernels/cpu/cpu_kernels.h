// The tuned CPU back end, for float32 activations under float32 or bf16 weights.
#pragma once

#include "native/kernels/cpu/routines.h"
#include "native/kernels/kernels.h"

namespace cohort::cpu {

/// Which of libtorch's libraries multiplies large matrices.
enum class LargeProducts { Blas, OneDnn };

/// The routine tables that this processor can run, fastest first.
std::vector<const Routines*> supportedRoutines();
LargeProducts fastestLargeProducts();

class CpuKernels final : public Kernels {
 public:
  CpuKernels(const Routines& routines, LargeProducts largeProducts);

  std::string describe() const override;

  Tensor linear(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) const override;
  void addLinear(const Tensor& output, const Tensor& x, const Tensor& w) const override;
  Tensor linearInputGradient(const Tensor& gradOutput, const Tensor& w) const override;
  void addLinearWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x,
                               at::ScalarType precision) const override;

  Tensor rmsNorm(const Tensor& x, const Tensor& w, double epsilon) const override;
  Tensor rmsNormBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& w, double epsilon,
                         const Tensor& gradW, const Tensor& gradResidual) const override;
  void rotate(const Tensor& heads, const Tensor& cos, const Tensor& sin, bool backward) const override;
  Tensor swiglu(const Tensor& gateUp) const override;
  Tensor swigluBackward(const Tensor& gradOutput, const Tensor& gateUp) const override;
  Tensor dropout(const Tensor& x, const Tensor& keys, Dropout dropout) const override;
  void scatterRows(const Tensor& pool, const Tensor& slots, const Tensor& rows) const override;

  Attended attend(const Qkv& inputs, const AttentionLayout& layout) const override;
  void attendBackward(const Tensor& gradOutput, const Qkv& inputs, const Attended& attended,
                      const AttentionLayout& layout, const Qkv& gradients) const override;

  TokenScores scoreTokens(const Tensor& logits, const Tensor& targets, double temperature) const override;
  Tensor scoreTokensBackward(const Tensor& logits, const Tensor& targets, double temperature, const TokenScores& scores,
                             const Tensor& gradLogprob, const Tensor& gradEntropy) const override;
  std::vector<Draw> draw(const Tensor& logits, std::span<const DrawRequest> requests) const override;

  Tensor sumOfSquares(const Tensor& flat) const override;
  void adamw(const AdamwState& state, const AdamwUpdate& update) const override;

 private:
  /// `residual` is null, or has the strides of `output`.
  void thinLinear(const Tensor& output, const Tensor& x, const Tensor& w, const Tensor& bias,
                  const float* residual) const;
  /// libtorch itself sends bf16 products to oneDNN.
  bool usesOneDnn(at::ScalarType type) const { return largeProducts_ == LargeProducts::OneDnn && type == at::kFloat; }
  bool handlesHeadSize(int64_t size) const { return size % routines_.lanes == 0 && size <= kMaxHeadSize; }

  const Routines& routines_;
  /// For a batch that would leave half of AVX-512's lanes idle, which on Zen 4 cost as much as the others. It rounds
  /// alike.
  const Routines& narrow_;
  LargeProducts largeProducts_;
};

}  // namespace cohort::cpu
