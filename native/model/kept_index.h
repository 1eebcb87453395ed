// Which tokens' activations are kept from sampling, and in which slots: a trie with one node for each token. Tokens are
// found by their whole prefix, so a caller cannot get another row's activations.
#pragma once

#include <optional>
#include <unordered_map>

#include "native/model/prompt.h"

namespace cohort {

/// Rows are numbered in the order of their submission. When the slots run out the last rows give theirs up, so the rows
/// that stay are the first that fit, however their tokens were interleaved in time.
class KeptIndex {
 public:
  /// A node, or by default the empty prefix. Slots are reused, and ids are not.
  struct Node {
    int64_t slot = -1, id = 0;
  };

  explicit KeptIndex(int64_t capacity) : capacity_(capacity) {}

  /// False once the node has been evicted or cleared.
  bool has(Node node) const;
  /// The slots that have ever been in use are those below this.
  int64_t slots() const { return std::ssize(entries_); }

  /// The child of `parent` for `symbol`, if there is one. From now on it stays for as long as `row` does.
  std::optional<Node> follow(Node parent, Symbol symbol, int64_t row);
  /// Adds that child, whose activations the caller must then store. Fails if `row` has lost its place.
  std::optional<Node> add(Node parent, Symbol symbol, int64_t row);
  /// The slot of each token, if all are kept.
  std::optional<std::vector<int64_t>> find(std::span<const Symbol> symbols) const;
  void clear();

 private:
  using Key = std::pair<int64_t, Symbol>;
  struct KeyHash {
    size_t operator()(const Key& key) const;
  };
  struct Entry {
    Key key;
    /// 0 for a free slot.
    int64_t id;
    /// The first row that has this token.
    int64_t row;
  };

  /// Evicts the last row that has tokens of its own, which may be `row` itself.
  void evictLast(int64_t row);

  int64_t capacity_, lastId_ = 0, firstEvicted_ = INT64_MAX;
  std::vector<Entry> entries_;
  std::vector<int64_t> free_;
  std::unordered_map<Key, int64_t, KeyHash> slots_;
};

}  // namespace cohort
