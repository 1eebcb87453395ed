#include "native/kernels/cuda/paged_attention.h"

#include <cmath>
#include <numeric>

#include "native/kernels/cuda/upload.h"

namespace cohort::cuda {
namespace {

constexpr int32_t* Tiles::* kTileArrays[] = {&Tiles::ids,  &Tiles::index,        &Tiles::firstQuery, &Tiles::queries,
                                             &Tiles::keys, &Tiles::firstPartial, &Tiles::firstPage};

Array arrayOf(const Tensor& tensor) { return {tensor.data_ptr(), tensor.scalar_type() == at::kBFloat16}; }

/// FlashInfer loads 16 bytes at a time, and keeps strides in 32 bits.
bool suitsFlashInfer(const Tensor& heads) {
  const auto suits = [](int64_t stride) { return stride % 8 == 0 && stride <= UINT32_MAX; };
  return reinterpret_cast<uintptr_t>(heads.data_ptr()) % 16 == 0 && suits(heads.stride(0)) && suits(heads.stride(1));
}

}  // namespace

bool PagedAttention::handles(PagedKernel kernel, const HeadFormat& heads, bool decodes) {
  if (kernel == PagedKernel::Decode) return decodes && heads.size <= DecodeAttentionTask::kMaxHeadSize;
  return heads.dtype == at::kBFloat16 && (heads.size == 64 || heads.size == 128 || heads.size == 256);
}

PagedAttention::PagedAttention(const Runtime& runtime, PagedKernel kernel, const HeadFormat& heads,
                               const AttentionLayout& layout)
    : runtime_(runtime),
      kernel_(kernel),
      planner_(heads, runtime.multiprocessors, kernel == PagedKernel::FlashInfer),
      pageSize_(layout.pageSize) {
  const PagedPlan plan = planner_.plan(layout);
  allocate(PlanSizes::of(plan));
  store(plan);
}

PagedAttention::PagedAttention(const Runtime& runtime, PagedKernel kernel, const HeadFormat& heads,
                               const DecodeBounds& bounds)
    : runtime_(runtime),
      kernel_(kernel),
      planner_(heads, runtime.multiprocessors, kernel == PagedKernel::FlashInfer),
      pageSize_(bounds.pageSize) {
  allocate(planner_.sizesFor(bounds));
}

void PagedAttention::update(const AttentionLayout& layout) {
  const PagedPlan plan = planner_.plan(layout);
  TORCH_INTERNAL_ASSERT(layout.pageSize == pageSize_ && sizes_.holds(PlanSizes::of(plan)),
                        "a decode step is outside the bounds of its CUDA graph");
  store(plan);
}

/// Each kind of tile has a count, its arrays, and the last entry of `firstPage`.
int64_t PagedAttention::wordsBeforePages() const {
  return std::reduce(sizes_.tiles.begin(), sizes_.tiles.end()) * std::ssize(kTileArrays) + 2 * kTileKinds +
         sizes_.queries + 1 + sizes_.partials;
}

PagedAttention::Arrays PagedAttention::arraysAt(int32_t* table) const {
  const auto take = [&](int64_t count) { return std::exchange(table, table + count); };
  Arrays arrays{};
  for (int kind = 0; kind < kTileKinds; ++kind) {
    Tiles& tiles = arrays.tiles[kind];
    tiles.capacity = sizes_.tiles[kind];
    tiles.count = take(1);
    for (const auto array : kTileArrays) tiles.*array = take(tiles.capacity + (array == &Tiles::firstPage));
  }
  arrays.mergeStarts = take(sizes_.queries + 1);
  arrays.mergeRows = take(sizes_.partials);
  // Last, so that a copy can leave out the unused part.
  arrays.pages = table;
  return arrays;
}

void PagedAttention::allocate(const PlanSizes& sizes) {
  sizes_ = sizes;
  table_ = at::empty({wordsBeforePages() + sizes.pages}, at::dtype(at::kInt).device(runtime_.device));
}

void PagedAttention::store(const PagedPlan& plan) {
  std::vector<int32_t> table(wordsBeforePages() + plan.pages.size());
  const Arrays arrays = arraysAt(table.data());
  for (int kind = 0; kind < kTileKinds; ++kind) {
    const Tiles& tiles = arrays.tiles[kind];
    for (const Tile& tile : plan.tiles[kind]) {
      const int32_t i = (*tiles.count)++;
      tiles.ids[i] = i;
      tiles.index[i] = tile.index;
      tiles.firstQuery[i] = tile.firstQuery;
      tiles.queries[i] = tile.queries;
      tiles.keys[i] = tile.keys;
      tiles.firstPartial[i] = tile.firstPartial;
      tiles.firstPage[i] = tile.firstPage;
    }
    tiles.firstPage[tiles.capacity] = plan.pages.size();
  }
  std::ranges::copy(plan.mergeStarts, arrays.mergeStarts);
  std::ranges::copy(plan.mergeRows, arrays.mergeRows);
  std::ranges::copy(plan.pages, arrays.pages);
  upload(table, table_);
}

AttentionResult PagedAttention::forward(const Qkv& inputs) const {
  const auto& [q, k, v] = inputs;
  TORCH_INTERNAL_ASSERT(q.size(0) == sizes_.queries && k.strides() == v.strides());
  for (const Tensor& tensor : {q, k, v}) {
    TORCH_INTERNAL_ASSERT(tensor.device() == runtime_.device && tensor.dtype() == q.dtype() && tensor.stride(2) == 1);
    TORCH_INTERNAL_ASSERT(kernel_ != PagedKernel::FlashInfer || suitsFlashInfer(tensor));
  }
  const int32_t heads = q.size(1), size = q.size(2);
  const auto allocateRows = [&](int64_t rows) {
    return AttentionResult{at::empty({rows, heads, size}, q.options()),
                           at::empty({rows, heads}, q.options().dtype(at::kFloat))};
  };
  const AttentionResult partials = allocateRows(sizes_.partials), merged = allocateRows(sizes_.queries);
  const Arrays arrays = arraysAt(table_.mutable_data_ptr<int32_t>());
  PagedCall call{.q = arrayOf(q),
                 .k = arrayOf(k),
                 .v = arrayOf(v),
                 .queryStride = q.stride(0),
                 .queryHeadStride = q.stride(1),
                 .slotStride = k.stride(0),
                 .keyHeadStride = k.stride(1),
                 .heads = heads,
                 .keyHeads = static_cast<int32_t>(k.size(1)),
                 .headSize = size,
                 .pageSize = static_cast<int32_t>(pageSize_),
                 .scale = static_cast<float>(1 / std::sqrt(size)),
                 .pages = arrays.pages,
                 .tiles = {},
                 .partials = {arrayOf(partials.output), partials.logSumExp.mutable_data_ptr<float>()}};
  for (int kind = 0; kind < kTileKinds; ++kind) {
    call.tiles = arrays.tiles[kind];
    if (call.tiles.capacity == 0) continue;
    if (kernel_ == PagedKernel::FlashInfer) {
      runtime_.launchFlashInfer(static_cast<TileKind>(kind), call);
    } else {
      runtime_.launch(DecodeAttentionTask{call}, int64_t{call.tiles.capacity} * heads, DecodeAttentionTask::kLanes);
    }
  }
  runtime_.launch(MergeTask{call.partials, arrays.mergeStarts, arrays.mergeRows, arrayOf(merged.output),
                            merged.logSumExp.mutable_data_ptr<float>(), heads, size},
                  sizes_.queries * heads, size);
  return merged;
}

void PagedAttention::backward(const Tensor&, const Qkv&, const AttentionResult&, const Qkv&) const {
  TORCH_INTERNAL_ASSERT(false, "attention over pages has no backward pass");
}

}  // namespace cohort::cuda
