// The pages of the KV cache: who holds each, and which full pages can be found again by their prefix. It deals only in
// page numbers, and knows nothing of tensors.
#pragma once

#include <list>
#include <unordered_map>

#include "native/model/prompt.h"

namespace cohort {

/// A sequence's pages, in order.
using BlockTable = std::vector<int32_t>;

class BlockManager {
 public:
  explicit BlockManager(int64_t pageSize) : pageSize_(pageSize) {}

  int64_t pagesFor(int64_t tokens) const { return (tokens + pageSize_ - 1) / pageSize_; }
  /// Every page number is below this. It grows as pages are needed.
  int64_t size() const { return std::ssize(pages_); }
  /// The pages that some table holds.
  int64_t used() const { return size() - std::ssize(unused_) - std::ssize(cached_); }
  bool isShared(int32_t page) const { return pages_[page].holders > 1; }
  /// An id of the tokens up to the end of this page, or 0 if it is not published.
  int64_t prefixOf(int32_t page) const { return pages_[page].prefix; }

  /// A page for the caller alone. Once `size()` has reached `evictFrom`, it takes the cached page that was released
  /// longest ago in place of a new one.
  int32_t allocate(int64_t evictFrom);
  /// A second table with the same pages.
  BlockTable share(const BlockTable& table);
  /// Shortens `table` to `pages`. A published page that nobody holds stays cached until it is evicted.
  void release(BlockTable& table, size_t pages = 0);

  /// Lets `match` find the pages of `table` that `symbols` fills. Pages are found only within their `scope`, which must
  /// not be negative.
  void publish(const BlockTable& table, std::span<const Symbol> symbols, int64_t scope);
  /// Extends `table`, whose pages must all be published, with the pages that continue it within `symbols`.
  void match(BlockTable& table, std::span<const Symbol> symbols, int64_t scope);

 private:
  /// The id of the prefix before a page, and then the page's symbols. The hash table compares whole keys, so a
  /// collision cannot give another prefix's page.
  using Key = std::vector<int64_t>;
  struct KeyHash {
    size_t operator()(const Key& key) const;
  };
  struct Page {
    int64_t holders = 0;
    /// The id of the prefix that ends with this page, or 0 if it is not published. Ids are never reused.
    int64_t prefix = 0;
    /// Empty unless this is the page that `published_` has for its prefix.
    Key key;
    std::list<int32_t>::iterator inCached;
  };

  Key keyOf(const BlockTable& table, size_t index, std::span<const Symbol> symbols, int64_t scope) const;

  int64_t pageSize_, lastPrefix_ = 0;
  std::vector<Page> pages_;
  std::vector<int32_t> unused_;
  /// Least recently released first.
  std::list<int32_t> cached_;
  std::unordered_map<Key, int32_t, KeyHash> published_;
};

}  // namespace cohort
