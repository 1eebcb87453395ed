// The arguments of the attention kernels. See tasks.h.
//
// A query and each head of one GQA group make a packed query, so that they all use one read of the keys.
#pragma once

#include "native/kernels/arguments.h"

namespace cohort::cuda {

/// The dtype of a task's activations, and whether every row of them can be accessed 16 bytes at a time.
struct Format {
  bool bfloat16, isAligned;
};

/// One entry of `CachePools::locations`.
struct PoolLocation {
  void* data;
  int64_t headStride;
};

/// Keys or values in the KV cache. Strides are in elements.
struct Pool {
  PoolLocation location;
  /// If not null, the kernel reads the location from here.
  const PoolLocation* current;
  int64_t slotStride;
};

/// [tokens, heads, size], with strides in elements.
struct Heads {
  void* data;
  int64_t tokenStride, headStride;
};

// Attention over a paged KV cache takes two steps: each tile writes partial results, which are merged for each query.

enum class TileKind {
  /// On our kernels, with no mask.
  Decode,
  /// On FlashInfer's, with no mask.
  Shared,
  Causal
};
inline constexpr int kTileKinds = 3;

/// The packed queries in a tile, on tensor cores.
constexpr int tileSize(TileKind kind, int headSize) {
  return kind == TileKind::Decode ? 16 : kind == TileKind::Shared || headSize > 128 ? 64 : 128;
}

/// The tiles of one launch, with an entry for each in every array. A tile belongs to a run of queries and keys.
struct Tiles {
  /// The arrays have room for `capacity` tiles, of which the first `*count` exist.
  int32_t capacity;
  int32_t* count;
  /// 0, 1, 2..., for FlashInfer's map from tiles to runs.
  int32_t* ids;
  /// Which of its run's tiles this is.
  int32_t* index;
  int32_t *firstQuery, *queries, *keys;
  /// The row of the partial results for the run's first query.
  int32_t* firstPartial;
  /// An index into the block table. Entry `capacity` is the table's length.
  int32_t* firstPage;
};

/// Outputs [rows, H, d] and base-2 log-sum-exps [rows, H], each over some of a query's keys.
struct Partials {
  void* outputs;
  float* logSumExps;
};

struct PagedCall {
  Format format;
  Heads q;
  Pool k, v;
  int32_t heads, keyHeads, headSize, pageSize;
  float scale;
  int32_t* pages;
  Tiles tiles;
  Partials partials;
};

/// Decode tiles in bfloat16 on tensor cores, with one warp for each tile and key head.
struct DecodeTask : PagedCall {
  static constexpr int kWarpsPerMultiprocessor = 8;
};

/// Decode tiles of one query in any dtype, with one warp for each tile and head.
struct PlainDecodeTask : PagedCall {
  static constexpr int kMaxHeadSize = 256;
};

/// Merges partial results by their log-sum-exps.
struct MergeTask {
  Format format;
  Partials partials;
  /// Query i has the partial results `rows[starts[i]]` to `rows[starts[i + 1] - 1]`.
  const int32_t *starts, *rows;
  void* output;
  /// In base e.
  float* logSumExp;
  int32_t queries, heads, headSize;
};

// Attention over a prefix tree, in bfloat16. A thread block holds a tile of packed queries or of keys, and walks
// through the ranges of the other kind that the tile meets. Packed query r is head r % G of its group in token r / G.

inline constexpr int kTreeTile = 64;

/// Token i sees the keys up to i + `diagonal`.
struct TreeRange {
  static constexpr int32_t kNoMask = 1 << 30;

  int32_t first, end, diagonal;
};

struct TreeTile {
  int32_t first, count, firstRange, endRange;
  /// For a tile of keys that has only some of its queries, the tile of `partials` that it writes. Otherwise -1.
  int32_t partial;
};

struct TreeCall {
  Heads q, k, v, output;
  /// [tokens, heads], in base e.
  float* logSumExp;
  const TreeTile* tiles;
  const TreeRange* ranges;
  int32_t tileCount, tokens, heads, keyHeads, headSize;
  float scale;
};

struct TreeForwardTask : TreeCall {};

struct TreeBackwardCall : TreeCall {
  Heads gradOutput, gradQ, gradK, gradV;
  /// [keyHeads, packed queries, 2]: the base-2 log-sum-exp, and the output's dot product with its gradient.
  float* statistics;
  /// The heads are those of the keys' gradient, and then those of the values'.
  Heads partials;
};

/// Also writes the statistics.
struct TreeQueryGradientTask : TreeBackwardCall {};
struct TreeKeyGradientTask : TreeBackwardCall {};
/// Gives each tile's keys the sum of the tiles of `partials` from its `firstRange` up to its `endRange`.
struct TreeSumTask : TreeBackwardCall {};

}  // namespace cohort::cuda
