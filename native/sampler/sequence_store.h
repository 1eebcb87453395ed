// The sequences that have been admitted or are waiting, and the pages, state and kept activations that each holds.
#pragma once

#include <deque>
#include <functional>

#include "native/sampler/sequence.h"
#include "native/sampler/state_manager.h"

namespace cohort {

using Sequences = std::deque<std::unique_ptr<Sequence>>;

/// How far a step may grow the cache. Beyond it, cached pages and snapshots are evicted, and no snapshot is taken.
struct Room {
  int64_t pages, states;
};

class SequenceStore {
 public:
  /// With `mergesRows` off, only prompts are shared.
  SequenceStore(int64_t pageSize, bool mergesRows, bool hasState, KeptIndex& kept)
      : pageSize_(pageSize), mergesRows_(mergesRows), hasState_(hasState), blocks_(pageSize), kept_(kept) {}

  /// Both are in order of `Sequence::number`. A waiting sequence holds no pages.
  Sequences running, waiting;

  const BlockManager& blocks() const { return blocks_; }
  bool hasState() const { return hasState_; }
  const StateManager& states() const { return states_; }
  /// Call this before scheduling each step.
  void beginStep() { states_.releaseSources(); }
  /// The most pages that have been in use at once.
  int64_t peak() const { return peak_; }
  /// Forgets every cached page. No sequence may hold any.
  void clearPages();

  /// Skips those of the sequence's first `limit` tokens that are in the cache.
  void reusePrefix(Sequence& sequence, int64_t limit);
  /// The pages that `extend` would allocate.
  int64_t pagesToReach(const Sequence& sequence, int64_t end) const;
  /// The slots of state that it would allocate, snapshots aside.
  int64_t statesToExtend(const Sequence& sequence) const { return hasState_ && states_.needsSlot(sequence.state); }
  /// Gives the sequence pages and state for its tokens up to `end`, and counts those as computed.
  Chunk extend(Sequence& sequence, int64_t end, const Room& room, Step& step);
  /// Asks for a snapshot at the last whole page within `length`.
  void expectBranch(Sequence& sequence, int64_t length) const;
  /// Lets other sequences find those of its pages whose tokens are both computed and known.
  void publish(const Sequence& sequence);
  /// Frees its pages and state. It keeps its tokens, and is recomputed from them.
  void preempt(Sequence& sequence);

  /// Adds a running sequence with these rows, which shares the pages and state of `parent`. Call `tidy` afterwards.
  Sequence& fork(const Sequence& parent, std::vector<SampledRow> rows);
  /// Drops the running sequences that have no rows, and restores the order.
  void tidy();
  /// Moves the running sequences that satisfy `isPreempted` to the waiting queue.
  void requeue(const std::function<bool(const Sequence&)>& isPreempted);

 private:
  /// Follows the kept activations of the sequence's tokens up to `end`, as far as there are any.
  void followKept(Sequence& sequence, int64_t end);
  /// Of the pages after the first `own`, keeps those up to the last snapshot, and continues from that.
  void backToSnapshot(Sequence& sequence, size_t own);
  std::vector<CachedRun> advanceState(Sequence& sequence, Span tokens, const Room& room);

  int64_t pageSize_;
  bool mergesRows_, hasState_;
  BlockManager blocks_;
  StateManager states_;
  KeptIndex& kept_;
  int64_t peak_ = 0;
};

}  // namespace cohort
