// Preloaded into a dry run whose tensors on the host, such as offloaded state, are larger than this machine's memory.
// It intercepts the mmap calls of the engine's arena. Every segment but the first aliases one block, which is
// safe only because a dry run's values are unused. The first holds real data, such as the self-check's inputs.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

namespace {

// The arena may put a message between ranks in any segment, so the block is larger than all of those together.
constexpr size_t kSegment = size_t{1} << 30, kBlock = 256 << 20;

char* systemMap(void* address, size_t length, int access, int flags, int file, off_t offset) {
  return reinterpret_cast<char*>(syscall(SYS_mmap, address, length, access, flags, file, offset));
}

int sharedBlock() {
  const int file = memfd_create("dummy", 0);
  return ftruncate(file, kBlock) == 0 ? file : -1;
}

}  // namespace

extern "C" void* mmap(void* address, size_t length, int access, int flags, int file, off_t offset) {
  static std::atomic<int> segments = 0;
  const bool isSegment = length >= kSegment && (access & PROT_WRITE) && flags == (MAP_PRIVATE | MAP_ANONYMOUS);
  if (!isSegment || segments++ == 0) return systemMap(address, length, access, flags, file, offset);
  static const int block = sharedBlock();
  char* start = systemMap(address, length, PROT_NONE, flags, file, offset);
  for (size_t at = 0; start != MAP_FAILED && at < length; at += kBlock) {
    const int view = MAP_SHARED | MAP_FIXED | MAP_POPULATE;
    if (systemMap(start + at, std::min(kBlock, length - at), access, view, block, 0) == MAP_FAILED) return MAP_FAILED;
  }
  return start;
}
