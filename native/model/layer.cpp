#include "native/model/layer.h"

namespace cohort {
namespace {

/// A contiguous copy of [T, heads, d] as [T * heads, d].
Tensor headRows(const Tensor& heads) { return heads.clone(at::MemoryFormat::Contiguous).flatten(0, 1); }

}  // namespace

Tensor Norm::forward(const Bucket& weights, const Tensor& x) const {
  if (!spec_.layerNorm) return kernels_.rmsNorm(x, weights[weight_], spec_.normEpsilon);
  const at::ScalarType type = x.scalar_type();
  return at::layer_norm(x, {spec_.width}, weights[weight_].to(type), weights[bias_].to(type), spec_.normEpsilon);
}

Tensor Norm::backward(const Bucket& weights, const Bucket& gradients, const Tensor& x, const Tensor& gradOutput,
                      const Tensor& gradResidual) const {
  if (!spec_.layerNorm) {
    return kernels_.rmsNormBackward(gradOutput, x, weights[weight_], spec_.normEpsilon, gradients[weight_],
                                    gradResidual);
  }
  const Tensor w = weights[weight_].to(x.scalar_type()), b = weights[bias_].to(x.scalar_type());
  const auto [output, mean, inverseStd] = at::native_layer_norm(x, {spec_.width}, w, b, spec_.normEpsilon);
  const auto [gradX, gradW, gradB] =
      at::native_layer_norm_backward(gradOutput, x, {spec_.width}, mean, inverseStd, w, b, {true, true, true});
  gradients[weight_].add_(gradW);
  gradients[bias_].add_(gradB);
  return gradResidual.defined() ? gradX.add_(gradResidual) : gradX;
}

Layer::Layer(const ModelSpec& spec, const Kernels& kernels, const Bucket& weights, const Positioned& tokens,
             int64_t index)
    : spec_(spec),
      kernels_(kernels),
      weights_(weights),
      tokens_(tokens),
      index_(index),
      attentionNorm_(spec, kernels, Slot::AttentionNorm, Slot::AttentionNormBias),
      mlpNorm_(spec, kernels, Slot::MlpNorm, Slot::MlpNormBias) {}

LayerActivations Layer::activations(const Tensor& input) const {
  LayerActivations kept;
  kept.input = input;
  kept.qkv = project(Slot::Qkv, Slot::QkvBias, attentionNorm_.forward(weights_, input));
  const Qkv heads = splitHeads(kept.qkv);
  if (spec_.queryKeyNorm) {
    const auto normalize = [&](const Tensor& part, Slot slot) {
      const Tensor rows = headRows(part);
      part.copy_(kernels_.rmsNorm(rows, weights_[slot], spec_.normEpsilon).view(part.sizes()));
      return rows.view(part.sizes());
    };
    kept.unnormedQueries = normalize(heads.q, Slot::QueryNorm);
    kept.unnormedKeys = normalize(heads.k, Slot::KeyNorm);
  }
  rotate(kept.qkv, false);
  kept.attended = tokens_.attention->forward(tokens_.throughCache ? tokens_.throughCache(index_, heads) : heads);
  kept.afterAttention = project(Slot::Output, Slot::OutputBias, kept.attended.output.flatten(1), input);
  kept.up = project(Slot::Up, Slot::UpBias, mlpNorm_.forward(weights_, kept.afterAttention));
  return kept;
}

Tensor Layer::output(const LayerActivations& kept) const {
  return project(Slot::Down, Slot::DownBias, activate(kept.up), kept.afterAttention);
}

Tensor Layer::backward(const LayerActivations& kept, const Tensor& gradOutput, const Bucket& gradients) const {
  return attentionBackward(kept, mlpBackward(kept, gradOutput, gradients), gradients);
}

Tensor Layer::mlpBackward(const LayerActivations& kept, const Tensor& gradOutput, const Bucket& gradients) const {
  addProjectionGradients(gradients, Slot::Down, Slot::DownBias, activate(kept.up), gradOutput);
  Tensor grad = kernels_.linearInputGradient(gradOutput, weights_[Slot::Down]);
  grad = spec_.gatedMlp ? kernels_.swigluBackward(grad, kept.up) : at::gelu_backward(grad, kept.up, "tanh");
  addProjectionGradients(gradients, Slot::Up, Slot::UpBias, mlpNorm_.forward(weights_, kept.afterAttention), grad);
  grad = kernels_.linearInputGradient(grad, weights_[Slot::Up]);
  return mlpNorm_.backward(weights_, gradients, kept.afterAttention, grad, gradOutput);
}

Tensor Layer::attentionBackward(const LayerActivations& kept, const Tensor& gradOutput, const Bucket& gradients) const {
  const Tensor& attended = kept.attended.output;
  addProjectionGradients(gradients, Slot::Output, Slot::OutputBias, attended.flatten(1), gradOutput);
  const Tensor gradAttended = kernels_.linearInputGradient(gradOutput, weights_[Slot::Output]).view(attended.sizes());
  const Tensor gradQkv = at::zeros_like(kept.qkv);
  const Qkv gradHeads = splitHeads(gradQkv);
  tokens_.attention->backward(gradAttended, splitHeads(kept.qkv), kept.attended, gradHeads);
  rotate(gradQkv, true);
  if (spec_.queryKeyNorm) {
    const auto throughNorm = [&](const Tensor& grad, const Tensor& unnormed, Slot slot) {
      grad.copy_(kernels_
                     .rmsNormBackward(headRows(grad), unnormed.flatten(0, 1), weights_[slot], spec_.normEpsilon,
                                      gradients[slot], {})
                     .view(grad.sizes()));
    };
    throughNorm(gradHeads.q, kept.unnormedQueries, Slot::QueryNorm);
    throughNorm(gradHeads.k, kept.unnormedKeys, Slot::KeyNorm);
  }
  addProjectionGradients(gradients, Slot::Qkv, Slot::QkvBias, attentionNorm_.forward(weights_, kept.input), gradQkv);
  const Tensor gradNormed = kernels_.linearInputGradient(gradQkv, weights_[Slot::Qkv]);
  return attentionNorm_.backward(weights_, gradients, kept.input, gradNormed, gradOutput);
}

Tensor Layer::project(Slot weight, Slot bias, const Tensor& x, const Tensor& residual) const {
  return kernels_.linear(x, weights_[weight], weights_[bias], residual);
}

void Layer::addProjectionGradients(const Bucket& gradients, Slot weight, Slot bias, const Tensor& x,
                                   const Tensor& gradOutput) const {
  kernels_.addLinearWeightGradient(gradients[weight], gradOutput, x, weights_[weight].scalar_type());
  if (gradients[bias].defined()) gradients[bias].add_(gradOutput.sum(0, false, at::kFloat));
}

Tensor Layer::activate(const Tensor& up) const { return spec_.gatedMlp ? kernels_.swiglu(up) : at::gelu(up, "tanh"); }

Qkv Layer::splitHeads(const Tensor& qkv) const {
  const auto parts =
      qkv.view({qkv.size(0), -1, spec_.headSize}).split_with_sizes({spec_.heads, spec_.keyHeads, spec_.keyHeads}, 1);
  return {parts[0], parts[1], parts[2]};
}

void Layer::rotate(const Tensor& qkv, bool backward) const {
  if (!spec_.rotary()) return;
  const Tensor queriesAndKeys = qkv.view({qkv.size(0), -1, spec_.headSize}).narrow(1, 0, spec_.heads + spec_.keyHeads);
  kernels_.rotate(queriesAndKeys, tokens_.cos, tokens_.sin, backward);
}

}  // namespace cohort
