// Divides attention over a prefix tree among thread blocks. Plain host code.
#pragma once

#include "native/kernels/attention_layout.h"
#include "native/kernels/cuda/attention_tasks.h"

namespace cohort::cuda {

struct TreePlan {
  /// A GPU starts blocks in order, so the long ones come early.
  std::vector<TreeTile> tiles;
  std::vector<TreeRange> ranges;
  /// For `TreeSumTask`: the tiles of keys whose queries are split, and how many tiles of partial results they have.
  std::vector<TreeTile> sums = {};
  int32_t partials = 0;
};

/// Tiles of packed queries, for `group` query heads in a GQA group.
TreePlan planQueryTiles(const AttentionLayout& layout, int64_t group);

/// Tiles of all the `keys`. A prompt's keys meet the queries of its whole group, so a tile that would keep the others
/// waiting is split. `fullTiles` is how many fill the GPU.
TreePlan planKeyTiles(const AttentionLayout& layout, int64_t group, int64_t keys, int64_t fullTiles);

}  // namespace cohort::cuda
