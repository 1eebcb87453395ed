// Packs a batch into micro-batches. Each is a forest of prefix trees, so a token that rows share is computed once.
#pragma once

#include "native/loss/batch.h"
#include "native/loss/token_weights.h"
#include "native/model/decoder.h"

namespace cohort {

/// Outputs that the LM head handles together, and the scored tokens that they predict. No loss couples two blocks.
struct HeadBlock {
  Span outputs, scored;
};

/// The packed tokens of one forward pass.
struct MicroBatch {
  /// Its outputs are the positions that predict the scored tokens. Within a block, the rows that predict the same token
  /// from the same position share one.
  PackedTokens tokens;
  /// For each output, the token that it predicts.
  std::vector<int64_t> targets;
  /// For each scored token, its token and row index in the batch, and its output, counted from the start of its block.
  std::vector<int64_t> scoredTokens, scoredRows, scoredOutputs;
  std::vector<HeadBlock> blocks;
  /// Only with `Coupling::Groups`: one for each block. Its scored tokens then have an output each.
  std::vector<GroupPositions> groups;
  /// The token before each, or -1, and each row with its last token.
  std::vector<int64_t> parents;
  std::vector<std::pair<int64_t, int64_t>> rowEnds;
};

/// The scored tokens that the loss needs at one time.
enum class Coupling { None, Rows, Groups };

struct Packing {
  /// The token budget of a micro-batch. A longer row, or a longer group under `Coupling::Groups`, gets one of its own.
  int64_t tokens = 4096;
  /// The most outputs in a block, unless one row or group that the loss couples has more.
  int64_t headSlice = 512;
  /// See `PrefixTree`.
  int64_t minSharedTokens = 1;
  bool mergesRows = true;
  Coupling coupling = Coupling::None;
  /// Rows whose activations are here get separate micro-batches, which come first and may exceed the budget by its
  /// `spareTokens`. It may be null.
  KeptActivations* kept = nullptr;
  /// For LoRA dropout. Sampling has none, so `kept` is then ignored.
  std::optional<uint64_t> dropoutSeed = {};
  /// Whether every token of every row goes through the model, even if it predicts nothing, so that all have routes.
  bool feedsAll = false;
  /// Whether the rows take the routes that the batch has for them.
  bool replaysRoutes = true;
};

/// Leaves out the rows that have no scored token, unless it `feedsAll`. The result points into `batch`.
std::vector<MicroBatch> planMicroBatches(const Batch& batch, const ModelSpec& spec, const Packing& packing);

}  // namespace cohort
