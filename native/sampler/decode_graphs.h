// Decode steps as recorded graphs. A step is hundreds of short kernels, and a GPU runs them faster than the host can
// launch them one by one.
#pragma once

#include <map>

#include "native/model/decoder.h"
#include "native/sampler/kv_cache.h"

namespace cohort {

class DecodeGraphs {
 public:
  DecodeGraphs(const Decoder& decoder, const KvCache& cache) : decoder_(decoder), cache_(cache) {}

  /// Whether steps can be replayed, for rows that will have up to `ownKeys` keys of their own. Drops the graphs if the
  /// weights or the cache have moved, or if they were recorded for shorter rows.
  bool prepare(Weights& weights, int64_t ownKeys);
  /// The hidden states of one token for each row, good until the next step. Their keys go to `slots`.
  Tensor decode(Weights& weights, PackedTokens tokens, std::vector<int64_t> slots);
  void clear();

 private:
  struct Graph {
    /// Ids, positions, outputs and slots: [4, rows].
    Tensor inputs;
    std::shared_ptr<DecodeAttention> attention;
    Tensor hidden;
    Replay replay;
  };

  Graph& graphFor(int64_t rows);
  Replay record(Weights& weights, const Graph& graph);

  const Decoder& decoder_;
  const KvCache& cache_;
  /// What the graphs were recorded for.
  std::vector<const void*> addresses_;
  int64_t capacity_ = 0, ownKeys_ = 0;
  std::unique_ptr<Recorder> recorder_;
  /// By padded batch size.
  std::map<int64_t, Graph> graphs_;
};

}  // namespace cohort
