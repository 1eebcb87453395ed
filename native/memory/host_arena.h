// libtorch's host allocator, replaced by one that keeps its pages: faulting in fresh ones for every large temporary
// costs about a third of a training pass. The process's own malloc is left as it is.
#pragma once

#include <cstdint>

namespace cohort {

/// Safe to call again.
void installHostArena();

/// Hands the pages that no tensor uses back to the system.
void trimHostArena();

/// Bytes that large tensors hold now, and the most that they have held since the last call.
struct ArenaUse {
  int64_t current, peak;
};
ArenaUse takeHostArenaUse();

}  // namespace cohort
