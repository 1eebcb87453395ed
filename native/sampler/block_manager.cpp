#include "native/sampler/block_manager.h"

#include <numeric>

#include "native/kernels/counter_rng.h"

namespace cohort {

size_t BlockManager::KeyHash::operator()(const Key& key) const {
  return std::accumulate(key.begin(), key.end(), uint64_t{0}, foldIn);
}

int32_t BlockManager::allocate(int64_t evictFrom) {
  int32_t page = size();
  if (!unused_.empty()) {
    page = unused_.back();
    unused_.pop_back();
  } else if (!cached_.empty() && size() >= evictFrom) {
    page = cached_.front();
    cached_.pop_front();
    published_.erase(pages_[page].key);
  } else {
    pages_.emplace_back();
  }
  pages_[page] = {};
  pages_[page].holders = 1;
  return page;
}

BlockTable BlockManager::share(const BlockTable& table) {
  for (const int32_t page : table) ++pages_[page].holders;
  return table;
}

void BlockManager::release(BlockTable& table, size_t pages) {
  // From the end, so that a prefix is evicted after its continuations, which cannot be found without it.
  for (; table.size() > pages; table.pop_back()) {
    Page& page = pages_[table.back()];
    if (--page.holders > 0) continue;
    if (page.key.empty()) {
      unused_.push_back(table.back());
    } else {
      page.inCached = cached_.insert(cached_.end(), table.back());
    }
  }
}

BlockManager::Key BlockManager::keyOf(const BlockTable& table, size_t index, std::span<const Symbol> symbols,
                                      int64_t scope) const {
  Key key{index == 0 ? -scope : pages_[table[index - 1]].prefix};
  std::ranges::copy(symbols.subspan(index * pageSize_, pageSize_), std::back_inserter(key));
  return key;
}

void BlockManager::publish(const BlockTable& table, std::span<const Symbol> symbols, int64_t scope) {
  const size_t end = symbols.size() / pageSize_;
  size_t index = end;
  while (index > 0 && pages_[table[index - 1]].prefix == 0) --index;
  for (; index < end; ++index) {
    const auto [entry, isNew] = published_.emplace(keyOf(table, index, symbols, scope), table[index]);
    Page& page = pages_[table[index]];
    // A page that repeats another takes its id, so that the continuations of both can be found.
    page.prefix = isNew ? ++lastPrefix_ : pages_[entry->second].prefix;
    if (isNew) page.key = entry->first;
  }
}

void BlockManager::match(BlockTable& table, std::span<const Symbol> symbols, int64_t scope) {
  while (table.size() < symbols.size() / pageSize_) {
    const auto found = published_.find(keyOf(table, table.size(), symbols, scope));
    if (found == published_.end()) return;
    Page& page = pages_[found->second];
    if (page.holders++ == 0) cached_.erase(page.inCached);
    table.push_back(found->second);
  }
}

}  // namespace cohort
