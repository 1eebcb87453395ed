// Decode steps as CUDA graphs. A step is hundreds of short kernels, and a GPU runs them faster than the host can launch
// them one by one.
#pragma once

#include <map>

#include "native/model/decoder.h"
#include "native/sampler/kv_cache.h"

namespace cohort {

/// What a pass gives the sampler.
struct PassResult {
  /// [chunks, D]
  Tensor hidden;
  /// See `DeviceTokens::routes`. It may have more tokens than the pass.
  Tensor routes;
};

class DecodeGraphs {
 public:
  DecodeGraphs(const Decoder& decoder, const KvCache& cache) : decoder_(decoder), cache_(cache) {}

  /// Returns whether graphs can be used for rows with up to `keys` keys. Drops the graphs if the weights have moved, or
  /// if they were captured for shorter rows. They outlive the KV cache, and so last from one rollout to the next.
  bool prepare(Weights& weights, int64_t keys);
  /// Decodes one token per row, and writes its keys and values to `slots`. If `drawn` is defined, `tokens.ids` are
  /// indexes into it. No row may read a state that another writes. The result is valid until the next step.
  PassResult decode(Weights& weights, PackedTokens tokens, std::vector<int64_t> slots, const Tensor& drawn);
  void clear();

 private:
  struct Graph {
    /// Ids, positions, outputs, slots, and the ids again as indexes: [5, rows].
    Tensor inputs;
    std::shared_ptr<DecodeAttention> attention;
    /// Null unless the model is recurrent.
    std::shared_ptr<Recurrence> recurrence;
    PassResult result;
    GraphReplay replay;
  };

  Graph& graphFor(int64_t rows);
  GraphReplay capture(Weights& weights, const Graph& graph);

  const Decoder& decoder_;
  const KvCache& cache_;
  /// The addresses and the size that the graphs were captured with.
  std::vector<const void*> addresses_;
  int64_t keys_ = 0;
  std::unique_ptr<GraphCapturer> capturer_;
  /// By padded batch size.
  std::map<int64_t, Graph> graphs_;
};

}  // namespace cohort
