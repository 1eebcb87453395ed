#include "native/kernels/cuda/paged_attention.h"

#include <cmath>
#include <numeric>

#include "native/kernels/cuda/operands.h"

namespace cohort::cuda {
namespace {

constexpr int32_t* Tiles::* kTileArrays[] = {&Tiles::ids,  &Tiles::index,        &Tiles::firstQuery, &Tiles::queries,
                                             &Tiles::keys, &Tiles::firstPartial, &Tiles::firstPage};

}  // namespace

PagedAttention::PagedAttention(const Runtime& runtime, PagedKernel kernel, const HeadFormat& heads, int64_t pageSize)
    : runtime_(runtime), kernel_(kernel), planner_(heads, runtime.multiprocessors, kernel), pageSize_(pageSize) {}

PagedAttention::PagedAttention(const Runtime& runtime, PagedKernel kernel, const HeadFormat& heads,
                               const AttentionLayout& layout)
    : PagedAttention(runtime, kernel, heads, layout.pageSize) {
  const PagedPlan plan = planner_.plan(layout);
  allocate(PlanSizes::of(plan));
  store(plan);
}

PagedAttention::PagedAttention(const Runtime& runtime, PagedKernel kernel, const HeadFormat& heads,
                               const DecodeBounds& bounds)
    : PagedAttention(runtime, kernel, heads, bounds.pageSize) {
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
  return forwardCached(inputs.q, {std::array{inputs.k, inputs.v}, {}});
}

AttentionResult PagedAttention::forwardCached(const Tensor& q, const CachePools& cache) const {
  const Tensor &k = cache.pools[0], &v = cache.pools[1];
  const int32_t heads = q.size(1), size = q.size(2);
  const Format format = formatOf({q, k, v}, size);
  TORCH_INTERNAL_ASSERT(q.size(0) == sizes_.queries && k.strides() == v.strides());
  TORCH_INTERNAL_ASSERT(kernel_ == PagedKernel::PlainDecode || format.isAligned);
  // FlashInfer keeps strides in 32 bits.
  TORCH_INTERNAL_ASSERT(kernel_ != PagedKernel::FlashInfer || k.stride(1) <= UINT32_MAX);
  const auto allocateRows = [&](int64_t rows) {
    return AttentionResult{q.new_empty({rows, heads, size}), emptyFloats({rows, heads}, q)};
  };
  const AttentionResult partials = allocateRows(sizes_.partials), merged = allocateRows(sizes_.queries);
  const Arrays arrays = arraysAt(address<int32_t>(table_));
  PagedCall call{.format = format,
                 .q = headsOf(q),
                 .k = poolOf(cache, 0),
                 .v = poolOf(cache, 1),
                 .heads = heads,
                 .keyHeads = sizeOf(k, 1),
                 .headSize = size,
                 .pageSize = static_cast<int32_t>(pageSize_),
                 .scale = static_cast<float>(1 / std::sqrt(size)),
                 .pages = arrays.pages,
                 .tiles = {},
                 .partials = {address(partials.output), address<float>(partials.logSumExp)}};
  for (int kind = 0; kind < kTileKinds; ++kind) {
    call.tiles = arrays.tiles[kind];
    if (call.tiles.capacity == 0) continue;
    if (kernel_ == PagedKernel::FlashInfer) {
      runtime_.launchFlashInfer(static_cast<TileKind>(kind), call);
    } else {
      runtime_.launch(kernel_ == PagedKernel::Decode ? Task(DecodeTask{call}) : PlainDecodeTask{call});
    }
  }
  runtime_.launch(MergeTask{format, call.partials, arrays.mergeStarts, arrays.mergeRows, address(merged.output),
                            address<float>(merged.logSumExp), sizeOf(q, 0), heads, size});
  return merged;
}

void PagedAttention::backward(const Tensor&, const Qkv&, const AttentionResult&, const Qkv&) const {
  TORCH_INTERNAL_ASSERT(false, "attention over pages has no backward pass");
}

}  // namespace cohort::cuda
