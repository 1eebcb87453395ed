#include "native/model/kept_activations.h"

namespace cohort {
namespace {

constexpr int64_t kSmallestSlab = 256;

Tensor emptyWithRows(const Tensor& like, int64_t rows) {
  std::vector<int64_t> shape = like.sizes().vec();
  shape[0] = rows;
  return at::empty(shape, like.options());
}

}  // namespace

KeptActivations::KeptActivations(const Kernels& kernels, int64_t layers, int64_t tokens, bool inputsOnly)
    : kernels_(kernels), layers_(layers), inputsOnly_(inputsOnly), index_(tokens) {
  while (starts_.back() < tokens) {
    starts_.push_back(std::min(tokens, starts_.back() + std::max(kSmallestSlab, starts_.back() / 4)));
  }
  clear();
}

void KeptActivations::clear() {
  slabs_.assign(layers_ + 1, std::vector<Activations>(starts_.size() - 1));
  index_.clear();
}

int64_t KeptActivations::spareTokens() const {
  // With its gradients and temporaries, a layer takes less than four times what it saves.
  const int64_t allocated = *std::ranges::lower_bound(starts_, index_.slots());
  return inputsOnly_ ? 0 : (starts_.back() - allocated) * layers_ / 4;
}

KeptActivations::Places KeptActivations::placesOf(std::span<const int64_t> slots, at::Device device) const {
  std::vector<std::vector<int64_t>> tokens(starts_.size()), rows(starts_.size());
  for (size_t token = 0; token < slots.size(); ++token) {
    if (slots[token] < 0) continue;
    const size_t slab = std::ranges::upper_bound(starts_, slots[token]) - starts_.begin() - 1;
    tokens[slab].push_back(token), rows[slab].push_back(slots[token] - starts_[slab]);
  }
  Places places;
  for (size_t slab = 0; slab < tokens.size(); ++slab) {
    if (!tokens[slab].empty()) places.push_back({slab, toTensor(tokens[slab], device), toTensor(rows[slab], device)});
  }
  return places;
}

void KeptActivations::store(int64_t layer, const Places& places, const Activations& activations) {
  for (const auto& [slab, tokens, rows] : places) {
    Activations& pools = slabs_[layer][slab];
    for (size_t i = 0; i < (inputsOnly_ ? 1 : activations.size()); ++i) {
      if (i == pools.size()) pools.push_back(emptyWithRows(activations[i], starts_[slab + 1] - starts_[slab]));
      kernels_.scatterRows(pools[i], rows, activations[i], tokens);
    }
  }
}

Activations KeptActivations::load(int64_t layer, const Places& places) const {
  int64_t count = 0;
  for (const Part& part : places) count += part.tokens.size(0);
  Activations loaded;
  for (const auto& [slab, tokens, rows] : places) {
    const Activations& pools = slabs_[layer][slab];
    for (size_t i = 0; i < pools.size(); ++i) {
      if (i == loaded.size()) loaded.push_back(emptyWithRows(pools[i], count));
      kernels_.scatterRows(loaded[i], tokens, pools[i], rows);
    }
  }
  return loaded;
}

}  // namespace cohort
