// Kernel selection, and the kernels that are built from libtorch's operators.
#include "native/kernels/cuda/cuda_kernels.h"

#include <cfloat>

#include "native/kernels/cuda/flash_attention.h"
#include "native/kernels/cuda/gathered_attention.h"
#include "native/kernels/self_check.h"

namespace cohort::cuda {
namespace {

class CudaGraphCapturer final : public GraphCapturer {
 public:
  CudaGraphCapturer(const Runtime& runtime, PagedKernel kernel, const HeadFormat& heads)
      : runtime_(runtime), kernel_(kernel), heads_(heads), capture_(runtime.startCapturing()) {}

  std::shared_ptr<DecodeAttention> planDecode(const DecodeBounds& bounds) const override {
    return std::make_shared<PagedAttention>(runtime_, kernel_, heads_, bounds);
  }

  GraphReplay capture(const std::function<void()>& work) override { return capture_(work); }

 private:
  Runtime runtime_;
  PagedKernel kernel_;
  HeadFormat heads_;
  Capture capture_;
};

}  // namespace

void CudaKernels::disable(std::string_view kernel, const std::string& reason) { disabled_.emplace(kernel, reason); }

void CudaKernels::disableFaulty() {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    if (dtype == at::kBFloat16 && !runtime_.hasBfloat16) continue;
    // At once, so that a later check, such as that of graphs, runs on the fallback.
    checkKernels(*this, runtime_.device, dtype,
                 [&](const KernelCheck& failed) { disable(failed.kernel, "failed its self-check: " + failed.detail); });
  }
}

std::string CudaKernels::describe() const {
  std::string text = "cuda";
  if (!runtime_.launch) text += "; no fused kernels, paged attention or graphs (built without nvcc)";
  if (runtime_.launch && !runtime_.launchFlashInfer) text += "; slower paged attention (built without FlashInfer)";
  if (!runtime_.hasBfloat16) text += "; no flash attention or FlashInfer (older than sm_80)";
  for (const auto& [kernel, reason] : disabled_) text += "; tuned " + kernel + " off (" + reason + ")";
  return text;
}

void CudaKernels::addLinearWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x,
                                          at::ScalarType precision) const {
  if (precision != at::kBFloat16 || !runtime_.hasBfloat16 || !uses("weight-gradient")) {
    return Kernels::addLinearWeightGradient(gradW, gradOutput, x, precision);
  }
  // cuBLAS accumulates in float32 directly into the gradient, with no bf16 rounding and no temporary.
  Tensor sum = gradW;
  at::addmm_out(sum, sum, gradOutput.to(precision).t(), x.to(precision), at::kFloat);
}

bool CudaKernels::usesFlash(const HeadFormat& heads) const {
  return runtime_.hasBfloat16 && FlashAttention::handles(heads) && uses("attention");
}

std::optional<PagedKernel> CudaKernels::pagedKernel(const HeadFormat& heads, bool decodes) const {
  const bool hasFlashInfer = runtime_.launchFlashInfer && runtime_.hasBfloat16 && launches("paged-attention");
  if (hasFlashInfer && PagedAttention::handles(PagedKernel::FlashInfer, heads, decodes)) return PagedKernel::FlashInfer;
  if (launches("decode-attention") && PagedAttention::handles(PagedKernel::Decode, heads, decodes)) {
    return PagedKernel::Decode;
  }
  return std::nullopt;
}

std::shared_ptr<const Attention> CudaKernels::planAttention(AttentionLayout layout, const HeadFormat& heads) const {
  if (!layout.pages.empty() && !layout.segments.empty()) {
    bool decodes = true;
    layout.forEachLeaf([&](std::span<const AttentionSegment> chain) { decodes &= chain.back().queries.length == 1; });
    if (const auto kernel = pagedKernel(heads, decodes)) {
      return std::make_shared<PagedAttention>(runtime_, *kernel, heads, layout);
    }
    if (uses("attention")) return std::make_shared<GatheredAttention>(layout, heads, usesFlash(heads), runtime_.device);
  } else if (usesFlash(heads) && FlashAttention::handles(layout)) {
    return std::make_shared<FlashAttention>(layout, runtime_.device);
  }
  return Kernels::planAttention(std::move(layout), heads);
}

std::unique_ptr<GraphCapturer> CudaKernels::graphCapturer(const HeadFormat& heads) const {
  const auto kernel = pagedKernel(heads, /*decodes=*/true);
  if (!kernel || !uses("graphs")) return nullptr;
  return std::make_unique<CudaGraphCapturer>(runtime_, *kernel, heads);
}

Tensor CudaKernels::sumOfSquares(const Tensor& flat) const {
  if (!uses("adamw")) return Kernels::sumOfSquares(flat);
  return at::linalg_vector_norm(flat).to(at::kDouble).square();
}

void CudaKernels::adamw(const AdamwState& state, const AdamwUpdate& update) const {
  if (!uses("adamw") || state.weights.numel() == 0) return Kernels::adamw(state, update);
  // The operator reads the step and the scale from the device as float32. It does not increment the step, and it
  // divides the gradient by the scale.
  const Tensor step = at::full({}, update.step, state.weights.options());
  const Tensor divisor = at::full({}, std::min<double>(1 / update.gradientScale, FLT_MAX), state.weights.options());
  at::_fused_adamw_({state.weights}, {state.gradient}, {state.firstMoment}, {state.secondMoment}, {}, {step},
                    update.learningRate, update.beta1, update.beta2, update.weightDecay, update.epsilon,
                    /*amsgrad=*/false, /*maximize=*/false, divisor);
  state.gradient.zero_();
}

}  // namespace cohort::cuda
