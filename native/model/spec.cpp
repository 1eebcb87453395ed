#include "native/model/spec.h"

#include <algorithm>

namespace cohort {
namespace {

void validateTower(const ModelSpec& spec) {
  const TowerSpec& tower = *spec.tower;
  const int64_t depth = std::ssize(tower.layers), levels = std::ssize(tower.deepstackLayers);
  for (const int64_t size : {tower.width, depth, tower.patch, tower.window + 1, tower.positionSide + 1}) {
    require(size > 0 && size <= 1 << 16, "the tower's sizes must be between 1 and 2^16");
  }
  require(attentionOf(tower.layers).headSize == 4 * std::ssize(tower.frequencies),
          "the vision tower needs headSize / 4 RoPE frequencies");
  require(!isRecurrent(tower.layers) && routeShapeOf(tower.layers).layers == 0,
          "the vision tower has only attention and dense feed-forwards");
  require(tower.mean.size() == 3 && tower.std.size() == 3, "pixels have three channels");
  require(levels <= spec.depth() && std::ssize(stagesOf(tower)) == depth + levels + 2,
          "deepstack needs distinct blocks, and a decoder layer for each");
  require(spec.rotary() && tower.axes.size() == spec.frequencies.size() &&
              std::ranges::all_of(tower.axes, [](int32_t axis) { return axis >= 0 && axis < 3; }),
          "each RoPE frequency needs an M-RoPE axis");
  requireTokenIds(tower.placeholders, spec);
}

}  // namespace

const AttentionSpec& attentionOf(std::span<const LayerSpec> layers) {
  const AttentionSpec* first = nullptr;
  for (const LayerSpec& layer : layers) {
    const AttentionSpec* own = std::get_if<AttentionSpec>(&layer.mixer);
    if (!first) first = own;
    require(
        !own || (own->heads == first->heads && own->keyHeads == first->keyHeads && own->headSize == first->headSize),
        "all layers must have the same attention heads");
  }
  require(first != nullptr, "the model needs a layer with attention");
  return *first;
}

bool isRecurrent(std::span<const LayerSpec> layers) {
  return std::ranges::any_of(layers,
                             [](const LayerSpec& layer) { return std::holds_alternative<DeltaNetSpec>(layer.mixer); });
}

RouteShape routeShapeOf(std::span<const LayerSpec> layers) {
  RouteShape shape;
  for (const LayerSpec& layer : layers) {
    const ExpertsSpec* own = std::get_if<ExpertsSpec>(&layer.feedForward);
    if (!own) continue;
    require(shape.layers == 0 || (own->perToken == shape.perToken && own->experts == shape.experts),
            "all layers with experts must have as many");
    shape = {shape.layers + 1, own->perToken, own->experts};
  }
  return shape;
}

void validate(const ModelSpec& spec) {
  requireSizes({spec.vocabulary, spec.width, spec.depth(), spec.context});
  const int64_t headSize = attentionOf(spec.layers).headSize;
  require(2 * std::ssize(spec.frequencies) <= headSize, "the decoder has more RoPE frequencies than a head has pairs");
  routeShapeOf(spec.layers);
  if (spec.tower) validateTower(spec);
}

std::vector<TowerStage> stagesOf(const TowerSpec& tower) {
  std::vector<TowerStage> stages{{TowerStage::Kind::Patches, 0}};
  int64_t level = 0;
  for (int64_t layer = 0; layer < std::ssize(tower.layers); ++layer) {
    stages.push_back({TowerStage::Kind::Block, layer});
    if (std::ranges::count(tower.deepstackLayers, layer) > 0) stages.push_back({TowerStage::Kind::Merger, ++level});
  }
  stages.push_back({TowerStage::Kind::Merger, 0});
  return stages;
}

}  // namespace cohort
