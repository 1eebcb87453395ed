#include "native/kernels/counter_rng.h"
#include "native/kernels/kernels.h"

namespace cohort {
namespace {

Tensor inverseRms(const Tensor& x, double epsilon) { return (x.square().mean(-1, true) + epsilon).rsqrt(); }

/// A contiguous copy of [T, heads, d] as [T * heads, d].
Tensor headRows(const Tensor& heads) { return heads.clone(at::MemoryFormat::Contiguous).flatten(0, 1); }

void turnQueriesAndKeys(const Kernels& kernels, const Tensor& heads, const HeadTransform& transform, bool backward) {
  if (!transform.cos.defined()) return;
  const auto turn = [&](const Tensor& part) { kernels.applyRope(part, transform.cos, transform.sin, backward); };
  if (!transform.hasGates) return turn(heads.narrow(1, 0, transform.queryHeads + transform.keyHeads));
  const Qkv parts = transform.split(heads);
  turn(parts.q), turn(parts.k);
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

void Kernels::addLinearWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x) const {
  x.scalar_type() == at::kFloat ? gradW.addmm_(gradOutput.t(), x) : gradW.add_(at::mm(gradOutput.t(), x));
}

Tensor Kernels::rmsNorm(const Tensor& x, const Tensor& w, RmsNormSettings settings) const {
  const Tensor asFloat = x.to(at::kFloat), unit = asFloat * inverseRms(asFloat, settings.epsilon);
  return settings.isZeroCentred ? (unit * (w.to(at::kFloat) + 1)).to(x.scalar_type()) : unit.to(x.scalar_type()) * w;
}

Tensor Kernels::rmsNormBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& w, RmsNormSettings settings,
                                const Tensor& gradW, const Tensor& gradResidual) const {
  const Tensor asFloat = x.to(at::kFloat);
  const Tensor scale = inverseRms(asFloat, settings.epsilon);
  const Tensor unit = asFloat * scale;
  const Tensor grad = gradOutput.to(at::kFloat);
  gradW.add_((grad * unit).sum(0));
  const Tensor gradUnit = grad * (settings.isZeroCentred ? w.to(at::kFloat) + 1 : w);
  Tensor gradX = (gradUnit - unit * (gradUnit * unit).mean(-1, true)) * scale;
  if (gradResidual.defined()) gradX.add_(gradResidual);
  return gradX.to(x.scalar_type());
}

void Kernels::applyRope(const Tensor& heads, const Tensor& cos, const Tensor& sin, bool backward) const {
  const Tensor turned = heads.narrow(2, 0, 2 * cos.size(1));
  const auto halves = turned.chunk(2, -1);
  const Tensor c = cos.unsqueeze(1);
  const Tensor s = (backward ? -sin : sin).unsqueeze(1);
  turned.copy_(at::cat({halves[0] * c - halves[1] * s, halves[1] * c + halves[0] * s}, -1));
}

void Kernels::transformHeads(const Tensor& heads, const HeadTransform& transform, const CachePools* cache) const {
  const auto [q, k, v] = transform.split(heads);
  const auto normalize = [&](const Tensor& part, const Tensor& weight, const Tensor& saved) {
    const Tensor rows = saved.defined() ? saved.copy_(part).flatten(0, 1) : headRows(part);
    part.copy_(rmsNorm(rows, weight, transform.norm).view(part.sizes()));
  };
  if (transform.queryNorm.defined()) {
    normalize(q, transform.queryNorm, transform.unnormedQueries);
    normalize(k, transform.keyNorm, transform.unnormedKeys);
  }
  turnQueriesAndKeys(*this, heads, transform, false);
  if (!cache) return;
  scatterRows(cache->pools[0], cache->slots, k);
  scatterRows(cache->pools[1], cache->slots, v);
}

void Kernels::transformHeadsBackward(const Tensor& gradHeads, const HeadTransform& transform,
                                     const Tensor& gradQueryNorm, const Tensor& gradKeyNorm) const {
  turnQueriesAndKeys(*this, gradHeads, transform, true);
  if (!transform.queryNorm.defined()) return;
  const auto throughNorm = [&](const Tensor& grad, const Tensor& input, const Tensor& weight,
                               const Tensor& gradWeight) {
    grad.copy_(
        rmsNormBackward(headRows(grad), input.flatten(0, 1), weight, transform.norm, gradWeight, {}).view_as(grad));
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

Tensor Kernels::gate(const Tensor& x, const Tensor& gates, GateKind kind) const {
  return x * (kind == GateKind::Silu ? at::silu(gates) : at::sigmoid(gates));
}

Tensor Kernels::gateBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& gates, GateKind kind,
                             const Tensor& gradGates) const {
  const Tensor gradOpen = gradOutput * x;
  gradGates.copy_(kind == GateKind::Silu ? at::silu_backward(gradOpen, gates)
                                         : at::sigmoid_backward(gradOpen, at::sigmoid(gates)));
  return Kernels::gate(gradOutput, gates, kind);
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
