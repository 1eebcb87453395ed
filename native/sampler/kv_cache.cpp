#include "native/sampler/kv_cache.h"

#include <ranges>

#include "native/memory/out_of_memory.h"

namespace cohort {
namespace {

constexpr int64_t kFewestTokens = 512;

}  // namespace

KvCache::KvCache(const Decoder& decoder, int64_t pageSize) : decoder_(decoder), pageSize_(pageSize) {
  std::vector<int64_t> counts;
  for (const auto declared = decoder.declare(); const Declaration& layer : declared | std::views::drop(1)) {
    counts.push_back(2 * std::ssize(cached_.emplace_back(layer.cached)));
  }
  allLocations_ = at::empty({c10::sum_integers(counts)}, at::dtype(at::kLong).device(decoder.device()));
  locations_ = allLocations_.split_with_sizes(counts);
}

void KvCache::reserve(int64_t pages, int64_t expected, int64_t useful) {
  needed_ = std::max(needed_, pages);
  if (pages <= pages_) return;
  // Growing copies the pools, so it starts from what the last rollout needed.
  const int64_t ahead = std::max({pages * 3 / 2, std::max(expected, neededBefore_) * 9 / 8, kFewestTokens / pageSize_});
  const int64_t wanted = std::max(pages, std::min(ahead, useful)), slots = (wanted + 1) * pageSize_;
  std::vector<int64_t> locations;
  const auto options = at::dtype(decoder_.headFormat().dtype).device(decoder_.device());
  pools_.resize(decoder_.spec().depth());
  for (size_t layer = 0; layer < pools_.size(); ++layer) {
    const std::vector<PerToken>& cached = cached_[layer];
    pools_[layer].resize(cached.size());
    for (size_t i = 0; i < cached.size(); ++i) {
      // Stored head-major, so that attention reads a page of keys as contiguous memory.
      const Tensor larger = at::empty({cached[i].shape[0], slots, cached[i].shape[1]}, options).transpose(0, 1);
      Tensor& pool = pools_[layer][i];
      if (pool.defined()) larger.narrow(0, 0, pool.size(0)).copy_(pool);
      pool = larger;
    }
    std::ranges::copy(locationsOf(pools_[layer]), std::back_inserter(locations));
  }
  upload(locations, allLocations_);
  // The old pools are too small to be used again.
  if (std::exchange(pages_, wanted) > 0 && decoder_.device().is_cuda()) releaseCachedMemory(decoder_.device());
}

void KvCache::clear() {
  pools_.clear();
  pages_ = 0;
  if (needed_ > 0) neededBefore_ = std::exchange(needed_, 0);
}

Tensor KvCache::slotsOf(const BlockTable& pages) const {
  std::vector<int64_t> slots;
  for (const int64_t page : pages) {
    for (int64_t i = 0; i < pageSize_; ++i) slots.push_back(page * pageSize_ + i);
  }
  return toTensor(slots, decoder_.device());
}

void KvCache::copy(const BlockTable& from, const BlockTable& to) const {
  if (from.empty()) return;
  const Tensor sources = slotsOf(from), targets = slotsOf(to);
  // If a page is both read and written, all must be read first.
  const bool overlaps = std::ranges::find_first_of(from, to) != from.end();
  for (const std::vector<Tensor>& layer : pools_) {
    for (const Tensor& pool : layer) {
      overlaps ? decoder_.kernels().scatterRows(pool, targets, pool.index_select(0, sources))
               : decoder_.kernels().scatterRows(pool, targets, pool, sources);
    }
  }
}

}  // namespace cohort
