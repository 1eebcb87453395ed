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
  for (const auto& [picture, span] : tokens.pictures) {
    parts.push_back(tokens.features->at(picture->key).narrow(1, span.start, span.length));
  }
  return parts.size() == 1 ? parts.front() : at::cat(parts, 1);
}

}  // namespace

void PackedTokens::append(const Prompt& prompt, std::span<const int32_t> completion, Span span) {
  const int64_t shift = std::ssize(ids) - span.start;
  for (int64_t i = span.start; i < span.end(); ++i) {
    const int64_t after = i - prompt.length();
    ids.push_back(after < 0 ? prompt.tokens[i] : after < std::ssize(completion) ? completion[after] : 0);
    positions.push_back(after >= 0       ? prompt.nextPosition + after
                        : prompt.visuals ? prompt.visuals->positions[3 * i]
                                         : i);
  }
  if (!prompt.visuals || span.start >= prompt.length()) return;
  const std::vector<int32_t>& places = prompt.visuals->places;
  const int64_t first = std::ranges::lower_bound(places, span.start) - places.begin();
  const int64_t end = std::ranges::lower_bound(places, span.end()) - places.begin();
  for (const int64_t place : std::span(places).subspan(first, end - first)) {
    visionTokens.push_back(place + shift);
    std::copy_n(prompt.visuals->positions.begin() + 3 * place, 3, std::back_inserter(visionPositions));
  }
  for (int64_t before = 0; const auto& [picture, whole] : prompt.pictures) {
    const int64_t from = std::max<int64_t>(first - before, 0), to = std::min(end - before, whole.length);
    if (from < to) pictures.push_back({picture, {from, to - from}});
    before += whole.length;
  }
}

PackedTokens PackedTokens::dummy() {
  PackedTokens tokens;
  tokens.ids = tokens.positions = tokens.outputs = {0};
  tokens.layout.segments = {{{0, 1}, {0, 1}, true}};
  return tokens;
}

Decoder::Decoder(ModelSpec spec, const Kernels& kernels, at::Device device, at::ScalarType activationType)
    : spec_(std::move(spec)),
      kernels_(kernels),
      device_(device),
      activationType_(activationType),
      layers_(makeLayers(spec_.layers, spec_.width, spec_.norm)),
      routeShape_(routeShapeOf(spec_.layers)),
      finalNorm_("finalNorm", spec_.width, spec_.norm),
      frequencies_(toTensor(spec_.frequencies, device)),
      axes_(spec_.tower ? toTensor(spec_.tower->axes, device).to(at::kLong) : Tensor()) {}

std::vector<Declaration> Decoder::declare() const {
  std::vector<Parameter> root{{"embedding", ParameterKind::Matrix, {spec_.vocabulary, spec_.width}}};
  if (!spec_.rotary()) root.push_back({"positions", ParameterKind::Matrix, {spec_.context, spec_.width}});
  if (!spec_.tiedHead) root.push_back({"head", ParameterKind::Matrix, {spec_.vocabulary, spec_.width}});
  finalNorm_.declare(root);
  std::vector<Declaration> declarations{{.parameters = root, .saved = {{{spec_.width}}}}};
  for (const Layer& layer : layers_) declarations.push_back(layer.declaration());
  return declarations;
}

HeadFormat Decoder::headFormat() const {
  HeadFormat heads = headFormatOf(spec_.layers, activationType_);
  heads.turned = std::ssize(spec_.frequencies);
  return heads;
}

std::unique_ptr<GraphCapturer> Decoder::graphCapturer() const {
  const bool canBeCaptured =
      (spec_.quantized.empty() || kernels_.capturesQuantized()) &&
      std::ranges::all_of(layers_, [&](const Layer& layer) { return layer.canBeCaptured(kernels_); });
  return canBeCaptured ? kernels_.graphCapturer(headFormat()) : nullptr;
}

Tensor Decoder::openRoutes(int64_t tokens) const {
  if (routeShape_.layers == 0) return {};
  return at::full({routeShape_.layers, tokens, routeShape_.perToken}, -1, at::dtype(at::kInt).device(device_));
}

DeviceTokens Decoder::toDevice(const PackedTokens& tokens) const {
  const auto ifAny = [&](const std::vector<int64_t>& values) {
    return values.empty() ? Tensor() : toTensor(values, device_);
  };
  const int64_t count = std::ssize(tokens.ids);
  LayerContext context{
      kernels_.planAttention(tokens.layout, headFormat()), {}, {}, tokens.cache, ifAny(tokens.dropoutKeys)};
  context.isKept = tokens.kept, context.state = tokens.state;
  if (isRecurrent(spec_.layers)) {
    context.recurrence = std::make_shared<Recurrence>(tokens.state ? Recurrence::ofCached(tokens.runs, device_)
                                                                   : Recurrence::ofTrees(tokens.layout, device_));
  }
  if (!tokens.balancing.empty()) {
    context.balancing = toTensor(tokens.balancing, device_).view({count, -1});
    context.balancingLoss = context.balancing.new_zeros({});
  }
  return {toTensor(tokens.ids, device_),
          toTensor(tokens.positions, device_),
          toTensor(tokens.outputs, device_),
          std::move(context),
          tokens.kept,
          tokens.kept ? tokens.kept->placesOf(tokens.keptSlots, device_) : KeptActivations::Places(),
          ifAny(tokens.visionTokens),
          ifAny(tokens.visionPositions),
          joinedFeatures(tokens),
          tokens.routes.empty()
              ? openRoutes(count)
              : toTensor(decodeRoutes(tokens.routes, routeShape_), device_).view({routeShape_.layers, count, -1})};
}

BlockPass Decoder::passOf(int64_t layer, const Bucket& weights, const DeviceTokens& tokens) const {
  BlockPass pass{kernels_, weights, tokens.layerContext, layer, spec_.adapter ? &*spec_.adapter : nullptr};
  if (std::holds_alternative<ExpertsSpec>(spec_.layers[layer].feedForward)) {
    pass.routes = tokens.routes[routeShapeOf(std::span(spec_.layers).first(layer)).layers];
  }
  return pass;
}

void Decoder::addRopeTables(DeviceTokens& tokens) const {
  if (!spec_.rotary()) return;
  const Tensor angles = at::outer(tokens.positions.to(at::kFloat), frequencies_);
  if (tokens.visionTokens.defined()) {
    const Tensor perFrequency = tokens.visionPositions.view({-1, 3}).index_select(1, axes_);
    angles.index_copy_(0, tokens.visionTokens, perFrequency.to(at::kFloat) * frequencies_);
  }
  tokens.layerContext.cos = angles.cos() * spec_.rotaryScale;
  tokens.layerContext.sin = angles.sin() * spec_.rotaryScale;
}

Tensor Decoder::forward(Weights& weights, const PackedTokens& tokens, Tape* tape) const {
  return forward(weights, toDevice(tokens), tape);
}

Tensor Decoder::forwardFromKept(const Weights& weights, const PackedTokens& tokens, Tape& tape) const {
  static_cast<DeviceTokens&>(tape) = toDevice(tokens);
  addRopeTables(tape);
  tape.beforeFinalNorm = tape.kept->load(spec_.depth(), tape.keptPlaces)[0].index_select(0, tape.outputs);
  return finalNorm_.forward(kernels_, weights.root(), tape.beforeFinalNorm);
}

Tensor Decoder::forward(Weights& weights, const DeviceTokens& tokens, Tape* tape) const {
  if (weights.beforeForward) weights.beforeForward();
  Tape localTape;
  Tape& pass = tape ? *tape : localTape;
  static_cast<DeviceTokens&>(pass) = tokens;
  pass.layerContext.isInference = !tape && !tokens.kept;

  const Bucket& root = weights.root();
  Tensor x = root["embedding"].index_select(0, pass.ids);
  if (!spec_.rotary()) x.add_(root["positions"].index_select(0, pass.positions));
  addRopeTables(pass);
  const Tensor features = std::exchange(pass.features, {});
  const int64_t levels = features.defined() ? features.size(0) : 0;
  if (levels > 0) x.index_copy_(0, pass.visionTokens, features[0]);

  for (int64_t index = 0; index < spec_.depth(); ++index) {
    const Bucket bucket = weights.layer(index, index + 1 < spec_.depth() ? index + 1 : -1);
    const BlockPass inLayer = passOf(index, bucket, pass);
    Activations saved = layers_[index].activations(inLayer, x);
    if (pass.kept) pass.kept->store(index, pass.keptPlaces, saved);
    x = layers_[index].output(inLayer, saved);
    if (index + 1 < levels) x.index_add_(0, pass.visionTokens, features[index + 1]);
    if (tape) pass.layers.push_back(pass.recompute ? Activations{saved[0]} : std::move(saved));
  }
  if (pass.kept) pass.kept->store(spec_.depth(), pass.keptPlaces, {x});
  pass.beforeFinalNorm = x.index_select(0, pass.outputs);
  return finalNorm_.forward(kernels_, root, pass.beforeFinalNorm);
}

Tensor Decoder::backward(Weights& weights, Tape& tape, const Tensor& gradHidden, Gradients& gradients) const {
  Tensor grad = finalNorm_.backward(kernels_, weights.root(), gradients.root(), tape.beforeFinalNorm, gradHidden);
  grad = at::zeros({tape.ids.size(0), spec_.width}, grad.options()).index_add_(0, tape.outputs, grad);

  std::vector<Tensor> gradLevels(
      tape.visionTokens.defined() && spec_.trainsTower() ? 1 + spec_.tower->deepstackLayers.size() : 0);
  const auto takeLevel = [&](size_t level) {
    if (level < gradLevels.size()) gradLevels[level] = grad.index_select(0, tape.visionTokens).to(at::kFloat);
  };
  for (int64_t index = spec_.depth() - 1; index >= 0; --index) {
    takeLevel(index + 1);
    const Bucket bucket = weights.layer(index, index - 1), gradient = gradients.openLayer(index);
    const Activations saved = tape.kept ? tape.kept->load(index, tape.keptPlaces) : std::move(tape.layers[index]);
    grad = layers_[index].backward(passOf(index, bucket, tape), saved, grad, gradient);
    gradients.closeLayer(index, gradient);
  }

  takeLevel(0);
  const Tensor gradFeatures = gradLevels.empty() ? Tensor() : at::stack(gradLevels);

  if (spec_.adapter) return gradFeatures;
  grad = grad.to(at::kFloat);
  if (!spec_.rotary()) gradients.root()["positions"].index_add_(0, tape.positions, grad);
  grad.masked_fill_((tape.ids == spec_.paddingToken).unsqueeze(1), 0);
  if (tape.visionTokens.defined()) grad.index_fill_(0, tape.visionTokens, 0);
  gradients.root()["embedding"].index_add_(0, tape.ids, grad);
  return gradFeatures;
}

Tensor Decoder::logits(const Weights& weights, const Tensor& hidden) const {
  return kernels_.linear(forHead(hidden, weights), weights.head(), {}, {});
}

Tensor Decoder::logitsBackward(const Weights& weights, const Tensor& hidden, const Tensor& gradLogits,
                               Gradients& gradients) const {
  if (!spec_.adapter) {
    kernels_.addLinearWeightGradient(headOf(gradients.root()), gradLogits, forHead(hidden, weights));
  }
  return kernels_.linearInputGradient(gradLogits, weights.head());
}

}  // namespace cohort
