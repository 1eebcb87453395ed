// The choice of attention kernels, the self-check, and the optimizer.
#include "native/kernels/cuda/cuda_kernels.h"

#include <cmath>

#include "native/kernels/cuda/flash_attention.h"
#include "native/kernels/cuda/gathered_attention.h"
#include "native/kernels/cuda/operands.h"
#include "native/kernels/cuda/tree_attention.h"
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
  if (runtime_.launch && !runtime_.launchFlashInfer) text += "; slower prefill (built without FlashInfer)";
  if (!runtime_.hasBfloat16) text += "; no kernels on tensor cores (older than sm_80)";
  for (const auto& [kernel, reason] : disabled_) text += "; tuned " + kernel + " off (" + reason + ")";
  return text;
}

bool CudaKernels::usesFlash(const HeadFormat& heads) const {
  return runtime_.hasBfloat16 && FlashAttention::handles(heads) && uses("attention");
}

std::optional<PagedKernel> CudaKernels::decodeKernel(const HeadFormat& heads) const {
  if (usesTensorCores("decode-attention") && PagedAttention::suitsTensorCores(heads)) return PagedKernel::Decode;
  if (launches("plain-decode-attention") && heads.size <= PlainDecodeTask::kMaxHeadSize)
    return PagedKernel::PlainDecode;
  return std::nullopt;
}

std::shared_ptr<const Attention> CudaKernels::planAttention(AttentionLayout layout, const HeadFormat& heads) const {
  if (!layout.pages.empty() && !layout.segments.empty()) {
    bool decodes = true;
    layout.forEachLeaf([&](std::span<const AttentionSegment> chain) { decodes &= chain.back().queries.length == 1; });
    std::optional<PagedKernel> kernel = decodes ? decodeKernel(heads) : std::nullopt;
    if (!kernel && runtime_.launchFlashInfer && usesTensorCores("paged-attention") &&
        PagedAttention::suitsTensorCores(heads)) {
      kernel = PagedKernel::FlashInfer;
    }
    if (kernel) return std::make_shared<PagedAttention>(runtime_, *kernel, heads, layout);
    if (uses("attention")) return std::make_shared<GatheredAttention>(layout, heads, usesFlash(heads), runtime_.device);
  } else if (usesTensorCores("tree-attention") && TreeAttention::handles(layout, heads)) {
    return std::make_shared<TreeAttention>(runtime_, heads, std::move(layout));
  } else if (usesFlash(heads) && FlashAttention::handles(layout)) {
    return std::make_shared<FlashAttention>(layout, runtime_.device);
  }
  return Kernels::planAttention(std::move(layout), heads);
}

std::unique_ptr<GraphCapturer> CudaKernels::graphCapturer(const HeadFormat& heads) const {
  // Only our own kernels can follow the KV cache when it moves.
  const std::optional<PagedKernel> kernel = decodeKernel(heads);
  if (!kernel || !fusesHeads(heads.size, heads.turned) || !uses("graphs")) return nullptr;
  return std::make_unique<CudaGraphCapturer>(runtime_, *kernel, heads);
}

Tensor CudaKernels::sumOfSquares(const Tensor& flat) const {
  if (!uses("adamw")) return Kernels::sumOfSquares(flat);
  return at::linalg_vector_norm(flat).to(at::kDouble).square();
}

void CudaKernels::adamw(const AdamwState& state, const AdamwUpdate& update) const {
  if (!launches("adamw")) return Kernels::adamw(state, update);
  const auto& [weights, gradient, first, second] = state;
  const auto single = [](double factor) { return static_cast<float>(factor); };
  runtime_.launch(AdamwTask{formatOf({weights, gradient, first, second}, weights.numel()), address<float>(weights),
                            address<float>(gradient), address<float>(first), address<float>(second), weights.numel(),
                            single(update.gradientScale), single(1 - update.beta1), single(update.beta2),
                            single(1 - update.beta2), single(1 / std::sqrt(update.secondCorrection())),
                            single(update.epsilon), single(update.decay()), single(update.stepSize())});
}

}  // namespace cohort::cuda
