// Attention that reads the pages of the KV cache in place, on FlashInfer's kernel for prefill and ours for decode.
#pragma once

#include "native/kernels/cuda/paged_plan.h"
#include "native/kernels/cuda/runtime.h"

namespace cohort::cuda {

class PagedAttention final : public DecodeAttention {
 public:
  /// As all the kernels but `PlainDecode` require.
  static bool suitsTensorCores(const HeadFormat& heads) {
    return heads.dtype == at::kBFloat16 && (heads.size == 64 || heads.size == 128 || heads.size == 256);
  }

  PagedAttention(const Runtime& runtime, PagedKernel kernel, const HeadFormat& heads, const AttentionLayout& layout);
  /// For CUDA graph capture: launches the same grids on the same tensors for every layout within `bounds`.
  PagedAttention(const Runtime& runtime, PagedKernel kernel, const HeadFormat& heads, const DecodeBounds& bounds);

  void update(const AttentionLayout& layout) override;
  AttentionResult forward(const Qkv& inputs) const override;
  AttentionResult forwardCached(const Tensor& q, const CachePools& cache) const override;
  void backward(const Tensor&, const Qkv&, const AttentionResult&, const Qkv&) const override;

 private:
  /// The plan's arrays, within one copy of the table.
  struct Arrays {
    std::array<Tiles, kTileKinds> tiles;
    int32_t *mergeStarts, *mergeRows, *pages;
  };

  PagedAttention(const Runtime& runtime, PagedKernel kernel, const HeadFormat& heads, int64_t pageSize);

  int64_t wordsBeforePages() const;
  Arrays arraysAt(int32_t* table) const;
  void allocate(const PlanSizes& sizes);
  void store(const PagedPlan& plan);

  Runtime runtime_;
  PagedKernel kernel_;
  PagedPlanner planner_;
  int64_t pageSize_;
  PlanSizes sizes_;
  /// All the arrays in one tensor, so that one copy uploads them.
  Tensor table_;
};

}  // namespace cohort::cuda
