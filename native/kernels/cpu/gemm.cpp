#include <ATen/core/dispatch/Dispatcher.h>

#include "native/kernels/cpu/cpu_kernels.h"
#include "native/kernels/cpu/parallel.h"

namespace cohort::cpu {

Tensor oneDnnLinear(const Tensor& x, const Tensor& w, const Tensor& bias) {
  static const auto linear = c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  const c10::IValue optionalBias = bias.defined() ? c10::IValue(bias) : c10::IValue();
  std::vector<c10::IValue> stack{x, w, optionalBias, "none", c10::List<std::optional<at::Scalar>>(), ""};
  linear.callBoxed(stack);
  return stack.front().toTensor();
}

void CpuKernels::smallMLinear(const Tensor& output, const Tensor& x, const Tensor& w, const Tensor& bias,
                              const float* residual) const {
  const int64_t rows = x.size(0), depth = x.size(1), outputs = w.size(0);
  const Routines& routines = rows <= smallBatchRoutines_.lanes ? smallBatchRoutines_ : routines_;
  const int64_t lanes = routines.lanes;
  const Tensor packed = at::empty({depth * divideUp(rows, lanes) * lanes}, x.options());
  const float* input = floats(x);
  float* panels = floats(packed);
  forEachRow(divideUp(depth, lanes), rows * lanes, [&](int64_t block) {
    routines.packInput(input, rows, depth, {block * lanes, std::min(lanes, depth - block * lanes)}, panels);
  });
  TORCH_INTERNAL_ASSERT(w.is_contiguous());
  const Tensor floatBias = bias.defined() ? bias.to(at::kFloat) : bias;
  const bool isBfloat16 = w.scalar_type() == at::kBFloat16;
  const Tensor upcastRows =
      isBfloat16 ? at::empty({at::get_num_threads(), kUpcastRows * depth}, x.options()) : Tensor();
  const SmallMGemm gemm{panels,
                        isBfloat16 ? w.const_data_ptr() : floats(w),
                        floats(floatBias),
                        residual,
                        output.data_ptr<float>(),
                        rows,
                        depth,
                        output.stride(0)};
  at::parallel_for(
      0, divideUp(outputs, kSmallMBlock), divideUp(1 << 15, kSmallMBlock * depth), [&](int64_t a, int64_t b) {
        routines.smallMGemm(gemm, {a * kSmallMBlock, std::min(b * kSmallMBlock, outputs) - a * kSmallMBlock},
                            isBfloat16 ? floats(upcastRows) + at::get_thread_num() * upcastRows.size(1) : nullptr);
      });
}

Tensor CpuKernels::linear(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) const {
  if (x.size(0) <= kMaxSmallM) {
    const Tensor output = at::empty({x.size(0), w.size(0)}, x.options());
    smallMLinear(output, x, w, bias, floats(residual));
    return output;
  }
  if (!usesOneDnn(w.scalar_type())) return Kernels::linear(x, w, bias, residual);
  Tensor output = oneDnnLinear(x, w, bias);
  return residual.defined() ? output.add_(residual) : output;
}

void CpuKernels::addLinear(const Tensor& output, const Tensor& x, const Tensor& w) const {
  if (x.size(0) > kMaxSmallM) return Kernels::addLinear(output, x, w);
  smallMLinear(output, x, w, {}, output.data_ptr<float>());
}

Tensor CpuKernels::linearInputGradient(const Tensor& gradOutput, const Tensor& w) const {
  if (!usesOneDnn(w.scalar_type())) return Kernels::linearInputGradient(gradOutput, w);
  return oneDnnLinear(gradOutput, w.t());
}

void CpuKernels::addLinearWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x,
                                         at::ScalarType precision) const {
  if (!usesOneDnn(precision)) return Kernels::addLinearWeightGradient(gradW, gradOutput, x, precision);
  // The oneDNN operator needs a contiguous left operand and cannot accumulate. Working on a band of rows at a time
  // keeps both the transposed copy and the result in cache.
  constexpr int64_t kBand = 1536;
  const int64_t tokens = x.size(0), outputs = gradW.size(0), lanes = routines_.lanes;
  const float* gradients = floats(gradOutput);
  for (int64_t first = 0; first < outputs; first += kBand) {
    const int64_t band = std::min(kBand, outputs - first);
    const Tensor transposed = at::empty({band, tokens}, x.options());
    float* target = floats(transposed);
    forEachRow(divideUp(band, lanes), tokens * lanes, [&](int64_t block) {
      const int64_t column = block * lanes;
      routines_.transpose(gradients + first + column, outputs, tokens, std::min(lanes, band - column),
                          target + column * tokens, tokens);
    });
    gradW.narrow(0, first, band).add_(oneDnnLinear(transposed, x.t()));
  }
}

}  // namespace cohort::cpu
