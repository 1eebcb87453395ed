#include "native/model/prompt.h"

#include "native/kernels/counter_rng.h"

namespace cohort {
namespace {

/// `shift` is how far M-RoPE has moved the token's position from its index. The result is never negative.
Symbol textSymbol(int32_t token, int64_t shift) { return token | int64_t{static_cast<uint32_t>(shift)} << 24; }

/// A negative hash. Each vision token hashes the key from a different start, so a picture is told apart by far more
/// than 63 bits.
Symbol visionSymbol(const Picture& picture, int64_t index, std::span<const int32_t> position) {
  uint64_t hash = foldIn(0, index);
  for (const int32_t axis : position) hash = foldIn(hash, axis);
  for (const int64_t size : {picture.frames, picture.height, picture.width}) hash = foldIn(hash, size);
  for (const char byte : picture.key) hash = foldIn(hash, byte);
  return static_cast<Symbol>(hash | uint64_t{1} << 63);
}

}  // namespace

Prompt::Prompt(std::span<const int32_t> tokens, const Visuals* visuals, const ModelSpec& spec)
    : tokens(tokens), visuals(visuals), symbols(tokens.begin(), tokens.end()), nextPosition(std::ssize(tokens)) {
  if (!visuals) return;
  const std::span positions(visuals->positions);
  nextPosition = int64_t{std::ranges::max(positions)} + 1;
  for (int64_t i = 0; i < length(); ++i) symbols[i] = textSymbol(tokens[i], positions[3 * i] - i);
  auto place = visuals->places.begin();
  for (const Picture& picture : visuals->pictures) {
    const int64_t count = Grid(picture, *spec.tower).visionTokens();
    pictures.push_back({&picture, {0, count}});
    for (int64_t i = 0; i < count; ++i, ++place) {
      symbols[*place] = visionSymbol(picture, i, positions.subspan(3 * *place, 3));
    }
  }
}

Symbol Prompt::symbolAfter(int32_t token) const { return textSymbol(token, nextPosition - length()); }

}  // namespace cohort
