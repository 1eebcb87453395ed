#include "native/model/decoder.h"

namespace cohort {
namespace {

/// A float32 head takes float32 inputs, and so gives float32 logits.
Tensor forHead(const Tensor& hidden, const Weights& weights) {
  return weights.head().scalar_type() == at::kFloat ? hidden.to(at::kFloat) : hidden;
}

Tensor joinedFeatures(const PackedTokens& tokens) {
  if (!tokens.features || tokens.pictures.empty()) return {};
  std::vector<Tensor> parts;
  for (const Picture* picture : tokens.pictures) parts.push_back(tokens.features->at(picture->key));
  return parts.size() == 1 ? parts.front() : at::cat(parts, 1);
}

}  // namespace

Span PackedTokens::append(std::span<const int32_t> tokens, int64_t position) {
  const Span place{std::ssize(ids), std::ssize(tokens)};
  for (const int32_t token : tokens) {
    ids.push_back(token);
    positions.push_back(position++);
  }
  return place;
}

Span PackedTokens::append(const Prompt& prompt) {
  const Span place = append(prompt.tokens, 0);
  if (!prompt.visuals) return place;
  const auto& [own, places, threes] = *prompt.visuals;
  for (const Picture& picture : own) pictures.push_back(&picture);
  for (int64_t token = 0; token < place.length; ++token) positions[place.start + token] = threes[3 * token];
  for (const int64_t token : places) {
    cells.push_back(place.start + token);
    cellPositions.insert(cellPositions.end(), threes.begin() + 3 * token, threes.begin() + 3 * token + 3);
  }
  return place;
}

PackedTokens PackedTokens::filler() {
  PackedTokens tokens;
  const Span place = tokens.append(std::array{0}, 0);
  tokens.layout.push_back({{}, {{place, place}}});
  tokens.outputs.push_back(0);
  return tokens;
}

Decoder::Decoder(ModelSpec spec, const Kernels& kernels, at::Device device, at::ScalarType activationType)
    : spec_(std::move(spec)),
      kernels_(kernels),
      device_(device),
      activationType_(activationType),
      frequencies_(toTensor(spec_.frequencies, device)),
      axes_(spec_.tower ? toTensor(spec_.tower->axes, device).to(at::kLong) : Tensor()) {}

PlacedTokens Decoder::place(const PackedTokens& tokens) const {
  const auto ifAny = [&](const std::vector<int64_t>& values) {
    return values.empty() ? Tensor() : toTensor(values, device_);
  };
  return {toTensor(tokens.ids, device_),
          toTensor(tokens.positions, device_),
          toTensor(tokens.outputs, device_),
          {kernels_.planAttention(tokens.layout, headFormat()), {}, {}, tokens.throughCache, ifAny(tokens.dropoutKeys)},
          tokens.kept,
          tokens.kept ? toTensor(tokens.keptSlots, device_) : Tensor(),
          ifAny(tokens.cells),
          ifAny(tokens.cellPositions),
          joinedFeatures(tokens)};
}

void Decoder::addRotation(PlacedTokens& tokens) const {
  if (!spec_.rotary()) return;
  const Tensor angles = at::outer(tokens.positions.to(at::kFloat), frequencies_);
  if (tokens.cells.defined()) {
    const Tensor perFrequency = tokens.cellPositions.view({-1, 3}).index_select(1, axes_);
    angles.index_copy_(0, tokens.cells, perFrequency.to(at::kFloat) * frequencies_);
  }
  tokens.positioned.cos = angles.cos() * spec_.rotaryScale;
  tokens.positioned.sin = angles.sin() * spec_.rotaryScale;
}

Tensor Decoder::forward(Weights& weights, const PackedTokens& tokens, Tape* tape) const {
  return forward(weights, place(tokens), tape);
}

Tensor Decoder::recall(const Weights& weights, const PackedTokens& tokens, Tape& tape) const {
  static_cast<PlacedTokens&>(tape) = place(tokens);
  addRotation(tape);
  tape.beforeFinalNorm = tape.kept->load(spec_.layers, tape.keptSlots.index_select(0, tape.outputs)).input;
  return finalNorm().forward(weights.outer(), tape.beforeFinalNorm);
}

Tensor Decoder::forward(Weights& weights, const PlacedTokens& tokens, Tape* tape) const {
  if (weights.beforeForward) weights.beforeForward();
  Tape unkept;
  Tape& pass = tape ? *tape : unkept;
  static_cast<PlacedTokens&>(pass) = tokens;

  const Bucket& outer = weights.outer();
  Tensor x = outer[Slot::Embedding].index_select(0, pass.ids).to(activationType_);
  if (!spec_.rotary()) x.add_(outer[Slot::Positions].index_select(0, pass.positions));
  addRotation(pass);
  const Tensor features = std::exchange(pass.features, {});
  const int64_t levels = features.defined() ? features.size(0) : 0;
  if (levels > 0) x.index_copy_(0, pass.cells, features[0]);

  for (int64_t index = 0; index < spec_.layers; ++index) {
    const Bucket bucket = weights.layer(index, index + 1 < spec_.layers ? index + 1 : -1);
    const Layer layer(spec_, kernels_, bucket, pass.positioned, index);
    LayerActivations kept = layer.activations(x);
    if (pass.kept) pass.kept->store(index, pass.keptSlots, kept);
    x = layer.output(kept);
    if (index + 1 < levels) x.index_add_(0, pass.cells, features[index + 1]);
    if (tape) pass.layers.push_back(pass.recompute ? onlyInput(kept.input) : std::move(kept));
  }
  if (pass.kept) pass.kept->store(spec_.layers, pass.keptSlots, onlyInput(x));
  pass.beforeFinalNorm = x.index_select(0, pass.outputs);
  return finalNorm().forward(outer, pass.beforeFinalNorm);
}

Tensor Decoder::backward(Weights& weights, Tape& tape, const Tensor& gradHidden, Gradients& gradients) const {
  Tensor grad = finalNorm().backward(weights.outer(), gradients.outer(), tape.beforeFinalNorm, gradHidden, {});
  grad = at::zeros({tape.ids.size(0), spec_.width}, grad.options()).index_add_(0, tape.outputs, grad);

  std::vector<Tensor> gradLevels(tape.cells.defined() && spec_.trainsTower() ? 1 + spec_.tower->deepstackLayers.size()
                                                                             : 0);
  const auto takeLevel = [&](size_t level) {
    if (level < gradLevels.size()) gradLevels[level] = grad.index_select(0, tape.cells).to(at::kFloat);
  };
  for (int64_t index = spec_.layers - 1; index >= 0; --index) {
    takeLevel(index + 1);
    const Bucket bucket = weights.layer(index, index - 1), gradient = gradients.openLayer(index);
    const Layer layer(spec_, kernels_, bucket, tape.positioned, index);
    const LayerActivations kept = tape.kept ? tape.kept->load(index, tape.keptSlots) : std::move(tape.layers[index]);
    grad = layer.backward(kept.qkv.defined() ? kept : layer.activations(kept.input), grad, gradient);
    gradients.closeLayer(index, gradient);
  }

  takeLevel(0);
  const Tensor gradFeatures = gradLevels.empty() ? Tensor() : at::stack(gradLevels);

  if (spec_.adapter) return gradFeatures;
  grad = grad.to(at::kFloat);
  if (!spec_.rotary()) gradients.outer()[Slot::Positions].index_add_(0, tape.positions, grad);
  grad.masked_fill_((tape.ids == spec_.paddingToken).unsqueeze(1), 0);
  if (tape.cells.defined()) grad.index_fill_(0, tape.cells, 0);
  gradients.outer()[Slot::Embedding].index_add_(0, tape.ids, grad);
  return gradFeatures;
}

Tensor Decoder::logits(const Weights& weights, const Tensor& hidden) const {
  return kernels_.linear(forHead(hidden, weights), weights.head(), {}, {});
}

Tensor Decoder::logitsBackward(const Weights& weights, const Tensor& hidden, const Tensor& gradLogits,
                               Gradients& gradients) const {
  if (!spec_.adapter) {
    kernels_.addLinearWeightGradient(gradients.outer()[Slot::Head], gradLogits, forHead(hidden, weights),
                                     weights.head().scalar_type());
  }
  return kernels_.linearInputGradient(gradLogits, weights.head());
}

}  // namespace cohort
