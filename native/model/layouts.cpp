#include "native/model/layouts.h"

#include <cmath>

#include "native/model/decoder.h"
#include "native/model/value_head.h"
#include "native/vision/tower.h"

namespace cohort {
namespace {

Layouts padded(std::vector<BucketLayout> layouts, int64_t ranks) {
  for (BucketLayout& layout : layouts) layout.padFor(ranks);
  return std::make_shared<const std::vector<BucketLayout>>(std::move(layouts));
}

}  // namespace

std::vector<Declaration> declarationsOf(const ModelSpec& spec) {
  validate(spec);
  const Kernels kernels;
  std::vector<Declaration> declarations = Decoder(spec, kernels, at::kCPU, at::kFloat).declare();
  if (!spec.tower) return declarations;
  for (Declaration& stage : VisionTower(spec, kernels, {}).declare()) declarations.push_back(std::move(stage));
  return declarations;
}

Layouts layoutOf(const ModelSpec& spec, int64_t ranks, at::ScalarType dtype) {
  std::vector<BucketLayout> layouts;
  for (Declaration& declaration : declarationsOf(spec)) {
    for (Parameter& parameter : declaration.parameters) {
      const auto found = spec.quantized.find({std::ssize(layouts), parameter.slot});
      if (found != spec.quantized.end()) parameter.quantization = found->second;
    }
    layouts.emplace_back(declaration.parameters, at::elementSize(dtype));
  }
  if (spec.valueHead && !spec.adapter) addValueHead(layouts[0], spec.width);
  return padded(std::move(layouts), ranks);
}

Layouts trainedLayoutOf(const ModelSpec& spec, int64_t ranks) {
  require(!spec.tower || spec.tower->adapter.has_value() == (spec.adapter && spec.tower->trained),
          "a vision tower has an adapter exactly when it is trained and the decoder has one");
  std::vector<BucketLayout> layouts = *layoutOf(spec, ranks);
  if (!spec.trainsTower()) layouts.resize(spec.depth() + 1);
  for (int64_t bucket = 0; spec.adapter && bucket < std::ssize(layouts); ++bucket) {
    const AdapterSpec* adapter = adapterOf(spec, bucket);
    require(!adapter || (adapter->rank > 0 && adapter->rank <= 1 << 16 && std::isfinite(adapter->scale) &&
                         adapter->dropout >= 0 && adapter->dropout < 1),
            "an adapter's setting is out of range");
    layouts[bucket] = adapter ? layouts[bucket].adapted(*adapter) : BucketLayout();
  }
  if (spec.valueHead && spec.adapter) addValueHead(layouts[0], spec.width);
  return padded(std::move(layouts), ranks);
}

const AdapterSpec* adapterOf(const ModelSpec& spec, int64_t bucket) {
  if (bucket <= spec.depth()) return spec.adapter ? &*spec.adapter : nullptr;
  const bool isBlock = stagesOf(*spec.tower).at(bucket - spec.depth() - 1).kind == TowerStage::Kind::Block;
  return isBlock && spec.tower->adapter ? &*spec.tower->adapter : nullptr;
}

}  // namespace cohort
