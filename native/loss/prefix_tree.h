// The prefixes that a batch's rows share. Rows are sorted, so any of them taken in order are a depth-first walk of
// their trie.
#pragma once

#include "native/kernels/attention_layout.h"
#include "native/model/prompt.h"

namespace cohort {

/// The input tokens of one row.
struct Path {
  const Prompt* prompt;
  /// Those that follow the prompt.
  std::span<const int32_t> tokens;

  int64_t length() const { return prompt->length() + std::ssize(tokens); }
  Symbol operator[](int64_t i) const {
    return i < prompt->length() ? prompt->symbols[i] : prompt->symbolAfter(tokens[i - prompt->length()]);
  }
};

class PrefixTree {
 public:
  /// The tree branches only where that saves at least `minSaving` tokens. Without `mergesRows`, only prompts are
  /// shared.
  PrefixTree(std::span<const Path> paths, int64_t minSaving, bool mergesRows);

  /// The indexes of the paths, sorted. A path's place in this list is its rank.
  const std::vector<int64_t>& order() const { return order_; }
  /// The leading tokens that the paths of two different ranks share.
  int64_t shared(int64_t rank, int64_t other) const;

 private:
  std::vector<int64_t> order_;
  /// A sparse table: entry i of level k is the least that neighbours share from rank i to rank i + 2^k.
  std::vector<std::vector<int64_t>> least_;
};

/// The layout of a forest of tokens in depth-first order. `parents` has the token before each, or -1 for a root.
AttentionLayout treeLayoutOf(std::span<const int64_t> parents);

}  // namespace cohort
