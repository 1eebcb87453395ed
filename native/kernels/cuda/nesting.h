// The tree structure of a layout's segments.
#pragma once

#include "native/kernels/kernels.h"

namespace cohort::cuda {

/// The index of each segment's parent, or -1 for a root.
inline std::vector<int64_t> parentsOf(const AttentionLayout& layout) {
  std::vector<int64_t> parents;
  for (const AttentionSegment& segment : layout.segments) {
    int64_t parent = std::ssize(parents) - 1;
    while (parent >= 0 && layout.segments[parent].queries.end() <= segment.queries.start) parent = parents[parent];
    parents.push_back(parent);
  }
  return parents;
}

inline bool isLeaf(const std::vector<int64_t>& parents, int64_t segment) {
  return segment + 1 == std::ssize(parents) || parents[segment + 1] != segment;
}

}  // namespace cohort::cuda
