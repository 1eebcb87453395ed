// Experts and quantised weights. A product with few rows for each matrix runs on our kernel, which reads the weights as
// they are stored. A larger one dequantises them, and goes to cuBLAS or to ATen's grouped GEMM.
#include "native/kernels/cuda/cuda_kernels.h"
#include "native/kernels/cuda/operands.h"

namespace cohort::cuda {
namespace {

/// Beyond this many rows for a matrix, our kernel would read and decode its weights too often.
constexpr int64_t kMaxStreamedRows = 2 * GroupedGemmTask::kRows;

Tensor groupedMm(const Tensor& a, const Tensor& b, const ExpertGroups& groups) {
  return at::_grouped_mm(a, b, groups.ends);
}

}  // namespace

Tensor CudaKernels::dequantize(const WeightMatrix& w, at::ScalarType dtype) const {
  if (w.format() == WeightFormat::Plain || !launches("quantized")) return Kernels::dequantize(w, dtype);
  const Tensor output = w.values.new_empty({w.rows(), w.columns}, dtype);
  runtime_.launch(DequantizeTask{isBfloat16(output), w.data(), address(output), output.numel()});
  return output;
}

Tensor CudaKernels::runGroupedGemm(const Tensor& x, const WeightMatrix& w, const Tensor& ends, const Tensor& bias,
                                   const Tensor& residual) const {
  const int32_t groups = ends.defined() ? sizeOf(ends, 0) : 1;
  const Tensor output = x.new_empty({x.size(0), w.rows() / groups});
  const bool suitsTensorCores = runtime_.hasBfloat16 && isBfloat16(x) && w.columns % GroupedGemmTask::kInputs == 0;
  runtime_.launch(GroupedGemmTask{isBfloat16(x), suitsTensorCores, address(x), address(bias), address(residual),
                                  w.data(), address(output), address<int32_t>(ends), groups, sizeOf(x, 0),
                                  sizeOf(output, 1)});
  return output;
}

Tensor CudaKernels::quantizedLinear(const Tensor& x, const WeightMatrix& w, const Tensor& bias,
                                    const Tensor& residual) const {
  if (launches("quantized") && x.size(0) <= (isBfloat16(x) ? kMaxStreamedRows : 1))
    return runGroupedGemm(x, w, {}, bias, residual);
  // Not our own `linear`, which in a graph reads the weights before the kernel ahead of it has ended.
  return Kernels::linear(x, dequantize(w, x.scalar_type()), bias, residual);
}

Tensor CudaKernels::route(const Tensor& logits, const Tensor& routes, bool renormalizes) const {
  if (!launches("experts")) return Kernels::route(logits, routes, renormalizes);
  const Tensor weights = emptyFloats(routes.sizes(), logits);
  runtime_.launch(RouteTask{isBfloat16(logits), renormalizes, address(logits), address<int32_t>(routes),
                            address<float>(weights), sizeOf(logits, 0), sizeOf(logits, 1), sizeOf(routes, 1)});
  return weights;
}

ExpertGroups CudaKernels::groupByExpert(const Tensor& routes, int64_t experts) const {
  if (!launches("experts")) return Kernels::groupByExpert(routes, experts);
  const Tensor indexes = routes.new_empty({3, routes.numel()}, at::kLong);
  const ExpertGroups groups{indexes[0], indexes[1], indexes[2].view(routes.sizes()), routes.new_empty({experts})};
  runtime_.launch(GroupTask{address<int32_t>(routes), address<int64_t>(groups.pairs), address<int64_t>(groups.tokens),
                            address<int64_t>(groups.rows), address<int32_t>(groups.ends), sizeOf(indexes, 1),
                            sizeOf(groups.ends, 0), sizeOf(routes, 1)});
  return groups;
}

bool CudaKernels::usesGroupedMm(const Tensor& x, int64_t otherSide) const {
  return runtime_.hasBfloat16 && isBfloat16(x) && (x.size(1) | otherSide) % 8 == 0 && uses("grouped-gemm");
}

Tensor CudaKernels::groupedLinear(const Tensor& x, const WeightMatrix& w, const ExpertGroups& groups) const {
  const bool isSmall = x.size(0) <= groups.experts() * (isBfloat16(x) ? kMaxStreamedRows / 2 : 1);
  if (launches("experts") && (isSmall || groups.isInGraph)) return runGroupedGemm(x, w, groups.ends, {}, {});
  if (!usesGroupedMm(x, w.rows() / groups.experts())) return Kernels::groupedLinear(x, w, groups);
  return groupedMm(x, dequantize(w, x.scalar_type()).unflatten(0, {groups.experts(), -1}).mT(), groups);
}

Tensor CudaKernels::groupedInputGradient(const Tensor& gradOutput, const WeightMatrix& w,
                                         const ExpertGroups& groups) const {
  if (!usesGroupedMm(gradOutput, w.columns)) return Kernels::groupedInputGradient(gradOutput, w, groups);
  return groupedMm(gradOutput, dequantize(w, gradOutput.scalar_type()).unflatten(0, {groups.experts(), -1}), groups);
}

void CudaKernels::addGroupedWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x,
                                           const ExpertGroups& groups) const {
  if (!usesGroupedMm(gradOutput, x.size(1))) return Kernels::addGroupedWeightGradient(gradW, gradOutput, x, groups);
  // ATen does not promise to write the result of an empty group.
  const Tensor isIdle = groups.ends.diff(1, 0, groups.ends.new_zeros({1})) == 0;
  gradW.add_(groupedMm(gradOutput.t(), x, groups).masked_fill_(isIdle.view({-1, 1, 1}), 0).flatten(0, 1));
}

Tensor CudaKernels::combineExperts(const Tensor& x, const ExpertGroups& groups, const Tensor& weights,
                                   const Tensor& residual) const {
  if (!launches("experts")) return Kernels::combineExperts(x, groups, weights, residual);
  const Tensor output = x.new_empty({groups.rows.size(0), x.size(1)});
  runtime_.launch(CombineTask{formatOf({x, residual}, x.size(1)), address(x), address(residual),
                              address<int64_t>(groups.rows), address<float>(weights), address(output),
                              sizeOf(output, 0), sizeOf(output, 1), sizeOf(groups.rows, 1)});
  return output;
}

}  // namespace cohort::cuda
