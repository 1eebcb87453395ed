// A prompt as the decoder takes it, and the identity of its tokens for prefix sharing.
#pragma once

#include "native/vision/picture.h"

namespace cohort {

/// All that the decoder takes from one token: its id, its position and, for a vision token, its picture. Sequences that
/// start with the same symbols have the same activations there.
using Symbol = int64_t;

/// Some consecutive vision tokens of a picture.
struct PicturePart {
  const Picture* picture;
  Span tokens;
};

/// A view: the tokens and visuals must outlive it, and must have been validated.
struct Prompt {
  /// `visuals` is null for text alone.
  Prompt(std::span<const int32_t> tokens, const Visuals* visuals, const ModelSpec& spec);

  int64_t length() const { return std::ssize(tokens); }
  /// The symbol of a token that comes anywhere after the prompt.
  Symbol symbolAfter(int32_t token) const;

  std::span<const int32_t> tokens;
  const Visuals* visuals;
  /// Each whole picture, in order.
  std::vector<PicturePart> pictures;
  std::vector<Symbol> symbols;
  /// The position id of the first token after the prompt.
  int64_t nextPosition;
};

}  // namespace cohort
