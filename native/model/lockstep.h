#pragma once

#include "native/distributed/group.h"

namespace cohort {

/// The largest of the ranks' values, on every rank.
inline int64_t largestOverRanks(Group& group, int64_t value, at::Device device) {
  std::vector<int64_t> mine(group.size());
  mine[group.rank()] = value;
  const Tensor all = toTensor(mine, device);
  group.allReduce(all)();
  return all.max().item<int64_t>();
}

}  // namespace cohort
