// Attention over a prefix tree on our own kernels, for training and scoring.
#pragma once

#include <optional>

#include "native/kernels/cuda/runtime.h"
#include "native/kernels/cuda/tree_plan.h"

namespace cohort::cuda {

class TreeAttention final : public Attention {
 public:
  static bool handles(const AttentionLayout& layout, const HeadFormat& heads);

  /// `layout` has no pages.
  TreeAttention(const Runtime& runtime, const HeadFormat& heads, AttentionLayout layout);

  AttentionResult forward(const Qkv& inputs) const override;
  void backward(const Tensor& gradOutput, const Qkv& inputs, const AttentionResult& attended,
                const Qkv& gradients) const override;

 private:
  /// A `TreePlan` on the device.
  struct Uploaded {
    Tensor tiles, ranges, sums;
    int64_t partials;
  };

  Uploaded uploaded(const TreePlan& plan) const;

  Runtime runtime_;
  AttentionLayout layout_;
  int64_t group_;
  Uploaded byQueries_;
  /// Made in the first backward call, and reused by the other layers.
  mutable std::optional<Uploaded> byKeys_;
};

}  // namespace cohort::cuda
