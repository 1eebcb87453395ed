// Activations kept from sampling for reuse in training. While the weights are unchanged, sampling a completion is also
// its forward pass, so training can start at the LM head.
#pragma once

#include "native/model/kept_index.h"
#include "native/model/layer.h"

namespace cohort {

/// The slots lie in slabs, which are allocated as they are first used, so memory follows the tokens and nothing is
/// moved.
class KeptActivations {
 public:
  /// For each slab that a pass touches, some of the pass's tokens and their rows in the slab.
  struct Part {
    size_t slab;
    Tensor tokens, rows;
  };
  using Places = std::vector<Part>;

  /// With `inputsOnly`, only layer inputs are kept and the backward pass recomputes the rest, as in activation
  /// checkpointing.
  KeptActivations(const Kernels& kernels, int64_t layers, int64_t tokens, bool inputsOnly);

  KeptIndex& index() { return index_; }
  /// Frees the memory, and clears the index.
  void clear();

  /// The tokens that a pass over kept activations can hold in the memory of the slots that were never used. It holds
  /// one layer of each token at a time.
  int64_t spareTokens() const;

  /// `slots` has one for each token of a pass, or -1 for a token that is not to be stored.
  Places placesOf(std::span<const int64_t> slots, at::Device device) const;
  /// Layer index `layers` means the final norm, which has only an input.
  void store(int64_t layer, const Places& places, const Activations& activations);
  Activations load(int64_t layer, const Places& places) const;

 private:
  const Kernels& kernels_;
  int64_t layers_;
  bool inputsOnly_;
  KeptIndex index_;
  /// The first slot of each slab, and then the capacity.
  std::vector<int64_t> starts_{0};
  /// By layer and then by slab, tensors of [slots, ...].
  std::vector<std::vector<Activations>> slabs_;
};

}  // namespace cohort
