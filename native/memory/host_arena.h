// A caching allocator that replaces libtorch's CPU allocator. Page faults on every large temporary would otherwise cost
// about a third of the forward and backward time. The process's malloc is not affected.
#pragma once

#include <cstdint>

namespace cohort {

/// Safe to call again.
void installHostArena();

/// Returns unused pages to the operating system.
void trimHostArena();

/// Also returns malloc's unused pages, which small tensors and oneDNN's evicted shapes leave behind.
void trimHostArenaAndMalloc();

/// While it lives, this thread gets an OutOfMemoryError if large tensors would exceed `bytes` in total. Linux would
/// otherwise overcommit, and then OOM-kill the process. 0 is no limit.
class HostArenaLimit {
 public:
  explicit HostArenaLimit(int64_t bytes);
  HostArenaLimit(const HostArenaLimit&) = delete;
  ~HostArenaLimit();

 private:
  int64_t before_;
};

/// Bytes that large tensors hold now, and their peak since the last call.
struct ArenaUse {
  int64_t current, peak;
};
ArenaUse takeHostArenaUse();

}  // namespace cohort
