// Divides attention over a paged KV cache among thread blocks. Plain host code.
//
// A shared prefix is read once for all its rows (cascade attention), or else it is flattened into their block tables.
// Where there are too few tiles to fill the GPU, keys are split (split-KV). Both give a query several partial results.
#pragma once

#include <array>

#include "native/kernels/cuda/attention_tasks.h"
#include "native/kernels/kernels.h"

namespace cohort::cuda {

/// The last two take only passes in which every sequence has one query.
enum class PagedKernel { FlashInfer, Decode, PlainDecode };

/// See `Tiles`.
struct Tile {
  int32_t index, firstQuery, queries, keys, firstPartial, firstPage;
};

struct PagedPlan {
  /// By `TileKind`.
  std::array<std::vector<Tile>, kTileKinds> tiles;
  /// The block table, in which the keys of each run are consecutive.
  std::vector<int32_t> pages;
  /// See `MergeTask`.
  std::vector<int32_t> mergeStarts, mergeRows;
};

/// The lengths of a plan's arrays, or bounds on them.
struct PlanSizes {
  std::array<int64_t, kTileKinds> tiles = {};
  int64_t queries = 0, partials = 0, pages = 0;

  static PlanSizes of(const PagedPlan& plan);
  bool holds(const PlanSizes& other) const;
};

class PagedPlanner {
 public:
  PagedPlanner(const HeadFormat& heads, int64_t multiprocessors, PagedKernel kernel);

  PagedPlan plan(const AttentionLayout& layout) const;
  /// Holds the plan of any decode step within `bounds`.
  PlanSizes sizesFor(const DecodeBounds& bounds) const;

 private:
  /// Queries, and keys that start at a page of the plan's block table.
  struct Run {
    TileKind kind;
    Span queries;
    int64_t firstPage, keys;
  };

  /// The kind of every tile that has no mask.
  TileKind unmasked() const { return kernel_ == PagedKernel::FlashInfer ? TileKind::Shared : TileKind::Decode; }
  int64_t tilesOf(TileKind kind, int64_t queries) const;
  int64_t maxCascadeTiles(int64_t queries) const;
  std::vector<bool> chooseCascades(const AttentionLayout& layout, const std::vector<int64_t>& parents) const;
  std::vector<Run> runsOf(const AttentionLayout& layout, std::vector<int32_t>& pages) const;
  std::vector<Run> splitKeys(const std::vector<Run>& runs, int64_t pageSize) const;

  int64_t groupSize_, headSize_;
  /// How many tiles fill the GPU.
  int64_t fullTiles_;
  PagedKernel kernel_;
};

}  // namespace cohort::cuda
