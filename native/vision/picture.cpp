#include "native/vision/picture.h"

#include <algorithm>

namespace cohort {

void Visuals::validate(const ModelSpec& spec, int64_t promptLength) const {
  require(spec.tower.has_value(), "the model takes no images or videos");
  const int64_t merged = 2 * spec.tower->patch;
  int64_t visionTokens = 0;
  for (const Picture& picture : pictures) {
    for (const int64_t size : {picture.frames, picture.height, picture.width}) {
      require(size > 0 && size < 1 << 20, "a picture's sizes must be between 1 and 2^20");
    }
    require(picture.height % merged == 0 && picture.width % merged == 0,
            "a picture's sides must be multiples of twice the patch size");
    require(std::ssize(picture.pixels) == picture.frames * picture.height * picture.width * 3,
            "a picture's pixels do not match its size");
    visionTokens += Grid(picture, *spec.tower).visionTokens();
  }
  require(visionTokens > 0 && visionTokens == std::ssize(places),
          "a prompt needs one placeholder for each vision token of its pictures");
  require(places.front() >= 0 && places.back() < promptLength &&
              std::ranges::adjacent_find(places, std::greater_equal()) == places.end(),
          "placeholders must lie in their prompt, in order");
  require(std::ssize(positions) == 3 * promptLength,
          "each token of a prompt with pictures needs three positions for M-RoPE");
}

}  // namespace cohort
