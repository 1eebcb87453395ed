#include "native/model/kept_activations.h"

namespace cohort {

KeptActivations::KeptActivations(const Kernels& kernels, int64_t layers, int64_t tokens, bool inputsOnly)
    : kernels_(kernels), layers_(layers), tokens_(tokens), inputsOnly_(inputsOnly) {
  clear();
}

void KeptActivations::clear() {
  pools_.assign(layers_ + 1, {});
  prompts_.clear();
  free_ = {};
  free_.release(kScratchSlot + 1, tokens_);
}

void KeptActivations::store(int64_t layer, const Tensor& slots, const Activations& activations) {
  Activations& pools = pools_[layer];
  for (size_t i = 0; i < (inputsOnly_ ? 1 : activations.size()); ++i) {
    if (i == pools.size()) {
      std::vector<int64_t> shape = activations[i].sizes().vec();
      shape[0] = tokens_ + 1;
      pools.push_back(at::empty(shape, activations[i].options()));
    }
    kernels_.scatterRows(pools[i], slots, activations[i]);
  }
}

Activations KeptActivations::load(int64_t layer, const Tensor& slots) const {
  Activations loaded;
  for (const Tensor& pool : pools_[layer]) loaded.push_back(pool.index_select(0, slots));
  return loaded;
}

void KeptActivations::remember(const std::vector<int32_t>& prompt, const std::vector<int32_t>& completion,
                               Place place) {
  prompts_.try_emplace(prompt, Prompt{place.prompt, {}}).first->second.rows.try_emplace(completion, place.row);
}

const KeptActivations::Prompt* KeptActivations::find(std::span<const int32_t> prompt) const {
  const auto found = prompts_.empty() ? prompts_.end() : prompts_.find({prompt.begin(), prompt.end()});
  return found == prompts_.end() ? nullptr : &found->second;
}

std::optional<KeptActivations::Place> KeptActivations::Prompt::find(std::span<const int32_t> completion) const {
  const auto row = rows.find({completion.begin(), completion.end()});
  return row == rows.end() ? std::nullopt : std::optional(Place{start, row->second});
}

}  // namespace cohort
