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

  void addLinearWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x,
                               at::ScalarType precision) const override;

  Tensor rmsNorm(const Tensor& x, const Tensor& w, double epsilon) const override;
  Tensor rmsNormBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& w, double epsilon,
                         const Tensor& gradW, const Tensor& gradResidual) const override;
  void applyRope(const Tensor& heads, const Tensor& cos, const Tensor& sin, bool backward) const override;
  Tensor swiglu(const Tensor& gateUp) const override;
  Tensor swigluBackward(const Tensor& gradOutput, const Tensor& gateUp) const override;
  Tensor dropout(const Tensor& x, const Tensor& keys, Dropout dropout) const override;

  std::shared_ptr<const Attention> planAttention(AttentionLayout layout, const HeadFormat& heads) const override;
  std::unique_ptr<GraphCapturer> graphCapturer(const HeadFormat& heads) const override;
  /// A level of a tree costs a dozen launches in each layer, and flash attention works in tiles of 64 or 128 keys.
  int64_t minSharedTokens() const override { return 64; }

  TokenScores scoreTokens(const Tensor& logits, const Tensor& targets, double temperature) const override;
  Tensor scoreTokensBackward(const Tensor& logits, const Tensor& targets, double temperature, const TokenScores& scores,
                             const Tensor& gradLogprob, const Tensor& gradEntropy) const override;
  std::vector<SampledToken> sampleTokens(const Tensor& logits, std::span<const TokenRequest> requests) const override;

  Tensor sumOfSquares(const Tensor& flat) const override;
  void adamw(const AdamwState& state, const AdamwUpdate& update) const override;

 private:
  bool uses(std::string_view kernel) const { return !disabled_.contains(kernel); }
  bool launches(std::string_view kernel) const { return runtime_.launch && uses(kernel); }
  bool usesFlash(const HeadFormat& heads) const;
  /// The fastest kernel that reads pages in place, if any. `decodes`: every sequence has one query.
  std::optional<PagedKernel> pagedKernel(const HeadFormat& heads, bool decodes) const;
  /// The address of a tensor that a task may read or write; null for an undefined one.
  void* address(const Tensor& tensor) const;
  Array array(const Tensor& tensor) const;
  template <typename T>
  T* elements(const Tensor& tensor) const {
    TORCH_INTERNAL_ASSERT(!tensor.defined() || tensor.scalar_type() == c10::CppTypeToScalarType<T>::value);
    return static_cast<T*>(address(tensor));
  }

  Runtime runtime_;
  std::map<std::string, std::string, std::less<>> disabled_;
};

}  // namespace cohort::cuda
