// Continuous batching over a paged KV cache. The scheduler decides what each step computes, and never sees the model.
//
// Requests are admitted in order, while the batch and the cache have room. When the cache is full, the sequences that
// came last are preempted. Between its turns, an episode leaves the batch but keeps its pages.
#pragma once

#include <unordered_set>

#include "native/sampler/sequence_store.h"

namespace cohort {

struct SamplerLimits {
  /// The most rows that draw a token in one step.
  int64_t rows = 256;
  /// KV cache capacity. It is exceeded only for a single row that needs more by itself.
  int64_t cacheTokens = 1 << 16;
  /// Token budget of one step's prefill. A prompt that is longer goes in chunks of a quarter of it.
  int64_t prefillTokens = 2048;
  /// Capacity of `KeptActivations`.
  int64_t keptTokens = 0;
  /// Whether an OOM has reduced these from the planned limits.
  bool hasShrunk = false;
  int64_t pageSize = 16;
};

/// The routes of some computed tokens of a sequence with these pages.
using RoutesOf = std::function<RouteBytes(const BlockTable& pages, Span tokens)>;

class Scheduler {
 public:
  /// A pass of up to `invariantTokens` gives each token a result that does not depend on the others; see
  /// `Kernels::batchInvariantRows`. With `mergesRows` off, rows with equal tokens are still computed apart.
  Scheduler(const ModelSpec& spec, const SamplerLimits& limits, KeptIndex& kept, int64_t invariantTokens,
            bool mergesRows);

  /// The requests must have been validated. They are one call: none decodes while another's prompt is being prefilled.
  void submit(std::vector<SampleRequest> requests);
  /// Drops the unfinished rows of the requests that satisfy `isAborted`.
  void abort(const std::function<bool(int64_t request)>& isAborted);
  /// A reply to a row that has been dropped is ignored.
  void reply(const Reply& reply);

  bool idle() const { return store_.running.empty() && store_.waiting.empty(); }
  /// False if nothing can happen before a reply.
  bool canAdvance() const { return !idle() && !isStalled_; }
  /// With `defersLongPrefill`, a prefill of several steps waits if there is anything else to do.
  Step schedule(bool defersLongPrefill = false);
  /// The decode step after `current`, scheduled before its tokens are known so that the device need not wait for the
  /// host. It is empty if there is anything else to schedule. The rows of `current` may be put in separate sequences.
  Step scheduleAhead(Step& current);
  /// That step, without the sequences that have stopped or been dropped since. Unless it is empty, it must be committed
  /// before another is scheduled.
  Step takeAhead();
  /// Takes the results of the step's draws. Returns the finished turns and the streamed tokens.
  std::vector<Completion> commit(const Step& step, std::span<const Draw> draws, const TokenBytes& tokenBytes,
                                 const RoutesOf& routesOf = nullptr);

  /// Preempts every sequence, and forgets the cached pages.
  void clearCache();
  /// Whether the cache may have pages that a later call can use.
  bool sharesCache() const { return sharesCache_; }
  const BlockManager& blocks() const { return store_.blocks(); }
  /// The pages that the admitted sequences will have once their present tokens are computed, if they share no more.
  int64_t expectedPages() const;
  /// The most pages that can be of use to the admitted requests.
  int64_t usefulPages() const;
  const StateManager& states() const { return store_.states(); }
  /// The same for slots of recurrent state.
  int64_t usefulStates() const;

 private:
  /// A step while it is being filled.
  struct Draft;

  int64_t capacity() const { return std::max<int64_t>(1, limits_.cacheTokens / limits_.pageSize); }
  int64_t stateCapacity() const { return statesFor(limits_.rows); }
  int64_t prefillBudget() const;
  /// The pages that `rows` rows take for `tokens` more tokens each.
  int64_t pagesToGrow(int64_t rows, int64_t tokens) const;
  int64_t pagesPromisedTo(const Sequence& sequence) const;
  int64_t statesPromisedTo(const Sequence& sequence) const;
  /// Its tokens up to here go into a prefill pass, in which results may depend on the other tokens.
  int64_t prefillEnd(const Sequence& sequence) const;

  Room room() const;
  bool canScheduleAhead(const Step& current) const;

  /// After an event that may let other sequences run.
  void reconsider() { isStalled_ = false, fullBatch_ = INT64_MAX; }
  void admit();
  Step fill(bool defersLongPrefill);
  void addPrefills(Draft& draft, bool defersLong);
  void addDecodes(Draft& draft);
  /// Takes the next chunk of the tokens up to `end`, if the step's budget and the cache have room for it.
  std::optional<Chunk> takeChunk(Draft& draft, Sequence& sequence, int64_t end);
  /// Preempts later sequences until this one can have pages and state for its tokens up to `end`.
  bool makeRoom(Draft& draft, const Sequence& sequence, int64_t end);
  bool preemptForOtherCall();
  void mergeWithSibling(Sequence& replied);

  const ModelSpec& spec_;
  const SamplerLimits& limits_;
  KeptIndex& kept_;
  const int64_t invariantTokens_;
  const bool mergesRows_;
  SequenceStore store_;
  int64_t calls_ = 0, rows_ = 0;
  /// The rows that drew in the last step that was not scheduled ahead. While that many go on, nothing else can join.
  int64_t fullBatch_ = 0;
  bool isStalled_ = false, sharesCache_ = false;
  /// Whether the timing of replies can change which tokens are prefilled together. Then every pass is kept
  /// batch-invariant, so that it still cannot change a result.
  bool dependsOnTiming_ = false;
};

}  // namespace cohort
