// The sequences that have been admitted or are waiting, and the pages and kept activations that each holds.
#pragma once

#include <deque>
#include <functional>

#include "native/sampler/sequence.h"

namespace cohort {

using Sequences = std::deque<std::unique_ptr<Sequence>>;

class SequenceStore {
 public:
  /// With `mergesRows` off, only prompts are shared.
  SequenceStore(int64_t pageSize, bool mergesRows, KeptIndex& kept)
      : pageSize_(pageSize), mergesRows_(mergesRows), blocks_(pageSize), kept_(kept) {}

  /// Both are in order of `Sequence::number`. A waiting sequence holds no pages.
  Sequences running, waiting;

  const BlockManager& blocks() const { return blocks_; }
  /// The most pages that have been in use at once.
  int64_t peak() const { return peak_; }
  /// Forgets every cached page. No sequence may hold any.
  void clearPages();

  /// Skips those of the sequence's first `limit` tokens that are in the cache.
  void reusePrefix(Sequence& sequence, int64_t limit);
  /// The pages that `extend` would allocate.
  int64_t pagesToReach(const Sequence& sequence, int64_t end) const;
  /// Gives the sequence pages for its tokens up to `end`, and counts those as computed. See `BlockManager::allocate`
  /// for `evictFrom`.
  Chunk extend(Sequence& sequence, int64_t end, int64_t evictFrom, Step& step);
  /// Lets other sequences find those of its pages whose tokens are both computed and known.
  void publish(const Sequence& sequence);
  /// Frees its pages. It keeps its tokens, and is recomputed from them.
  void preempt(Sequence& sequence);

  /// Adds a running sequence with these rows, which shares the pages of `parent`. Call `tidy` afterwards.
  Sequence& fork(const Sequence& parent, std::vector<SampledRow> rows);
  /// Drops the running sequences that have no rows, and restores the order.
  void tidy();
  /// Moves the running sequences that satisfy `isPreempted` to the waiting queue.
  void requeue(const std::function<bool(const Sequence&)>& isPreempted);

 private:
  /// Follows the kept activations of the sequence's tokens up to `end`, as far as there are any.
  void followKept(Sequence& sequence, int64_t end);

  int64_t pageSize_;
  bool mergesRows_;
  BlockManager blocks_;
  KeptIndex& kept_;
  int64_t peak_ = 0;
};

}  // namespace cohort
