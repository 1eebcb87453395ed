// libtorch's host allocator, replaced by one that keeps its pages: faulting in fresh ones for every large temporary
// costs about a third of a training pass. The process's own malloc is left as it is.
#pragma once

#include <cstdint>

namespace cohort {

/// Safe to call again.
void installHostArena();

/// Hands the pages that no tensor uses back to the system.
void trimHostArena();

/// While it lives, this thread gets an OutOfMemoryError where large tensors would pass `bytes` in all. Linux would
/// grant the memory, and then kill the process. 0 is no limit.
class HostArenaLimit {
 public:
  explicit HostArenaLimit(int64_t bytes);
  HostArenaLimit(const HostArenaLimit&) = delete;
  ~HostArenaLimit();

 private:
  int64_t before_;
};

/// Bytes that large tensors hold now, and the most that they have held since the last call.
struct ArenaUse {
  int64_t current, peak;
};
ArenaUse takeHostArenaUse();

}  // namespace cohort
