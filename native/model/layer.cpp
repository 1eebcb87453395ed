#include "native/model/layer.h"

namespace cohort {
namespace {

std::unique_ptr<const Block> blockOf(const auto& variant, int64_t width, const NormSpec& norm) {
  return std::visit([&](const auto& spec) { return makeBlock(spec, width, norm); }, variant);
}

template <typename T>
void append(std::vector<T>& all, std::vector<T> more) {
  all.insert(all.end(), std::move_iterator(more.begin()), std::move_iterator(more.end()));
}

}  // namespace

Layer::Layer(const LayerSpec& spec, int64_t width, const NormSpec& norm)
    : mixer_{{"mixerNorm", width, norm}, blockOf(spec.mixer, width, norm)},
      feedForward_{{"feedForwardNorm", width, norm}, blockOf(spec.feedForward, width, norm)} {
  for (const Sublayer* sublayer : {&mixer_, &feedForward_}) sublayer->norm.declare(declaration_.parameters);
  for (Sublayer* sublayer : {&mixer_, &feedForward_}) {
    const Declaration own = sublayer->block->declare();
    sublayer->saved = {std::ssize(declaration_.saved), 1 + std::ssize(own.saved)};
    declaration_.saved.push_back({{width}});
    append(declaration_.saved, own.saved);
    append(declaration_.parameters, own.parameters);
    append(declaration_.cached, own.cached);
    append(declaration_.state, own.state);
    // Besides a block's own temporaries there are the output and, going backward, the stream's gradients.
    declaration_.forwardScratch = std::max(declaration_.forwardScratch, own.forwardScratch + width);
    declaration_.backwardScratch = std::max(declaration_.backwardScratch, own.backwardScratch + 6 * width);
    declaration_.flopsPerKey += own.flopsPerKey;
  }
}

Activations Layer::activations(const BlockPass& pass, const Tensor& input) const {
  Activations saved;
  saved.reserve(declaration_.saved.size());
  const auto run = [&](const Sublayer& sublayer, const Tensor& x) {
    saved.push_back(x);
    append(saved, sublayer.block->activations(pass, sublayer.norm.forward(pass.kernels, pass.weights, x)));
  };
  run(mixer_, input);
  run(feedForward_, mixer_.block->output(pass, mixer_.own(saved), input));
  return saved;
}

Tensor Layer::output(const BlockPass& pass, const Activations& saved) const {
  return feedForward_.block->output(pass, feedForward_.own(saved), feedForward_.input(saved));
}

Tensor Layer::backward(const BlockPass& pass, const Activations& saved, const Tensor& gradOutput,
                       const Bucket& gradients) const {
  if (saved.size() == 1) return backward(pass, activations(pass, saved[0]), gradOutput, gradients);
  Tensor grad = gradOutput;
  for (const Sublayer* sublayer : {&feedForward_, &mixer_}) {
    const Tensor& x = sublayer->input(saved);
    const auto normed = [&] { return sublayer->norm.forward(pass.kernels, pass.weights, x); };
    const Tensor gradNormed = sublayer->block->backward(pass, sublayer->own(saved), normed, grad, gradients);
    grad = sublayer->norm.backward(pass.kernels, pass.weights, gradients, x, gradNormed, grad);
  }
  return grad;
}

HeadFormat headFormatOf(std::span<const LayerSpec> specs, at::ScalarType dtype) {
  const AttentionSpec& heads = attentionOf(specs);
  return {dtype, heads.headSize, heads.heads, heads.keyHeads};
}

std::vector<Layer> makeLayers(std::span<const LayerSpec> specs, int64_t width, const NormSpec& norm) {
  std::vector<Layer> layers;
  for (const LayerSpec& spec : specs) layers.emplace_back(spec, width, norm);
  return layers;
}

}  // namespace cohort
