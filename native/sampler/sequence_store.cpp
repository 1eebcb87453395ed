#include "native/sampler/sequence_store.h"

namespace cohort {
namespace {

int64_t numberOf(const std::unique_ptr<Sequence>& sequence) { return sequence->number(); }

}  // namespace

void SequenceStore::clearPages() {
  TORCH_INTERNAL_ASSERT(blocks_.used() == 0);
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
  blocks_.match(sequence.pages, std::span(sequence.symbols).first(limit), sequence.group->scope());
  sequence.computed = std::ssize(sequence.pages) * pageSize_;
}

int64_t SequenceStore::pagesToReach(const Sequence& sequence, int64_t end) const {
  const bool copies = sequence.computed % pageSize_ != 0 && blocks_.isShared(sequence.pages.back());
  return blocks_.pagesFor(end) - std::ssize(sequence.pages) + copies;
}

Chunk SequenceStore::extend(Sequence& sequence, int64_t end, int64_t evictFrom, Step& step) {
  BlockTable& pages = sequence.pages;
  if (pagesToReach(sequence, sequence.computed) > 0) {
    step.from.push_back(pages.back());
    blocks_.release(pages, pages.size() - 1);
    step.to.push_back(pages.emplace_back(blocks_.allocate(evictFrom)));
  }
  while (std::ssize(pages) < blocks_.pagesFor(end)) pages.push_back(blocks_.allocate(evictFrom));
  peak_ = std::max(peak_, blocks_.used());
  Chunk chunk{&sequence, {sequence.computed, end - sequence.computed}};
  sequence.computed = end;
  // Each layer stores its keys before it attends, so another chunk of the same pass can already use these pages.
  publish(sequence);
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
  blocks_.release(sequence.pages);
  sequence.computed = 0, sequence.isChunked = false;
  sequence.placeAhead.reset(), sequence.hidden.reset(), sequence.features.clear();
}

Sequence& SequenceStore::fork(const Sequence& parent, std::vector<SampledRow> rows) {
  return *running.emplace_back(std::make_unique<Sequence>(Sequence{.group = parent.group,
                                                                   .rows = std::move(rows),
                                                                   .symbols = parent.symbols,
                                                                   .pages = blocks_.share(parent.pages),
                                                                   .computed = parent.computed,
                                                                   .kept = parent.kept,
                                                                   .keptLength = parent.keptLength}));
}

void SequenceStore::tidy() {
  std::erase_if(running, [&](const std::unique_ptr<Sequence>& sequence) {
    if (sequence->rows.empty()) blocks_.release(sequence->pages);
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
