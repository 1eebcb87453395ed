// Attention over a paged KV cache in plain ATen, for when no kernel can read the pages in place. It copies out the keys
// of a batch of sequences at a time, because the portable kernel's dozen launches for each would leave a GPU idle.
#pragma once

#include "native/kernels/kernels.h"

namespace cohort::cuda {

class GatheredAttention final : public Attention {
 public:
  GatheredAttention(const AttentionLayout& layout, const HeadFormat& heads, bool usesFlash, at::Device device);

  AttentionResult forward(const Qkv& inputs) const override;
  void backward(const Tensor&, const Qkv&, const AttentionResult&, const Qkv&) const override;

 private:
  struct Batch {
    Span queries;
    Tensor slots;
    /// Takes the batch's queries, and the keys and values in `slots`.
    std::function<AttentionResult(const Qkv&)> attend;
  };

  /// A leaf with the slots of all its keys.
  struct Sequence {
    AttentionSegment leaf;
    std::vector<int64_t> slots;
  };

  static Batch packed(std::span<const Sequence> sequences, bool usesFlash, at::Device device);
  static Batch padded(std::span<const Sequence> sequences, at::Device device);

  std::vector<Batch> batches_;
};

}  // namespace cohort::cuda
