// Which keys each query attends to. One form describes prefill, decode, prefix trees and a vision tower's windows.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "native/kernels/arguments.h"

namespace cohort {

/// A query's softmax runs over the keys of all the segments that contain it, so a shared prefix is one segment over
/// all the queries that follow it.
///
/// The segments form a forest, in pre-order: two query ranges are disjoint, or the earlier contains the later. The
/// leaves cover every query once, in order, and only a leaf may be causal. No range is empty. A query's segments come
/// in the order of its keys.
struct AttentionLayout {
  std::vector<AttentionSegment> segments;
  /// The block table of a paged KV cache, whose pages hold `pageSize` keys. Each segment's keys then start at a
  /// multiple of `pageSize`. With no pages, key i is row i, and only then is there a backward pass, in which no two
  /// causal segments share a key.
  std::vector<int32_t> pages = {};
  int64_t pageSize = 0;

  /// The row of the key and value tensors that holds this key.
  int64_t slotOf(int64_t key) const { return pages.empty() ? key : pages[key / pageSize] * pageSize + key % pageSize; }
  /// Those of all the keys of `chain`, in order.
  std::vector<int64_t> slotsOf(std::span<const AttentionSegment> chain) const;
  int64_t queries() const { return segments.empty() ? 0 : segments.back().queries.end(); }

  /// Calls `visit` for each leaf in order, with the segments from its root down to itself.
  void forEachLeaf(const std::function<void(std::span<const AttentionSegment> chain)>& visit) const;
};

}  // namespace cohort
