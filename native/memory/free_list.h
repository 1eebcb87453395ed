#pragma once

#include <cstdint>
#include <map>
#include <optional>

namespace cohort {

/// A best-fit allocator over a range of addresses. Adjacent free ranges are merged.
class FreeList {
 public:
  std::optional<int64_t> allocate(int64_t length) {
    auto best = ranges_.end();
    for (auto it = ranges_.begin(); it != ranges_.end(); ++it) {
      if (it->second >= length && (best == ranges_.end() || it->second < best->second)) best = it;
    }
    if (best == ranges_.end()) return std::nullopt;
    const auto [start, available] = *best;
    ranges_.erase(best);
    if (available > length) ranges_[start + length] = available - length;
    return start;
  }

  void release(int64_t start, int64_t length) {
    if (length == 0) return;
    if (const auto next = ranges_.find(start + length); next != ranges_.end()) {
      length += next->second;
      ranges_.erase(next);
    }
    auto previous = ranges_.lower_bound(start);
    if (previous != ranges_.begin() && (--previous, previous->first + previous->second == start)) {
      previous->second += length;
    } else {
      ranges_[start] = length;
    }
  }

  /// The free ranges, as a map from start to length.
  const std::map<int64_t, int64_t>& ranges() const { return ranges_; }

 private:
  std::map<int64_t, int64_t> ranges_;
};

}  // namespace cohort
