#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "native/kernels/arguments.h"

namespace cohort {

/// The unused stretches of a line of addresses or slots. Neighbours merge, and a request takes the tightest fit.
class FreeList {
 public:
  std::optional<int64_t> take(int64_t length) {
    auto best = stretches_.end();
    for (auto it = stretches_.begin(); it != stretches_.end(); ++it) {
      if (it->second >= length && (best == stretches_.end() || it->second < best->second)) best = it;
    }
    if (best == stretches_.end()) return std::nullopt;
    const auto [start, available] = *best;
    stretches_.erase(best);
    if (available > length) stretches_[start + length] = available - length;
    return start;
  }

  /// An empty span is always to be had.
  std::optional<Span> takeSpan(int64_t length) {
    if (length == 0) return Span{};
    const std::optional<int64_t> start = take(length);
    return start ? std::optional(Span{*start, length}) : std::nullopt;
  }

  void give(int64_t start, int64_t length) {
    if (length == 0) return;
    if (const auto next = stretches_.find(start + length); next != stretches_.end()) {
      length += next->second;
      stretches_.erase(next);
    }
    auto previous = stretches_.lower_bound(start);
    if (previous != stretches_.begin() && (--previous, previous->first + previous->second == start)) {
      previous->second += length;
    } else {
      stretches_[start] = length;
    }
  }

  /// Start to length.
  const std::map<int64_t, int64_t>& stretches() const { return stretches_; }

 private:
  std::map<int64_t, int64_t> stretches_;
};

}  // namespace cohort
