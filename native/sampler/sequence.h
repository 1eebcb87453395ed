// What the scheduler works on, and the steps that it hands to the model runner.
#pragma once

#include <set>

#include "native/kernels/recurrence.h"
#include "native/model/kept_index.h"
#include "native/sampler/block_manager.h"
#include "native/sampler/row.h"

namespace cohort {

/// A request while it is being sampled.
struct SequenceGroup {
  SequenceGroup(SampleRequest given, const ModelSpec& spec, int64_t call, int64_t firstRow)
      : request(std::move(given)),
        prompt(request.prompt, request.visuals.get(), spec),
        call(call),
        firstRow(firstRow) {}
  SequenceGroup(const SequenceGroup&) = delete;

  const SampleRequest request;
  const Prompt prompt;
  /// Both count over all submissions, from 1.
  const int64_t call, firstRow;

  mutable bool hasReportedRoutes = false;

  /// The most tokens that a row can have in the KV cache. Its last token is fed back only for its routes.
  int64_t longest() const { return prompt.length() + request.maxTokens - !request.recordsRoutes; }
  /// Where its pages can be found: by all calls that share the cache, or by its own alone.
  int64_t scope() const { return request.sharesCache ? 0 : call; }
};

/// The rows of one group that have the same tokens so far, and so are computed once. A group starts as one sequence,
/// and forks as its rows draw different tokens.
struct Sequence {
  std::shared_ptr<const SequenceGroup> group;
  /// In order. They are made when the sequence is first admitted.
  std::vector<SampledRow> rows = {};
  /// The prompt's, and then the rows' own.
  std::vector<Symbol> symbols = {};
  BlockTable pages = {};
  /// The tokens that are in the KV cache, or will be after the current step.
  int64_t computed = 0;
  /// For a recurrent model, the one slot that has its state after those tokens. Empty whenever `pages` is.
  BlockTable state = {};
  /// The lengths at which another sequence is likely to want a snapshot of that state. They are whole pages.
  std::set<int64_t> branches = {};
  /// Whether it is an episode that waits for its reply.
  bool isPaused = false;
  /// Whether its pending tokens were too many for one pass.
  bool isChunked = false;
  /// Its place among the draws of the step that was scheduled ahead, if it is in that step.
  std::optional<int64_t> placeAhead = {};

  /// The last of its `keptLength` tokens whose activations are kept. Empty if they are not wanted, or have been lost.
  std::optional<KeptIndex::Node> kept = {};
  int64_t keptLength = 0;

  /// The model runner's: the last token's hidden state [1, D] while rows wait to draw from it, and the features of a
  /// picture that the last chunk ended in.
  Tensor hidden = {};
  Features features = {};

  /// Lower numbers go first, and are preempted last.
  int64_t number() const {
    return group->firstRow + (rows.empty() ? 0 : rows.front().member() - group->request.members.start);
  }
  int64_t length() const { return std::ssize(symbols); }
  /// -1 while a step that was scheduled ahead has a token that is still being drawn.
  int64_t pending() const { return length() - computed; }
};

/// Some consecutive tokens of a sequence.
struct Chunk {
  Sequence* sequence;
  Span tokens;
  /// For each token, the node to store its activations in, if any. It may be shorter than `tokens`.
  std::vector<KeptIndex::Node> kept = {};
  /// In a step that is scheduled ahead, the place of its one token among the draws of the step before.
  std::optional<int64_t> drawnAt = {};
  /// For a recurrent model. They cover the tokens, which they count from the sequence's first.
  std::vector<CachedRun> runs = {};
};

/// One forward pass.
using Pass = std::vector<Chunk>;

/// The model runner copies pages, runs the passes in order, and then draws.
struct Step {
  /// Copy-on-write: `from[i]` is copied to `to[i]`. A page may be both a source and a target.
  BlockTable from, to;
  std::vector<Pass> passes;
  /// Each sequence draws a token for so many of its first rows.
  std::vector<std::pair<Sequence*, int64_t>> draws;
  /// For each of those rows, its place in the model runner's results. Rows that stop leave gaps in a step that was
  /// scheduled ahead.
  std::vector<int64_t> places;
  /// Whether it has part of a prefill that takes several steps.
  bool hasLongPrefill = false;

  bool empty() const { return passes.empty() && draws.empty(); }
};

/// One row's result of a step.
struct Draw {
  SampledToken sampled;
  /// If the model has a value head.
  std::optional<float> value = {};
};

}  // namespace cohort
