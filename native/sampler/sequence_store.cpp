#include "native/sampler/sequence_store.h"

namespace cohort {
namespace {

int64_t numberOf(const std::unique_ptr<Sequence>& sequence) { return sequence->number(); }

}  // namespace

void SequenceStore::clearPages() {
  beginStep();
  TORCH_INTERNAL_ASSERT(blocks_.used() == 0 && states_.used() == 0);
  states_ = {};
  blocks_ = BlockManager(pageSize_);
  peak_ = 0;
}

void SequenceStore::followKept(Sequence& sequence, int64_t end) {
  if (sequence.kept && !kept_.has(*sequence.kept)) sequence.kept.reset();
  while (sequence.kept && sequence.keptLength < end) {
    const auto next = kept_.follow(*sequence.kept, sequence.symbols[sequence.keptLength], sequence.number());
    if (!next) return;
    sequence.kept = next, ++sequence.keptLength;
  }
}

void SequenceStore::reusePrefix(Sequence& sequence, int64_t limit) {
  if (sequence.computed % pageSize_ != 0 || (!mergesRows_ && sequence.computed > sequence.group->prompt.length()))
    return;
  followKept(sequence, limit);
  // A token whose activations are wanted but missing has to be computed, even if its keys are cached.
  if (sequence.kept) limit = std::min(limit, sequence.keptLength);
  const size_t own = sequence.pages.size();
  blocks_.match(sequence.pages, std::span(sequence.symbols).first(limit), sequence.group->scope());
  if (hasState_) backToSnapshot(sequence, own);
  sequence.computed = std::ssize(sequence.pages) * pageSize_;
}

void SequenceStore::backToSnapshot(Sequence& sequence, size_t own) {
  BlockTable& pages = sequence.pages;
  // Two sequences have now had this prefix, so a third may come.
  if (pages.size() > own) expectBranch(sequence, std::ssize(pages) * pageSize_);
  for (; pages.size() > own; blocks_.release(pages, pages.size() - 1)) {
    BlockTable snapshot = states_.find(blocks_.prefixOf(pages.back()));
    if (snapshot.empty()) continue;
    states_.release(sequence.state);
    sequence.state = std::move(snapshot);
    return;
  }
}

void SequenceStore::expectBranch(Sequence& sequence, int64_t length) const {
  if (hasState_) sequence.branches.insert(length / pageSize_ * pageSize_);
}

std::vector<CachedRun> SequenceStore::advanceState(Sequence& sequence, Span tokens, const Room& room) {
  std::vector<CachedRun> runs;
  const auto runTo = [&](int64_t end) {
    const int64_t start = runs.empty() ? tokens.start : runs.back().tokens.end();
    if (start == end) return;
    const int32_t from = states_.advance(sequence.state, room.states);
    runs.push_back({{start, end - start}, start, from, sequence.state[0]});
  };
  std::set<int64_t>& branches = sequence.branches;
  for (; !branches.empty() && *branches.begin() <= tokens.end(); branches.erase(branches.begin())) {
    const int64_t length = *branches.begin();
    if (length <= tokens.start || states_.used() + statesToExtend(sequence) >= room.states) continue;
    const int64_t prefix = blocks_.prefixOf(sequence.pages[length / pageSize_ - 1]);
    if (prefix == 0) continue;
    if (BlockTable known = states_.find(prefix); !known.empty()) {
      states_.release(known);
      continue;
    }
    runTo(length);
    states_.publish(sequence.state, prefix);
  }
  runTo(tokens.end());
  return runs;
}

int64_t SequenceStore::pagesToReach(const Sequence& sequence, int64_t end) const {
  const bool copies = sequence.computed % pageSize_ != 0 && blocks_.isShared(sequence.pages.back());
  return blocks_.pagesFor(end) - std::ssize(sequence.pages) + copies;
}

Chunk SequenceStore::extend(Sequence& sequence, int64_t end, const Room& room, Step& step) {
  BlockTable& pages = sequence.pages;
  if (pagesToReach(sequence, sequence.computed) > 0) {
    step.from.push_back(pages.back());
    blocks_.release(pages, pages.size() - 1);
    step.to.push_back(pages.emplace_back(blocks_.allocate(room.pages)));
  }
  while (std::ssize(pages) < blocks_.pagesFor(end)) pages.push_back(blocks_.allocate(room.pages));
  peak_ = std::max(peak_, blocks_.used());
  Chunk chunk{&sequence, {sequence.computed, end - sequence.computed}};
  sequence.computed = end;
  // Each layer stores its keys before it attends, so another chunk of the same pass can already use these pages.
  publish(sequence);
  if (hasState_) chunk.runs = advanceState(sequence, chunk.tokens, room);
  for (followKept(sequence, end); sequence.kept && sequence.keptLength < end; ++sequence.keptLength) {
    sequence.kept = kept_.add(*sequence.kept, sequence.symbols[sequence.keptLength], sequence.number());
    chunk.kept.resize(sequence.keptLength - chunk.tokens.start);
    if (sequence.kept) chunk.kept.push_back(*sequence.kept);
  }
  return chunk;
}

void SequenceStore::publish(const Sequence& sequence) {
  const int64_t shareable =
      std::min(sequence.computed, mergesRows_ ? sequence.length() : sequence.group->prompt.length());
  blocks_.publish(sequence.pages, std::span(sequence.symbols).first(shareable), sequence.group->scope());
}

void SequenceStore::preempt(Sequence& sequence) {
  blocks_.release(sequence.pages), states_.release(sequence.state);
  sequence.computed = 0, sequence.isChunked = false;
  sequence.placeAhead.reset(), sequence.hidden.reset(), sequence.features.clear();
}

Sequence& SequenceStore::fork(const Sequence& parent, std::vector<SampledRow> rows) {
  return *running.emplace_back(std::make_unique<Sequence>(Sequence{.group = parent.group,
                                                                   .rows = std::move(rows),
                                                                   .symbols = parent.symbols,
                                                                   .pages = blocks_.share(parent.pages),
                                                                   .computed = parent.computed,
                                                                   .state = states_.share(parent.state),
                                                                   .kept = parent.kept,
                                                                   .keptLength = parent.keptLength}));
}

void SequenceStore::tidy() {
  std::erase_if(running, [&](const std::unique_ptr<Sequence>& sequence) {
    if (sequence->rows.empty()) blocks_.release(sequence->pages), states_.release(sequence->state);
    return sequence->rows.empty();
  });
  if (!std::ranges::is_sorted(running, {}, numberOf)) std::ranges::sort(running, {}, numberOf);
}

void SequenceStore::requeue(const std::function<bool(const Sequence&)>& isPreempted) {
  for (std::unique_ptr<Sequence>& sequence : running) {
    if (!isPreempted(*sequence)) continue;
    const auto place = std::ranges::upper_bound(waiting, sequence->number(), {}, numberOf);
    waiting.insert(place, std::move(sequence));
  }
  std::erase(running, nullptr);
}

}  // namespace cohort
