// Attention over a prefix tree on ATen's variable-length flash attention, which allows one key span per sequence.
//
// So there is one call for the leaves and one for each depth of shared segments, merged by log-sum-exp. The backward of
// each call is given the merged output and log-sum-exp, which makes the summed gradient exact.
#pragma once

#include <optional>

#include "native/kernels/kernels.h"

namespace cohort::cuda {

class FlashAttention final : public Attention {
 public:
  static bool handles(const HeadFormat& heads) {
    return heads.dtype == at::kBFloat16 && heads.size % 8 == 0 && heads.size <= 256;
  }
  /// Whether there are leaves, and one mask suits them all.
  static bool handles(const AttentionLayout& layout);

  /// `layout` has no pages.
  FlashAttention(const AttentionLayout& layout, at::Device device);

  AttentionResult forward(const Qkv& inputs) const override;
  void backward(const Tensor& gradOutput, const Qkv& inputs, const AttentionResult& attended,
                const Qkv& gradients) const override;

 private:
  /// Some of a tensor's rows, in order.
  struct Rows {
    /// Undefined if they are the first `count`.
    Tensor index;
    int64_t count = 0;

    Rows(const std::vector<Span>& spans, at::Device device);
    Tensor of(const Tensor& all, int64_t dim = 0) const;
    void addTo(const Tensor& all, const Tensor& rows) const;
    /// Writes back what `of` gave, if that was a copy.
    void restore(const Tensor& all, const Tensor& rows, int64_t dim = 0) const;
  };

  /// One call of the operator, for segments whose queries are disjoint and in order. Its log-sum-exps are [H, T].
  class Level {
   public:
    Level(std::vector<AttentionSegment> segments, at::Device device);

    AttentionResult forward(const Qkv& inputs) const;
    void mergeInto(const AttentionResult& merged, const Qkv& inputs) const;
    void backward(const Tensor& gradOutput, const Qkv& inputs, const AttentionResult& merged,
                  const Qkv& gradients) const;

   private:
    /// The backward operator takes no key counts, so its keys must be packed with no gaps.
    struct PackedKeys {
      Rows rows;
      Tensor starts;
    };

    std::vector<AttentionSegment> segments_;
    Rows queries_;
    bool causal_;
    int64_t maxQueries_ = 0, maxKeys_ = 0;
    Tensor queryStarts_, keyStarts_, keyCounts_;
    /// Built on the first backward call, and reused by the other layers.
    mutable std::optional<PackedKeys> packed_;
  };

  /// The leaves, and then the shared segments by depth.
  std::vector<Level> levels_;
};

}  // namespace cohort::cuda
