#include "native/kernels/cuda/tree_attention.h"

#include <cmath>

#include "native/kernels/cuda/operands.h"

namespace cohort::cuda {
namespace {

constexpr int64_t kBlocksPerMultiprocessor = 2;

TreeCall callOf(const Qkv& inputs, const AttentionResult& attended) {
  const auto& [q, k, v] = inputs;
  TORCH_INTERNAL_ASSERT(formatOf({q, k, v, attended.output}, q.size(2)).isAligned);
  return {headsOf(q),
          headsOf(k),
          headsOf(v),
          headsOf(attended.output),
          address<float>(attended.logSumExp),
          nullptr,
          nullptr,
          0,
          sizeOf(q, 0),
          sizeOf(q, 1),
          sizeOf(k, 1),
          sizeOf(q, 2),
          static_cast<float>(1 / std::sqrt(q.size(2)))};
}

template <typename Call>
Call withTiles(Call call, const Tensor& tiles, const Tensor& ranges) {
  call.tiles = address<TreeTile>(tiles), call.ranges = address<TreeRange>(ranges);
  call.tileCount = tiles.nbytes() / sizeof(TreeTile);
  return call;
}

}  // namespace

bool TreeAttention::handles(const AttentionLayout& layout, const HeadFormat& heads) {
  const int64_t group = heads.heads / heads.keyHeads;
  return heads.dtype == at::kBFloat16 && (heads.size == 64 || heads.size == 128) &&
         layout.queries() * group * group < TreeRange::kNoMask;
}

TreeAttention::TreeAttention(const Runtime& runtime, const HeadFormat& heads, AttentionLayout layout)
    : runtime_(runtime),
      layout_(std::move(layout)),
      group_(heads.heads / heads.keyHeads),
      byQueries_(uploaded(planQueryTiles(layout_, group_))) {}

TreeAttention::Uploaded TreeAttention::uploaded(const TreePlan& plan) const {
  const at::Device gpu = runtime_.device;
  return {toTensor(plan.tiles, gpu), toTensor(plan.ranges, gpu), toTensor(plan.sums, gpu), plan.partials};
}

AttentionResult TreeAttention::forward(const Qkv& inputs) const {
  const Tensor& q = inputs.q;
  const AttentionResult result{q.new_empty(q.sizes()), emptyFloats({q.size(0), q.size(1)}, q)};
  runtime_.launch(TreeForwardTask{withTiles(callOf(inputs, result), byQueries_.tiles, byQueries_.ranges)});
  return result;
}

void TreeAttention::backward(const Tensor& gradOutput, const Qkv& inputs, const AttentionResult& attended,
                             const Qkv& gradients) const {
  const auto& [q, k, v] = gradients;
  TORCH_INTERNAL_ASSERT(formatOf({inputs.q, gradOutput, q, k, v}, q.size(2)).isAligned);
  if (!byKeys_) {
    const int64_t fullTiles = divideUp(kBlocksPerMultiprocessor * runtime_.multiprocessors, k.size(1));
    byKeys_ = uploaded(planKeyTiles(layout_, group_, k.size(0), fullTiles));
  }
  const Tensor statistics = emptyFloats({q.size(0), q.size(1), 2}, q);
  const Tensor partials = k.new_empty({byKeys_->partials * kTreeTile, 2 * k.size(1), k.size(2)});
  const TreeBackwardCall call{callOf(inputs, attended),   headsOf(gradOutput), headsOf(q), headsOf(k), headsOf(v),
                              address<float>(statistics), headsOf(partials)};
  runtime_.launch(TreeQueryGradientTask{withTiles(call, byQueries_.tiles, byQueries_.ranges)});
  runtime_.launch(TreeKeyGradientTask{withTiles(call, byKeys_->tiles, byKeys_->ranges)});
  runtime_.launch(TreeSumTask{withTiles(call, byKeys_->sums, {})});
}

}  // namespace cohort::cuda
