#include "native/vision/tower.h"

#include <algorithm>

#include "native/profile.h"

namespace cohort {
namespace {

using Kind = TowerStage::Kind;

}  // namespace

VisionTower::VisionTower(const ModelSpec& spec, const Kernels& kernels, at::TensorOptions activations)
    : spec_(*spec.tower),
      patchEmbedding_("embedding", {spec_.width}, 3 * 2 * spec_.patch * spec_.patch, spec_.patchBias),
      blocks_(makeLayers(spec_.layers, spec_.width, spec_.norm)),
      stages_(stagesOf(spec_)),
      firstLayer_(spec.depth()),
      kernels_(kernels),
      activations_(activations) {
  const int64_t merged = 4 * spec_.width;
  for (size_t level = 0; level <= spec_.deepstackLayers.size(); ++level) {
    const int64_t normWidth = level > 0 ? merged : spec_.width;
    mergers_.push_back({normWidth,
                        {"norm", normWidth, spec_.norm},
                        {"up", {merged}, merged, true},
                        {"down", {spec.width}, merged, true}});
  }
}

std::vector<Declaration> VisionTower::declare() const {
  std::vector<Declaration> declarations;
  for (const auto [kind, index] : stages_) {
    Declaration& own = declarations.emplace_back();
    if (kind == Kind::Block) {
      own = blocks_[index].declaration();
    } else if (kind == Kind::Merger) {
      mergers_[index].norm.declare(own.parameters);
      for (const Linear* linear : {&mergers_[index].up, &mergers_[index].down}) linear->declare(own.parameters);
    } else {
      patchEmbedding_.declare(own.parameters);
      // The pixels, before and after they are normalised and reordered.
      own.forwardScratch = own.backwardScratch = 3 * own.parameters.front().shape[1];
      const int64_t positions = spec_.positionSide * spec_.positionSide;
      if (positions > 0) own.parameters.push_back({"positions", ParameterKind::Matrix, {positions, spec_.width}});
    }
  }
  return declarations;
}

Bucket VisionTower::fetch(Weights& weights, int64_t stage, int64_t direction) const {
  const int64_t next = stage + direction;
  return weights.layer(firstLayer_ + stage, next >= 0 && next < std::ssize(stages_) ? firstLayer_ + next : -1);
}

BlockPass VisionTower::passOf(TowerStage stage, const Bucket& weights, const Patches& patches) const {
  const bool inWindows = spec_.window > 0 && std::ranges::count(spec_.fullLayers, stage.index) == 0;
  return {kernels_, weights, patches.layerContext(inWindows), stage.index, spec_.adapter ? &*spec_.adapter : nullptr};
}

Tensor VisionTower::joined(const Merger& merger, const BlockPass& pass, const Tensor& x) const {
  return merger.norm.forward(kernels_, pass.weights, x.view({-1, merger.normWidth})).view({-1, 4 * spec_.width});
}

Activations VisionTower::advance(TowerStage stage, const Bucket& weights, PictureState& state) const {
  const BlockPass pass = passOf(stage, weights, state.patches);
  if (stage.kind == Kind::Patches) {
    state.x = patchEmbedding_.forward(pass, state.patches.pixels());
    if (spec_.positionSide > 0) state.patches.addLearnedPositions(state.x, weights["positions"]);
    state.levels.resize(mergers_.size());
    return {};
  }
  if (stage.kind == Kind::Block) {
    const Activations saved = blocks_[stage.index].activations(pass, state.x);
    state.x = blocks_[stage.index].output(pass, saved);
    return saved;
  }
  const Merger& merger = mergers_[stage.index];
  const Tensor up = merger.up.forward(pass, joined(merger, pass, state.x));
  state.levels[stage.index] = state.patches.toPromptOrder(merger.down.forward(pass, at::gelu(up)));
  return {state.x, up};
}

Features VisionTower::encode(Weights& weights, std::span<const Picture* const> pictures) const {
  const Phase phase("vision tower");
  std::vector<PictureState> states;
  for (const Picture* picture : pictures) states.push_back({{*picture, spec_, kernels_, activations_}});
  for (int64_t stage = 0; stage < std::ssize(stages_); ++stage) {
    const Bucket bucket = fetch(weights, stage, 1);
    for (PictureState& state : states) advance(stages_[stage], bucket, state);
  }
  Features features;
  for (size_t i = 0; i < states.size(); ++i)
    features[pictures[i]->key] = at::stack(std::exchange(states[i].levels, {}));
  return features;
}

void VisionTower::backward(Weights& weights, const Picture* picture, const Tensor& gradFeatures, bool recompute,
                           Gradients& gradients) const {
  const Phase phase("vision tower backward");
  std::optional<PictureState> state;
  if (picture) state.emplace(PictureState{{*picture, spec_, kernels_, activations_}});
  std::vector<Activations> tape(stages_.size());
  for (int64_t stage = 0; stage < std::ssize(stages_); ++stage) {
    const Bucket bucket = fetch(weights, stage, 1);
    if (state) tape[stage] = advance(stages_[stage], bucket, *state);
    if (state && recompute && stages_[stage].kind == Kind::Block) tape[stage].resize(1);
  }

  Tensor grad;
  for (int64_t index = std::ssize(stages_) - 1; index >= 0; --index) {
    const TowerStage stage = stages_[index];
    const Bucket bucket = fetch(weights, index, -1), gradient = gradients.openLayer(firstLayer_ + index);
    const Activations saved = std::move(tape[index]);
    if (state && stage.kind == Kind::Merger) {
      const Tensor gradTokens = state->patches.fromPromptOrder(gradFeatures[stage.index]).to(activations_);
      const Tensor own =
          mergerBackward(mergers_[stage.index], passOf(stage, bucket, state->patches), saved, gradTokens, gradient);
      grad = grad.defined() ? grad.add_(own) : own;
    } else if (state && stage.kind == Kind::Block) {
      grad = blocks_[stage.index].backward(passOf(stage, bucket, state->patches), saved, grad, gradient);
    } else if (state) {
      const Patches& patches = state->patches;
      patchEmbedding_.addGradients(passOf(stage, bucket, patches), [&] { return patches.pixels(); }, grad, gradient);
      if (gradient["positions"].defined()) patches.addLearnedPositionGradient(gradient["positions"], grad);
    }
    gradients.closeLayer(firstLayer_ + index, gradient);
  }
}

Tensor VisionTower::mergerBackward(const Merger& merger, const BlockPass& pass, const Activations& saved,
                                   const Tensor& gradOutput, const Bucket& gradients) const {
  const Tensor &input = saved[0], &up = saved[1], rows = input.view({-1, merger.normWidth});
  Tensor grad = merger.down.backward(pass, [&] { return at::gelu(up); }, gradOutput, gradients);
  grad = merger.up.backward(pass, [&] { return joined(merger, pass, input); }, at::gelu_backward(grad, up), gradients);
  return merger.norm.backward(kernels_, pass.weights, gradients, rows, grad.view_as(rows)).view_as(input);
}

}  // namespace cohort
