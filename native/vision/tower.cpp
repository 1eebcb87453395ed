#include "native/vision/tower.h"

#include <algorithm>

#include "native/profile.h"

namespace cohort {
namespace {

using Kind = TowerStage::Kind;

/// A deepstack merger joins a cell's patches before it norms them, and the final one after.
Tensor rowsToNorm(TowerStage stage, const Tensor& x) { return stage.index > 0 ? x.view({-1, 4 * x.size(1)}) : x; }

/// Adds to the gradients of a weight and its bias, unless they are frozen.
void addLinearGradients(const Kernels& kernels, const Bucket& weights, const Bucket& gradients, Slot weight, Slot bias,
                        const Tensor& gradOutput, const std::function<Tensor()>& input) {
  if (!gradients[weight].defined()) return;
  kernels.addLinearWeightGradient(gradients[weight], gradOutput, input(), weights[weight].scalar_type());
  if (gradients[bias].defined()) gradients[bias].add_(gradOutput.sum(0, false, at::kFloat));
}

}  // namespace

Tower::Tower(const ModelSpec& spec, const Kernels& kernels, at::TensorOptions activations)
    : spec_(*spec.tower),
      blocks_(blocksOf(spec_)),
      stages_(stagesOf(spec_)),
      firstLayer_(spec.layers),
      kernels_(kernels),
      activations_(activations) {}

Bucket Tower::fetch(Weights& weights, int64_t stage, int64_t direction) const {
  const int64_t next = stage + direction;
  return weights.layer(firstLayer_ + stage, next >= 0 && next < std::ssize(stages_) ? firstLayer_ + next : -1);
}

Layer Tower::block(TowerStage stage, const Bucket& weights, const Patches& patches) const {
  const bool inWindows = spec_.window > 0 && std::ranges::count(spec_.fullLayers, stage.index) == 0;
  return {blocks_, kernels_, weights, patches.positioned(inWindows), stage.index};
}

Tensor Tower::joined(TowerStage stage, const Bucket& weights, const Tensor& x) const {
  return mergerNorm().forward(weights, rowsToNorm(stage, x)).view({-1, 4 * spec_.width});
}

LayerActivations Tower::advance(TowerStage stage, const Bucket& weights, Trip& trip) const {
  LayerActivations kept;
  if (stage.kind == Kind::Patches) {
    trip.x = kernels_.linear(trip.patches.pixels(), weights[Slot::Embedding], weights[Slot::EmbeddingBias], {});
    if (spec_.positionSide > 0) trip.patches.addLearnedPositions(trip.x, weights[Slot::Positions]);
    trip.levels.resize(1 + spec_.deepstackLayers.size());
  } else if (stage.kind == Kind::Block) {
    const Layer layer = block(stage, weights, trip.patches);
    kept = layer.activations(trip.x);
    trip.x = layer.output(kept);
  } else {
    kept.input = trip.x;
    kept.up = kernels_.linear(joined(stage, weights, trip.x), weights[Slot::Up], weights[Slot::UpBias], {});
    const Tensor cells = kernels_.linear(at::gelu(kept.up), weights[Slot::Down], weights[Slot::DownBias], {});
    trip.levels[stage.index] = trip.patches.toPromptOrder(cells);
  }
  return kept;
}

Features Tower::encode(Weights& weights, std::span<const Picture* const> pictures) const {
  const Phase phase("vision tower");
  std::vector<Trip> trips;
  for (const Picture* picture : pictures) trips.push_back({{*picture, spec_, kernels_, activations_}});
  for (int64_t stage = 0; stage < std::ssize(stages_); ++stage) {
    const Bucket bucket = fetch(weights, stage, 1);
    for (Trip& trip : trips) advance(stages_[stage], bucket, trip);
  }
  Features features;
  for (size_t i = 0; i < trips.size(); ++i) features[pictures[i]->key] = at::stack(std::exchange(trips[i].levels, {}));
  return features;
}

void Tower::backward(Weights& weights, const Picture* picture, const Tensor& gradFeatures, bool recompute,
                     Gradients& gradients) const {
  const Phase phase("vision tower backward");
  std::optional<Trip> trip;
  if (picture) trip.emplace(Trip{{*picture, spec_, kernels_, activations_}});
  std::vector<LayerActivations> tape(stages_.size());
  for (int64_t stage = 0; stage < std::ssize(stages_); ++stage) {
    const Bucket bucket = fetch(weights, stage, 1);
    if (trip) tape[stage] = advance(stages_[stage], bucket, *trip);
    if (recompute && stages_[stage].kind == Kind::Block) tape[stage] = onlyInput(tape[stage].input);
  }

  Tensor grad;
  for (int64_t index = std::ssize(stages_) - 1; index >= 0; --index) {
    const TowerStage stage = stages_[index];
    const Bucket bucket = fetch(weights, index, -1), gradient = gradients.openLayer(firstLayer_ + index);
    const LayerActivations kept = std::move(tape[index]);
    if (trip && stage.kind == Kind::Merger) {
      const Tensor gradCells = trip->patches.fromPromptOrder(gradFeatures[stage.index]).to(activations_);
      const Tensor own = mergerBackward(stage, bucket, kept, gradCells, gradient);
      grad = grad.defined() ? grad.add_(own) : own;
    } else if (trip && stage.kind == Kind::Block) {
      const Layer layer = block(stage, bucket, trip->patches);
      grad = layer.backward(kept.qkv.defined() ? kept : layer.activations(kept.input), grad, gradient);
    } else if (trip) {
      patchesBackward(trip->patches, grad, bucket, gradient);
    }
    gradients.closeLayer(firstLayer_ + index, gradient);
  }
}

Tensor Tower::mergerBackward(TowerStage stage, const Bucket& weights, const LayerActivations& kept,
                             const Tensor& gradOutput, const Bucket& gradients) const {
  addLinearGradients(kernels_, weights, gradients, Slot::Down, Slot::DownBias, gradOutput,
                     [&] { return at::gelu(kept.up); });
  const Tensor gradUp = at::gelu_backward(kernels_.linearInputGradient(gradOutput, weights[Slot::Down]), kept.up);
  addLinearGradients(kernels_, weights, gradients, Slot::Up, Slot::UpBias, gradUp,
                     [&] { return joined(stage, weights, kept.input); });
  const Tensor rows = rowsToNorm(stage, kept.input);
  const Tensor gradNormed = kernels_.linearInputGradient(gradUp, weights[Slot::Up]).view(rows.sizes());
  return mergerNorm().backward(weights, gradients, rows, gradNormed, {}).view(kept.input.sizes());
}

void Tower::patchesBackward(const Patches& patches, const Tensor& grad, const Bucket& weights,
                            const Bucket& gradients) const {
  addLinearGradients(kernels_, weights, gradients, Slot::Embedding, Slot::EmbeddingBias, grad,
                     [&] { return patches.pixels(); });
  if (gradients[Slot::Positions].defined()) patches.addLearnedPositionGradient(gradients[Slot::Positions], grad);
}

}  // namespace cohort
