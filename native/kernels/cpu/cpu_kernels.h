// The tuned CPU back end, for float32 and bf16.
#pragma once

#include "native/kernels/cpu/routines.h"
#include "native/kernels/kernels.h"

namespace cohort::cpu {

/// Up to this many rows, a GEMM loses more by repacking the weights than it gains from better blocking.
inline constexpr int64_t kMaxSmallM = 256;

/// What runs large GEMMs: Cohort's own packed GEMM, or libtorch. In bf16, both of libtorch's ways lead to oneDNN.
enum class GemmBackend { Packed, Blas, OneDnn };

struct GemmBackends {
  GemmBackend float32, bfloat16;
};

struct Processor {
  const Routines* routines;
  bool hasBfloat16Matrices = false, isIntel = false;

  bool hasBfloat16() const { return routines->hasBfloat16Dot || hasBfloat16Matrices; }
  /// Whether both sampling and training are faster in bf16 than in float32.
  bool prefersBfloat16() const;
  GemmBackends fastestBackends() const;
};

/// The routine tables that this processor can run, fastest first.
std::vector<const Routines*> supportedRoutines();
Processor thisProcessor();

/// x wᵀ + bias through oneDNN. `w` may be a transposed view.
Tensor oneDnnLinear(const Tensor& x, const Tensor& w, const Tensor& bias = {});

class CpuKernels final : public Kernels {
 public:
  CpuKernels(const Routines& routines, GemmBackends backends);

  std::string describe() const override;
  int64_t batchInvariantRows() const override { return kMaxSmallM; }

  Tensor linear(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) const override;
  void addLinear(const Tensor& output, const Tensor& x, const Tensor& w) const override;
  Tensor linearInputGradient(const Tensor& gradOutput, const Tensor& w) const override;
  void addLinearWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x) const override;

  Tensor dequantize(const WeightMatrix& w, at::ScalarType dtype) const override;
  WeightMatrix quantizeNf4(const Tensor& values) const override;
  Tensor quantizedLinear(const Tensor& x, const WeightMatrix& w, const Tensor& bias,
                         const Tensor& residual) const override;

  Tensor rmsNorm(const Tensor& x, const Tensor& w, RmsNormSettings settings) const override;
  Tensor rmsNormBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& w, RmsNormSettings settings,
                         const Tensor& gradW, const Tensor& gradResidual) const override;
  void applyRope(const Tensor& heads, const Tensor& cos, const Tensor& sin, bool backward) const override;
  Tensor swiglu(const Tensor& gateUp) const override;
  Tensor swigluBackward(const Tensor& gradOutput, const Tensor& gateUp) const override;
  Tensor gelu(const Tensor& x) const override;
  Tensor geluBackward(const Tensor& gradOutput, const Tensor& x) const override;
  Tensor gate(const Tensor& x, const Tensor& gates, GateKind kind) const override;
  Tensor gateBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& gates, GateKind kind,
                      const Tensor& gradGates) const override;
  Tensor dropout(const Tensor& x, const Tensor& keys, Dropout dropout) const override;
  void scatterRows(const Tensor& pool, const Tensor& slots, const Tensor& rows, const Tensor& picks) const override;

  DeltaRuleInputs convolve(const ConvolutionInputs& inputs, const Recurrence& plan,
                           const CachePools* cache) const override;
  void convolveBackward(const Tensor& gradOutput, const ConvolutionInputs& inputs, const Recurrence& plan,
                        const Tensor& gradQkv, const Tensor& gradWeight) const override;
  DeltaRuleResult deltaRule(const DeltaRuleInputs& inputs, const Recurrence& plan, const CachePools* cache,
                            bool savesResidual) const override;
  DeltaRuleGradients deltaRuleBackward(const Tensor& gradOutput, const DeltaRuleInputs& inputs, const Tensor& residual,
                                       const Recurrence& plan) const override;

  Tensor route(const Tensor& logits, const Tensor& routes, bool renormalizes) const override;
  ExpertGroups groupByExpert(const Tensor& routes, int64_t experts) const override;
  Tensor groupedLinear(const Tensor& x, const WeightMatrix& w, const ExpertGroups& groups) const override;
  Tensor groupedInputGradient(const Tensor& gradOutput, const WeightMatrix& w,
                              const ExpertGroups& groups) const override;
  void addGroupedWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x,
                                const ExpertGroups& groups) const override;
  Tensor combineExperts(const Tensor& x, const ExpertGroups& groups, const Tensor& weights,
                        const Tensor& residual) const override;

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
  /// Calls `body` with the routines for the tensor's dtype.
  template <typename Body>
  void withRoutinesFor(const Tensor& tensor, Body body) const {
    tensor.scalar_type() == at::kBFloat16 ? body(routines_.bfloat16) : body(routines_.float32);
  }
  /// output = a b + bias + residual, by the small-M or the packed GEMM. `residual` has the strides of `output`.
  void multiply(const Tensor& output, const Tensor& a, const Tensor& b, const Tensor& bias,
                const Tensor& residual) const;
  /// `linear`, into `output`.
  void linearInto(const Tensor& output, const Tensor& x, const WeightMatrix& w, const Tensor& bias,
                  const Tensor& residual) const;
  void runSweep(const Sweep& sweep, const Tensor& like) const;
  GemmBackend backendFor(const Tensor& operand) const {
    return operand.scalar_type() == at::kBFloat16 ? backends_.bfloat16 : backends_.float32;
  }
  bool handlesHeadSize(int64_t size) const { return size % routines_.lanes == 0 && size <= kMaxHeadSize; }

  const Routines& routines_;
  GemmBackends backends_;
};

}  // namespace cohort::cpu
