// Attention through ATen's variable-length flash operator, which gives each run of queries one run of keys.
//
// A query here has two: its member's own and its group's shared ones. So there are two calls, merged through their
// log-sum-exps. Each part's backward is given the merged output and log-sum-exp, which makes their sum exact.
#pragma once

#include <optional>

#include "native/kernels/kernels.h"

namespace cohort::cuda {

class FlashAttention final : public DecodeAttention {
 public:
  static bool handles(const HeadFormat& heads) {
    return heads.dtype == at::kBFloat16 && heads.size % 8 == 0 && heads.size <= 256;
  }

  FlashAttention(const AttentionLayout& layout, at::Device device);
  /// Makes the same calls on the same tensors for every layout within `bounds`.
  FlashAttention(const DecodeBounds& bounds, at::Device device);

  void update(const AttentionLayout& layout) override;
  Attended forward(const Qkv& inputs) const override;
  void backward(const Tensor& gradOutput, const Qkv& inputs, const Attended& attended,
                const Qkv& gradients) const override;

 private:
  /// The backward operator takes no key counts, so its keys have to lie end to end.
  struct PackedKeys {
    Tensor starts;
    /// Undefined if they lie so already.
    Tensor index;
    int64_t count = 0;
  };

  /// One call of the operator.
  struct Part {
    bool causal = false;
    std::vector<AttentionMember> runs;
    int64_t mostQueries = 0, mostKeys = 0;
    /// Views of `table_`.
    Tensor queryStarts, keyStarts, keyCounts;
    /// Made by the first layer that goes backward.
    mutable std::optional<PackedKeys> packed;

    /// The log-sum-exp is [H, T].
    Attended forward(const Qkv& inputs) const;
    void backward(const Tensor& gradOutput, const Qkv& inputs, const Attended& merged, const Qkv& gradients) const;
    PackedKeys packKeys() const;
  };

  void readRuns(const AttentionLayout& layout);
  void allocate(int64_t ownRuns, int64_t sharedRuns, at::Device device);
  void upload() const;

  Part own_, shared_;
  /// Every index of both parts, so that one copy sends them.
  Tensor table_;
};

}  // namespace cohort::cuda
