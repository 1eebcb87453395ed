#include "native/memory/host_arena.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

#include <mutex>
#include <unordered_map>
#include <utility>

#if defined(__GLIBC__)
#include <malloc.h>
#endif

#include "native/memory/free_list.h"

namespace cohort {
namespace {

// Smaller blocks go to malloc, which reuses them well.
constexpr int64_t kSmallestBlock = 64 << 10;
constexpr int64_t kAlignment = 256;
constexpr int64_t kHugePage = 2 << 20;
// Address space only: a page counts as memory once it is touched.
constexpr int64_t kSegment = int64_t{1} << 30;

thread_local int64_t limitBytes = 0;

int64_t roundUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

class HostArena final : public c10::Allocator {
 public:
  // Never destroyed: tensors may be freed while the process exits.
  static HostArena& instance() {
    static auto* arena = new HostArena;
    return *arena;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes < kSmallestBlock ? c10::alloc_cpu(bytes) : take(roundUp(bytes, kAlignment));
    return {data, data, &release, c10::DeviceType::CPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  void trim() {
    const std::lock_guard lock(mutex_);
    for (const auto& [start, length] : free_.ranges()) {
      const int64_t first = roundUp(start, kSmallestBlock), end = (start + length) / kSmallestBlock * kSmallestBlock;
      if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
    }
  }

  ArenaUse takeUse() {
    const std::lock_guard lock(mutex_);
    return {used_, std::exchange(peak_, used_)};
  }

 private:
  void* take(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK_WITH(OutOfMemoryError, limitBytes == 0 || used_ + bytes <= limitBytes,
                     "out of memory: tensors may take ", limitBytes >> 20, " MiB");
    std::optional<int64_t> address = free_.allocate(bytes);
    if (!address) {
      grow(roundUp(bytes, kHugePage));
      address = free_.allocate(bytes);
    }
    lengths_[*address] = bytes;
    peak_ = std::max(peak_, used_ += bytes);
    return reinterpret_cast<void*>(*address);
  }

  /// Only what is needed joins the free list. Otherwise a later step could take pages that were never touched while
  /// touched ones lie free, and both would be resident.
  void grow(int64_t bytes) {
    if (untouchedEnd_ - untouched_ < bytes) mapSegment(std::max(bytes, kSegment));
    free_.release(std::exchange(untouched_, untouched_ + bytes), bytes);
  }

  void mapSegment(int64_t bytes) {
    void* segment = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    TORCH_CHECK_WITH(OutOfMemoryError, segment != MAP_FAILED, "out of memory: could not get ", bytes >> 20, " MiB");
#if defined(MADV_HUGEPAGE)
    madvise(segment, bytes, MADV_HUGEPAGE);
#endif
    untouched_ = reinterpret_cast<int64_t>(segment), untouchedEnd_ = untouched_ + bytes;
  }

  static void release(void* data) {
    if (!instance().giveBack(reinterpret_cast<int64_t>(data))) c10::free_cpu(data);
  }

  bool giveBack(int64_t address) {
    const std::lock_guard lock(mutex_);
    const auto block = lengths_.find(address);
    if (block == lengths_.end()) return false;
    free_.release(address, block->second);
    used_ -= block->second;
    lengths_.erase(block);
    return true;
  }

  std::mutex mutex_;
  FreeList free_;
  std::unordered_map<int64_t, int64_t> lengths_;
  int64_t used_ = 0, peak_ = 0;
  /// The rest of the newest segment.
  int64_t untouched_ = 0, untouchedEnd_ = 0;
};

}  // namespace

void installHostArena() {
  static std::once_flag once;
  std::call_once(once, [] { c10::SetCPUAllocator(&HostArena::instance(), /*priority=*/1); });
}

HostArenaLimit::HostArenaLimit(int64_t bytes) : before_(std::exchange(limitBytes, bytes)) {}

HostArenaLimit::~HostArenaLimit() { limitBytes = before_; }

void trimHostArena() { HostArena::instance().trim(); }

void trimHostArenaAndMalloc() {
  trimHostArena();
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

ArenaUse takeHostArenaUse() { return HostArena::instance().takeUse(); }

}  // namespace cohort
