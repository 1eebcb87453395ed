#include "native/kernels/counter_rng.h"
#include "native/kernels/kernels.h"

namespace cohort {
namespace {

Tensor inverseRms(const Tensor& x, double epsilon) { return (x.square().mean(-1, true) + epsilon).rsqrt(); }

/// A contiguous copy of [T, heads, d] as [T * heads, d].
Tensor headRows(const Tensor& heads) { return heads.clone(at::MemoryFormat::Contiguous).flatten(0, 1); }

Tensor queriesAndKeys(const Tensor& heads, const HeadTransform& transform) {
  return heads.narrow(1, 0, transform.queryHeads + transform.keyHeads);
}

}  // namespace

Tensor Kernels::linear(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) const {
  const Tensor input = x.to(w.scalar_type());
  Tensor output = (bias.defined() ? at::addmm(bias, input, w.t()) : at::mm(input, w.t())).to(x.scalar_type());
  return residual.defined() ? output.add_(residual) : output;
}

void Kernels::addLowRank(const Tensor& output, const Tensor& low, const Tensor& b, std::span<const Span> modules,
                         double scale) const {
  const int64_t rank = b.size(1);
  const Tensor scaled = low * scale;
  for (int64_t index = 0, row = 0; const auto [start, length] : modules) {
    addLinear(output.narrow(1, start, length), scaled.narrow(1, rank * index++, rank),
              b.narrow(0, std::exchange(row, row + length), length));
  }
}

void Kernels::addLinear(const Tensor& output, const Tensor& x, const Tensor& w) const { output.addmm_(x, w.t()); }

Tensor Kernels::linearInputGradient(const Tensor& gradOutput, const Tensor& w) const {
  return at::mm(gradOutput.to(w.scalar_type()), w).to(gradOutput.scalar_type());
}

void Kernels::addLinearWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x,
                                      at::ScalarType precision) const {
  if (precision == at::kFloat) {
    gradW.addmm_(gradOutput.t(), x);
  } else {
    gradW.add_(at::mm(gradOutput.to(precision).t(), x.to(precision)));
  }
}

Tensor Kernels::rmsNorm(const Tensor& x, const Tensor& w, double epsilon) const {
  const Tensor asFloat = x.to(at::kFloat);
  return (asFloat * inverseRms(asFloat, epsilon)).to(x.scalar_type()) * w;
}

Tensor Kernels::rmsNormBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& w, double epsilon,
                                const Tensor& gradW, const Tensor& gradResidual) const {
  const Tensor asFloat = x.to(at::kFloat);
  const Tensor scale = inverseRms(asFloat, epsilon);
  const Tensor unit = asFloat * scale;
  const Tensor grad = gradOutput.to(at::kFloat);
  gradW.add_((grad * unit).sum(0));
  const Tensor gradUnit = grad * w;
  Tensor gradX = (gradUnit - unit * (gradUnit * unit).mean(-1, true)) * scale;
  if (gradResidual.defined()) gradX.add_(gradResidual);
  return gradX.to(x.scalar_type());
}

void Kernels::applyRope(const Tensor& heads, const Tensor& cos, const Tensor& sin, bool backward) const {
  const auto halves = heads.chunk(2, -1);
  const Tensor c = cos.unsqueeze(1);
  const Tensor s = (backward ? -sin : sin).unsqueeze(1);
  heads.copy_(at::cat({halves[0] * c - halves[1] * s, halves[1] * c + halves[0] * s}, -1));
}

void Kernels::transformHeads(const Tensor& heads, const HeadTransform& transform, const CachePools* cache) const {
  const auto [q, k, v] = transform.split(heads);
  const auto normalize = [&](const Tensor& part, const Tensor& weight, const Tensor& saved) {
    const Tensor rows = saved.defined() ? saved.copy_(part).flatten(0, 1) : headRows(part);
    part.copy_(rmsNorm(rows, weight, transform.epsilon).view(part.sizes()));
  };
  if (transform.queryNorm.defined()) {
    normalize(q, transform.queryNorm, transform.unnormedQueries);
    normalize(k, transform.keyNorm, transform.unnormedKeys);
  }
  if (transform.cos.defined()) applyRope(queriesAndKeys(heads, transform), transform.cos, transform.sin, false);
  if (!cache) return;
  scatterRows(cache->pools[0], cache->slots, k);
  scatterRows(cache->pools[1], cache->slots, v);
}

void Kernels::transformHeadsBackward(const Tensor& gradHeads, const HeadTransform& transform,
                                     const Tensor& gradQueryNorm, const Tensor& gradKeyNorm) const {
  if (transform.cos.defined()) applyRope(queriesAndKeys(gradHeads, transform), transform.cos, transform.sin, true);
  if (!transform.queryNorm.defined()) return;
  const auto throughNorm = [&](const Tensor& grad, const Tensor& input, const Tensor& weight,
                               const Tensor& gradWeight) {
    grad.copy_(
        rmsNormBackward(headRows(grad), input.flatten(0, 1), weight, transform.epsilon, gradWeight, {}).view_as(grad));
  };
  const Qkv gradients = transform.split(gradHeads);
  throughNorm(gradients.q, transform.unnormedQueries, transform.queryNorm, gradQueryNorm);
  throughNorm(gradients.k, transform.unnormedKeys, transform.keyNorm, gradKeyNorm);
}

Tensor Kernels::swiglu(const Tensor& gateUp) const {
  const auto halves = gateUp.chunk(2, -1);
  return at::silu(halves[0]) * halves[1];
}

Tensor Kernels::swigluBackward(const Tensor& gradOutput, const Tensor& gateUp) const {
  const auto halves = gateUp.chunk(2, -1);
  return at::cat({at::silu_backward(gradOutput * halves[1], halves[0]), gradOutput * at::silu(halves[0])}, -1);
}

Tensor Kernels::gelu(const Tensor& x) const { return at::gelu(x, "tanh"); }

Tensor Kernels::geluBackward(const Tensor& gradOutput, const Tensor& x) const {
  return at::gelu_backward(gradOutput, x, "tanh");
}

Tensor Kernels::dropout(const Tensor& x, const Tensor& keys, Dropout dropout) const {
  const Tensor columns = at::arange(x.size(1), keys.options());
  const Tensor bits = mix(mix(keys.unsqueeze(1).bitwise_xor(columns)).bitwise_xor(int64_t{dropout.salt}));
  return (x / (1 - dropout.probability)).masked_fill_(bits < static_cast<int64_t>(dropout.probability * 0x1p32), 0);
}

void Kernels::scatterRows(const Tensor& pool, const Tensor& slots, const Tensor& rows, const Tensor& picks) const {
  pool.index_copy_(0, slots, picks.defined() ? rows.index_select(0, picks) : rows);
}

}  // namespace cohort
