// A decode step's attention where there is no flash operator: in float32, or before sm_80. It gathers each row's keys
// and takes many rows at once, because the portable kernel's dozen launches for every row would leave a GPU idle.
#pragma once

#include "native/kernels/kernels.h"

namespace cohort::cuda {

class GatheredAttention final : public Attention {
 public:
  /// Whether every member has one query.
  static bool handles(const AttentionLayout& layout);

  GatheredAttention(AttentionLayout layout, at::Device device);

  Attended forward(const Qkv& inputs) const override;
  void backward(const Tensor& gradOutput, const Qkv& inputs, const Attended& attended,
                const Qkv& gradients) const override {
    Kernels().attendBackward(gradOutput, inputs, attended, layout_, gradients);
  }

 private:
  AttentionLayout layout_;
  /// Both [rows, most keys]. Padding points at a key of the row's own, since unused slots may hold anything.
  Tensor keys_, isPadding_;
};

}  // namespace cohort::cuda
