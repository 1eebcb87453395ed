// Small random models for the native tests.
#pragma once

#include <mutex>

#include "native/engine.h"
#include "native/model/layouts.h"
#include "test/native/check.h"

namespace cohort::test {

/// Qwen3's features, with biases on top. The layers' feed-forwards differ.
inline ModelSpec rotarySpec() {
  ModelSpec spec;
  spec.vocabulary = 53, spec.width = 24, spec.context = 256;
  const AttentionSpec attention{4, 2, 16, true, true, true};
  spec.layers = {{attention, MlpSpec{40, true, true}}, {attention, MlpSpec{48, true, true}}};
  for (int j = 0; j < 8; ++j) spec.frequencies.push_back(std::pow(100.0f, -j / 8.0f));
  return spec;
}

/// GPT-2's features.
inline ModelSpec learnedPositionSpec() {
  ModelSpec spec = rotarySpec();
  spec.frequencies.clear();
  spec.layers.assign(2, {AttentionSpec{4, 4, 16, false, true, true}, MlpSpec{40, false, true}});
  spec.norm.layerNorm = spec.tiedHead = true;
  return spec;
}

/// Qwen3.5's features, in a layer with DeltaNet and experts, one with gated attention, and one with both again.
inline ModelSpec hybridSpec() {
  ModelSpec spec = rotarySpec();
  const DeltaNetSpec deltaNet{1, 2, 16, 8};
  const ExpertsSpec experts{5, 2, 8, true, 12};
  spec.layers = {{deltaNet, experts},
                 {AttentionSpec{4, 2, 16, true, false, false, true}, MlpSpec{40}},
                 {deltaNet, ExpertsSpec{5, 2, 16}}};
  spec.frequencies.resize(2);
  spec.norm.zeroCentred = true;
  return spec;
}

/// Adapts queries and values but not keys, part of the up projection, and all of the down one.
inline ModelSpec adapted(ModelSpec spec, double dropout = 0, TrainedBiases biases = TrainedBiases::All) {
  const AttentionSpec& heads = attentionOf(spec.layers);
  const int64_t queries = heads.heads * heads.headSize, keys = heads.keyHeads * heads.headSize;
  spec.adapter = {3, 0.7, dropout, biases};
  spec.adapter->outputs = {{"qkv", {{0, queries}, {queries + keys, keys}}},
                           {"up", {{20, 20}}},
                           {"down", {{0, spec.width}}},
                           {"deltaInput", {{0, 48}}},
                           {"deltaGates", {{2, 2}}},
                           {"sharedGate", {{0, 1}}}};
  for (const char* slot : {"expertsUp", "expertsDown"}) {
    if (dropout == 0) spec.adapter->outputs[slot] = {{0, 1}};
  }
  return spec;
}

inline void fillAtRandom(const Buckets& masterWeights) {
  for (int64_t index = 0; index < masterWeights.count(); ++index) {
    const BucketLayout& layout = masterWeights.layout(index);
    const Bucket bucket = layout.view(at::zeros({layout.size()}));
    for (const Parameter& parameter : layout.entries()) {
      bucket[parameter.slot].copy_(at::randn(parameter.shape) * (parameter.shape.size() == 2 ? 0.25 : 0.8));
    }
    masterWeights.local(index).copy_(
        bucket.flat().narrow(0, masterWeights.range(index).start, masterWeights.range(index).length));
  }
}

/// Every call gives the same weights. With an adapter, the base has the weights of the same spec without one.
inline std::unique_ptr<Engine> randomEngine(const ModelSpec& spec, EngineOptions options = {},
                                            at::Device device = testDevice()) {
  options.placement.device = device;
  auto engine = std::make_unique<Engine>(spec, options);
  {
    // Ranks are threads here, and share libtorch's generator.
    static std::mutex drawing;
    const std::lock_guard lock(drawing);
    at::manual_seed(5);
    if (spec.adapter) fillAtRandom(engine->part(Part::Base));
    fillAtRandom(engine->part(Part::Weights));
  }
  engine->syncFromMasterWeights();
  return engine;
}

inline Tensor flatten(const Buckets& buckets) {
  std::vector<Tensor> flats;
  for (int64_t index = 0; index < buckets.count(); ++index) flats.push_back(buckets.local(index));
  return at::cat(flats);
}

inline std::vector<int32_t> randomTokens(int64_t count) { return toVector<int32_t>(at::randint(53, {count})); }

inline void addPrompt(Batch& batch, const std::vector<int32_t>& prompt, const std::vector<std::vector<int32_t>>& rows) {
  if (batch.offsets.empty()) batch.offsets = batch.promptOffsets = {0};
  for (const auto& row : rows) {
    batch.tokens.insert(batch.tokens.end(), row.begin(), row.end());
    batch.offsets.push_back(batch.tokens.size());
    batch.promptOfRow.push_back(batch.promptOffsets.size() - 1);
  }
  batch.promptTokens.insert(batch.promptTokens.end(), prompt.begin(), prompt.end());
  batch.promptOffsets.push_back(batch.promptTokens.size());
}

}  // namespace cohort::test
