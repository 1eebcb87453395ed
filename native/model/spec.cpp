#include "native/model/spec.h"

#include <algorithm>

namespace cohort {

ModelSpec blocksOf(const TowerSpec& tower) {
  ModelSpec spec;
  spec.width = tower.width, spec.layers = tower.layers, spec.mlpWidth = tower.mlpWidth;
  spec.heads = spec.keyHeads = tower.heads, spec.headSize = tower.width / tower.heads;
  spec.layerNorm = tower.layerNorm, spec.gatedMlp = tower.gatedMlp;
  spec.qkvBias = spec.outputBias = spec.mlpBias = true;
  spec.frequencies = tower.frequencies;
  spec.adapter = tower.adapter;
  return spec;
}

std::vector<TowerStage> stagesOf(const TowerSpec& tower) {
  std::vector<TowerStage> stages{{TowerStage::Kind::Patches, 0}};
  int64_t level = 0;
  for (int64_t layer = 0; layer < tower.layers; ++layer) {
    stages.push_back({TowerStage::Kind::Block, layer});
    if (std::ranges::count(tower.deepstackLayers, layer) > 0) stages.push_back({TowerStage::Kind::Merger, ++level});
  }
  stages.push_back({TowerStage::Kind::Merger, 0});
  return stages;
}

}  // namespace cohort
