#include "native/model/decoder.h"

namespace cohort {

Span PackedTokens::append(std::span<const int32_t> tokens, int64_t position) {
  const Span place{std::ssize(ids), std::ssize(tokens)};
  for (const int32_t token : tokens) {
    ids.push_back(token);
    positions.push_back(position++);
  }
  return place;
}

Decoder::Decoder(ModelSpec spec, const Kernels& kernels, at::Device device)
    : spec_(std::move(spec)), kernels_(kernels), device_(device), frequencies_(toTensor(spec_.frequencies, device)) {}

Tensor Decoder::forward(const Parameters& weights, const PackedTokens& tokens, Tape* tape) const {
  Tape unkept;
  Tape& pass = tape ? *tape : unkept;
  pass.ids = toTensor(tokens.ids, device_);
  pass.positions = toTensor(tokens.positions, device_);
  pass.outputs = toTensor(tokens.outputs, device_);
  pass.positioned.layout = tokens.layout;
  pass.positioned.throughCache = tokens.throughCache;

  const Bucket& outer = weights[0];
  Tensor x = outer[Slot::Embedding].index_select(0, pass.ids);
  if (spec_.rotary()) {
    const Tensor angles = at::outer(pass.positions.to(at::kFloat), frequencies_);
    pass.positioned.cos = angles.cos() * spec_.rotaryScale;
    pass.positioned.sin = angles.sin() * spec_.rotaryScale;
  } else {
    x.add_(outer[Slot::Positions].index_select(0, pass.positions));
  }

  for (int64_t index = 0; index < spec_.layers; ++index) {
    const Layer layer(spec_, kernels_, weights[index + 1], pass.positioned, index);
    LayerActivations kept = layer.activations(x);
    x = layer.output(kept);
    if (!tape) continue;
    pass.layers.emplace_back().input = kept.input;
    if (!pass.recompute) pass.layers.back() = std::move(kept);
  }
  pass.beforeFinalNorm = x.index_select(0, pass.outputs);
  return finalNorm().forward(outer, pass.beforeFinalNorm);
}

void Decoder::backward(const Parameters& weights, Tape& tape, const Tensor& gradHidden,
                       const Parameters& gradients) const {
  Tensor grad = finalNorm().backward(weights[0], gradients[0], tape.beforeFinalNorm, gradHidden, {});
  grad = at::zeros({tape.ids.size(0), spec_.width}, grad.options()).index_add_(0, tape.outputs, grad);

  for (int64_t index = spec_.layers - 1; index >= 0; --index) {
    const Layer layer(spec_, kernels_, weights[index + 1], tape.positioned, index);
    const LayerActivations& kept = tape.layers.back();
    grad = layer.backward(tape.recompute ? layer.activations(kept.input) : kept, grad, gradients[index + 1]);
    tape.layers.pop_back();
  }

  grad = grad.to(at::kFloat);
  if (!spec_.rotary()) gradients[0][Slot::Positions].index_add_(0, tape.positions, grad);
  grad.masked_fill_((tape.ids == spec_.paddingToken).unsqueeze(1), 0);
  gradients[0][Slot::Embedding].index_add_(0, tape.ids, grad);
}

Tensor Decoder::logits(const Parameters& weights, const Tensor& hidden) const {
  return kernels_.linear(hidden, weights[0][Slot::Head], {}, {});
}

Tensor Decoder::logitsBackward(const Parameters& weights, const Tensor& hidden, const Tensor& gradLogits,
                               const Parameters& gradients) const {
  kernels_.addLinearWeightGradient(gradients[0][Slot::Head], gradLogits, hidden);
  return kernels_.linearInputGradient(gradLogits, weights[0][Slot::Head]);
}

}  // namespace cohort
