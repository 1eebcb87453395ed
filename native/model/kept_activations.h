// Activations kept from sampling for reuse in training. While the weights are unchanged, sampling a completion is also
// its forward pass, so training can start at the LM head.
#pragma once

#include <map>
#include <optional>

#include "native/memory/free_list.h"
#include "native/model/layer.h"

namespace cohort {

class KeptActivations {
 public:
  /// A write-only slot for the tokens of a decode batch whose activations are not kept.
  static constexpr int64_t kScratchSlot = 0;

  /// The first slots of a prompt and of one completion's inputs.
  struct Place {
    int64_t prompt, row;
  };

  struct Prompt {
    int64_t start;
    std::map<std::vector<int32_t>, int64_t> rows;

    std::optional<Place> find(std::span<const int32_t> completion) const;
  };

  /// With `inputsOnly`, only layer inputs are kept and the backward pass recomputes the rest, as in activation
  /// checkpointing.
  KeptActivations(const Kernels& kernels, int64_t layers, int64_t tokens, bool inputsOnly);

  /// Frees the memory, and invalidates every allocated span.
  void clear();
  std::optional<Span> allocate(int64_t length) { return free_.allocateSpan(length); }
  void release(Span span) { free_.release(span.start, span.length); }

  /// Layer index `layers` means the final norm, which has only an input.
  void store(int64_t layer, const Tensor& slots, const Activations& activations);
  Activations load(int64_t layer, const Tensor& slots) const;

  /// Rows are looked up by their tokens and pictures, so a caller cannot get another row's activations.
  void remember(const std::vector<int32_t>& prompt, const std::vector<int32_t>& completion, Place place);
  /// Null if no row of this prompt is kept.
  const Prompt* find(std::span<const int32_t> prompt) const;

 private:
  const Kernels& kernels_;
  int64_t layers_, tokens_;
  bool inputsOnly_;
  FreeList free_;
  /// One entry per layer, with tensors of [slots, ...] that are allocated on the first store.
  std::vector<Activations> pools_;
  std::map<std::vector<int32_t>, Prompt> prompts_;
};

}  // namespace cohort
