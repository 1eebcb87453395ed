// What sampling computed, kept for the training pass. While the weights stay the same, sampling a completion already
// is its forward pass, so training can start at the head.
#pragma once

#include <map>
#include <optional>

#include "native/memory/free_list.h"
#include "native/model/layer.h"

namespace cohort {

class KeptActivations {
 public:
  /// Where the tokens of a decode batch go that are not being kept. Nothing reads it.
  static constexpr int64_t kSpareSlot = 0;

  /// The first slots of a prompt and of one completion's inputs.
  struct Place {
    int64_t prompt, row;
  };

  struct Prompt {
    int64_t start;
    std::map<std::vector<int32_t>, int64_t> rows;

    std::optional<Place> find(std::span<const int32_t> completion) const;
  };

  /// With `inputsOnly` the backward pass redoes each layer, as it does under recomputation.
  KeptActivations(const Kernels& kernels, int64_t layers, int64_t tokens, bool inputsOnly);

  /// Frees the memory. Every span that was taken is void.
  void clear();
  std::optional<Span> take(int64_t length) { return free_.takeSpan(length); }
  void give(Span span) { free_.give(span.start, span.length); }

  /// One past the last layer stands for the final norm, which has only an input.
  void store(int64_t layer, const Tensor& slots, LayerActivations activations);
  LayerActivations load(int64_t layer, const Tensor& slots) const;

  /// Rows are found by their tokens and pictures, so a caller cannot name the wrong one.
  void remember(const std::vector<int32_t>& prompt, const std::vector<int32_t>& completion, Place place);
  /// Null if no row of this prompt is kept.
  const Prompt* find(std::span<const int32_t> prompt) const;

 private:
  const Kernels& kernels_;
  int64_t layers_, tokens_;
  bool inputsOnly_;
  FreeList free_;
  /// Each tensor has a row for each slot. They are allocated when first stored to.
  std::vector<LayerActivations> pools_;
  std::map<std::vector<int32_t>, Prompt> prompts_;
};

}  // namespace cohort
