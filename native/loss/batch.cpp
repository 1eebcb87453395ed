#include "native/loss/batch.h"

namespace cohort {

std::span<const int32_t> Batch::rowTokens(int64_t row) const {
  return std::span(tokens).subspan(offsets[row], rowSpan(row).length);
}

Prompt Batch::prompt(int64_t index, const ModelSpec& spec) const {
  return {std::span(promptTokens).subspan(promptOffsets[index], promptSpan(index).length),
          visuals.empty() ? nullptr : visuals[index].get(), spec};
}

void Batch::validate(const ModelSpec& spec) const {
  requireOffsets(promptOffsets, promptTokens.size());
  requireOffsets(offsets, tokens.size());
  requireTokenIds(promptTokens, spec);
  requireTokenIds(tokens, spec);
  require(std::ssize(offsets) == rows() + 1, "each row needs a prompt");
  require(mask.empty() || mask.size() == tokens.size(), "the mask needs one entry for each token");
  require(visuals.empty() || visuals.size() + 1 == promptOffsets.size(), "pictures need an entry for each prompt");
  for (size_t prompt = 0; prompt < visuals.size(); ++prompt) {
    if (visuals[prompt]) visuals[prompt]->validate(spec, promptSpan(prompt).length);
  }
  require((promptRoutes.empty() || promptRoutes.size() + 1 == promptOffsets.size()) &&
              (routes.empty() || std::ssize(routes) == rows()),
          "routes need an entry for each prompt or row");
  const RouteShape shape = routeShapeOf(spec.layers);
  for (size_t i = 0; i < promptRoutes.size(); ++i) requireRoutes(promptRoutes[i], promptSpan(i).length, shape);
  for (size_t i = 0; i < routes.size(); ++i) requireRoutes(routes[i], rowSpan(i).length, shape);
  for (int64_t row = 0; row < rows(); ++row) {
    require(promptOfRow[row] >= 0 && promptOfRow[row] < std::ssize(promptOffsets) - 1, "a row names no prompt");
    const int64_t promptLength = promptSpan(promptOfRow[row]).length;
    require(promptLength > 0, "a prompt needs at least one token");
    require(promptLength + rowSpan(row).length <= spec.context, "prompt and completion do not fit the model's context");
  }
}

}  // namespace cohort
