#include "native/sampler/layer_pools.h"

#include <ranges>

#include "native/memory/out_of_memory.h"

namespace cohort {

LayerPools::LayerPools(const Decoder& decoder, std::vector<PerToken> Declaration::* kind, bool isHeadMajor)
    : activations_(at::dtype(decoder.headFormat().dtype).device(decoder.device())), isHeadMajor_(isHeadMajor) {
  std::vector<int64_t> counts;
  for (const auto declared = decoder.declare(); const Declaration& layer : declared | std::views::drop(1)) {
    counts.push_back(2 * std::ssize(declared_.emplace_back(layer.*kind)));
  }
  allLocations_ = at::empty({c10::sum_integers(counts)}, activations_.dtype(at::kLong));
  locations_ = allLocations_.split_with_sizes(counts);
}

void LayerPools::growTo(int64_t slots) {
  std::vector<int64_t> locations;
  pools_.resize(declared_.size());
  for (size_t layer = 0; layer < pools_.size(); ++layer) {
    pools_[layer].resize(declared_[layer].size());
    for (size_t i = 0; const auto& [shape, isFloat32] : declared_[layer]) {
      const at::TensorOptions options = isFloat32 ? activations_.dtype(at::kFloat) : activations_;
      const Tensor larger = isHeadMajor_ ? at::empty({shape[0], slots, shape[1]}, options).transpose(0, 1)
                                         : at::empty({slots, shape[0], shape[1]}, options);
      Tensor& pool = pools_[layer][i++];
      if (pool.defined()) larger.narrow(0, 0, pool.size(0)).copy_(pool);
      pool = larger;
    }
    std::ranges::copy(locationsOf(pools_[layer]), std::back_inserter(locations));
  }
  upload(locations, allLocations_);
  // The old pools are too small to be used again.
  if (std::exchange(slots_, slots) > 0 && allLocations_.is_cuda()) releaseCachedMemory(allLocations_.device());
}

}  // namespace cohort
