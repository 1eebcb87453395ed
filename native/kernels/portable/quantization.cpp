#include <cfloat>

#include "native/kernels/kernels.h"

namespace cohort {
namespace {

Tensor nf4Levels() { return at::tensor(at::ArrayRef(kNf4Levels)); }

/// The value of each byte [256], or its two values [256, 2]. Not every device has an FP8 type.
Tensor tableOf(WeightFormat format) {
  const Tensor bytes = at::arange(256);
  if (format == WeightFormat::Fp8) return bytes.to(at::kByte).view(at::kFloat8_e4m3fn).to(at::kFloat);
  return nf4Levels().index({at::stack({at::floor_divide(bytes, 16), bytes % 16}, 1)});
}

}  // namespace

Tensor Kernels::dequantize(const WeightMatrix& w, at::ScalarType dtype) const {
  if (w.format() == WeightFormat::Plain) return w.values;
  const Tensor levels = tableOf(w.format()).to(w.values.device()).index_select(0, w.values.flatten().to(at::kLong));
  return levels.view({w.scales.numel(), -1}).mul_(w.scales.reshape({-1, 1})).view({w.rows(), w.columns}).to(dtype);
}

WeightMatrix Kernels::quantizeNf4(const Tensor& values) const {
  const Tensor x = values.to(at::kFloat), scales = x.abs().amax(1, true), levels = nf4Levels().to(x.device());
  const Tensor bounds = (levels.slice(0, 1) + levels.slice(0, 0, -1)) / 2;
  const Tensor codes = at::bucketize(x * scales.clamp_min(FLT_MIN).reciprocal(), bounds, true);
  return {(codes.slice(1, 0, kNf4Block, 2) * 16 + codes.slice(1, 1, kNf4Block, 2)).to(at::kByte), scales, kNf4Block};
}

}  // namespace cohort
