// Images and videos as they reach the engine: decoded and resized, but not yet cut into patches.
#pragma once

#include <map>
#include <memory>

#include "native/model/spec.h"
#include "native/torch.h"

namespace cohort {

/// An image (one frame) or a video.
struct Picture {
  /// Identifies the content: equal keys mean equal pictures.
  std::string key;
  int64_t frames = 0, height = 0, width = 0;
  /// [frames, height, width, 3]
  std::vector<uint8_t> pixels;
};

/// A picture's size in vision tokens (t, h, w). One token covers 2 x 2 patches of a pair of frames.
struct Grid {
  int64_t pairs, rows, columns;

  Grid(const Picture& picture, const TowerSpec& tower)
      : pairs((picture.frames + 1) / 2),
        rows(picture.height / (2 * tower.patch)),
        columns(picture.width / (2 * tower.patch)) {}

  int64_t visionTokens() const { return pairs * rows * columns; }
};

/// The pictures of a prompt.
struct Visuals {
  std::vector<Picture> pictures;
  /// The indexes of the placeholder tokens that the vision tokens replace, in order.
  std::vector<int32_t> places;
  /// M-RoPE position ids, [prompt tokens, 3]: time, height and width. For a text token all three are equal.
  std::vector<int32_t> positions;

  void validate(const ModelSpec& spec, int64_t promptLength) const;
};

/// Maps a picture's key to [1 + DeepStack levels, vision tokens, the decoder's hidden size]. Level 0 replaces the
/// placeholders' embeddings, and each further level is added to the output of one of the decoder's first layers.
using Features = std::map<std::string, Tensor>;

}  // namespace cohort
