#include "native/memory/onednn_caches.h"

#include <cstdlib>
#include <future>
#include <mutex>

#include "native/kernels/cpu/cpu_kernels.h"

namespace cohort {
namespace {

// A pass has about 20 shapes, and repeats them in every layer. `ONEDNN_CACHE_BYTES` in memory-sizes.ts follows this.
constexpr int64_t kShapes = 64;

/// A GEMM through each of libtorch's two ways into oneDNN. Smaller bf16 products do not go there.
void useBothCaches() {
  if (!at::hasMKLDNN()) return;
  cpu::oneDnnLinear(at::zeros({2, 2}), at::zeros({2, 2}));
  const Tensor square = at::zeros({32, 32}, at::kBFloat16);
  at::mm(square, square);
}

}  // namespace

std::thread startWithSmallOneDnnCaches(std::function<void()> prepare, std::function<void()> work) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  std::vector<const char*> added;
  // oneDNN reads its variable under the prefix ONEDNN_ first, so a user's value under either prefix wins.
  for (const char* name : {"DNNL_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"}) {
    if (!std::getenv(name) && setenv(name, std::to_string(kShapes).c_str(), 0) == 0) added.push_back(name);
  }
  // A failure is dropped: a GEMM that cannot run here fills no cache.
  std::packaged_task<void()> firstUse(useBothCaches);
  const std::future<void> used = firstUse.get_future();
  std::thread thread([prepare, work, firstUse = std::move(firstUse)]() mutable {
    prepare();
    firstUse();
    work();
  });
  used.wait();
  for (const char* name : added) unsetenv(name);
  return thread;
}

}  // namespace cohort
