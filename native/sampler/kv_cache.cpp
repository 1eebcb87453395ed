#include "native/sampler/kv_cache.h"

namespace cohort {
namespace {

constexpr int64_t kFewestTokens = 512;

}  // namespace

// Keys are stored head-major, so that attention reads a page of them as contiguous memory.
KvCache::KvCache(const Decoder& decoder, int64_t pageSize)
    : decoder_(decoder),
      pageSize_(pageSize),
      tokens_(decoder, &Declaration::cached, true),
      states_(decoder, &Declaration::state, false) {}

void KvCache::reserve(int64_t pages, int64_t expected, int64_t useful) {
  needed_ = std::max(needed_, pages);
  if (pages <= pages_) return;
  // Growing copies the pools, so it starts from what the last rollout needed.
  const int64_t ahead = std::max({pages * 3 / 2, std::max(expected, neededBefore_) * 9 / 8, kFewestTokens / pageSize_});
  const int64_t wanted = std::max(pages, std::min(ahead, useful));
  tokens_.growTo((wanted + 1) * pageSize_);
  pages_ = wanted;
}

void KvCache::reserveStates(int64_t slots, int64_t useful) {
  if (slots > states_.slots()) states_.growTo(std::max(slots, useful));
}

void KvCache::clear() {
  tokens_.clear(), states_.clear();
  pages_ = 0;
  if (needed_ > 0) neededBefore_ = std::exchange(needed_, 0);
}

Tensor KvCache::slotsOf(const BlockTable& pages) const {
  std::vector<int64_t> slots;
  for (const int64_t page : pages) {
    for (int64_t i = 0; i < pageSize_; ++i) slots.push_back(page * pageSize_ + i);
  }
  return toTensor(slots, decoder_.device());
}

void KvCache::copy(const BlockTable& from, const BlockTable& to) const {
  if (from.empty()) return;
  const Tensor sources = slotsOf(from), targets = slotsOf(to);
  // If a page is both read and written, all must be read first.
  const bool overlaps = std::ranges::find_first_of(from, to) != from.end();
  for (const std::vector<Tensor>& layer : tokens_.all()) {
    for (const Tensor& pool : layer) {
      overlaps ? decoder_.kernels().scatterRows(pool, targets, pool.index_select(0, sources))
               : decoder_.kernels().scatterRows(pool, targets, pool, sources);
    }
  }
}

}  // namespace cohort
