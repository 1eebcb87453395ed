#include "native/model/routes.h"

namespace cohort {
namespace {

int32_t expertAt(const uint8_t* bytes, int64_t index, bool isWide) {
  return isWide ? bytes[2 * index] | bytes[2 * index + 1] << 8 : bytes[index];
}

}  // namespace

void requireRoutes(const RouteBytes& bytes, int64_t tokens, const RouteShape& shape) {
  if (bytes.empty()) return;
  require(std::ssize(bytes) == tokens * shape.bytesPerToken(), "routes must cover their tokens, in this model's form");
  const bool isWide = shape.bytesPerExpert() == 2;
  for (int64_t index = 0; index < tokens * shape.layers * shape.perToken; ++index)
    require(expertAt(bytes.data(), index, isWide) < shape.experts, "a token's routes must be experts of the model");
}

std::vector<int32_t> decodeRoutes(std::span<const uint8_t* const> tokens, const RouteShape& shape) {
  const int64_t count = std::ssize(tokens), k = shape.perToken;
  const bool isWide = shape.bytesPerExpert() == 2;
  std::vector<int32_t> routes(shape.layers * count * k, -1);
  for (int64_t token = 0; token < count; ++token) {
    for (int64_t layer = 0; tokens[token] && layer < shape.layers; ++layer) {
      for (int64_t j = 0; j < k; ++j)
        routes[(layer * count + token) * k + j] = expertAt(tokens[token], layer * k + j, isWide);
    }
  }
  return routes;
}

void encodeRoutes(std::span<const int32_t> routes, int64_t token, const RouteShape& shape, uint8_t* bytes) {
  const int64_t perLayer = std::ssize(routes) / shape.layers;
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    for (const int32_t expert : routes.subspan(layer * perLayer + token * shape.perToken, shape.perToken)) {
      *bytes++ = expert;
      if (shape.bytesPerExpert() == 2) *bytes++ = expert >> 8;
    }
  }
}

}  // namespace cohort
