// Images and videos as they reach the engine: decoded and resized, but not yet cut into patches.
#pragma once

#include <map>
#include <memory>

#include "native/model/spec.h"
#include "native/torch.h"

namespace cohort {

struct Picture {
  /// Equal keys mean equal pictures.
  std::string key;
  int64_t frames = 0, height = 0, width = 0;
  /// [frames, height, width, 3]
  std::vector<uint8_t> pixels;
};

/// In cells, each of which becomes one token: two frames of two by two patches.
struct Grid {
  int64_t pairs, rows, columns;

  Grid(const Picture& picture, const TowerSpec& tower)
      : pairs((picture.frames + 1) / 2),
        rows(picture.height / (2 * tower.patch)),
        columns(picture.width / (2 * tower.patch)) {}

  int64_t cells() const { return pairs * rows * columns; }
};

/// The pictures of a prompt.
struct Visuals {
  std::vector<Picture> pictures;
  /// The prompt's tokens that the pictures' cells replace, in order.
  std::vector<int32_t> places;
  /// [prompt tokens, 3]: time, row and column. Those of text are equal.
  std::vector<int32_t> positions;

  void validate(const ModelSpec& spec, int64_t promptLength) const;
};

/// A prompt as the decoder takes it.
struct Prompt {
  std::span<const int32_t> tokens;
  /// Null for text alone.
  const Visuals* visuals = nullptr;

  /// Of the token that follows it.
  int64_t nextPosition() const;
  /// Differs for prompts that have the same tokens and other pictures.
  std::vector<int32_t> identity() const;
};

/// By a picture's key: [1 + deepstack levels, cells, the decoder's width]. The first replaces the cells' embeddings,
/// and each of the others is added to the output of one of the decoder's first layers.
using Features = std::map<std::string, Tensor>;

}  // namespace cohort
