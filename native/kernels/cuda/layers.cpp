// The CUDA back end's products, norms and activations. Everything runs on one stream, so a temporary may be freed once
// its task is queued.
#include "native/kernels/cuda/cuda_kernels.h"
#include "native/kernels/cuda/operands.h"

namespace cohort::cuda {
namespace {

// Enough to fill a GPU, and few enough that adding their partial sums is cheap.
constexpr int64_t kSummingBlocksPerMultiprocessor = 4;
// LoRA's first product has so few outputs that cuBLAS splits its inputs, with a second kernel. That is slower than
// ours unless there are many inputs.
constexpr int64_t kMaxLowRankOutputs = 256, kMaxLowRankInputs = 4096, kMaxDecodeRows = 1024;
constexpr int kMinTiledRows = 9, kMinPartInputs = 256;
// An early start saves a few microseconds, and cuBLAS streams a larger matrix faster.
constexpr size_t kMaxTiledBytes = 64 << 20;
constexpr int64_t kMaxGridHeight = 65535;

bool isPlainBfloat16(std::initializer_list<Tensor> tensors) {
  return std::ranges::all_of(tensors, [](const Tensor& tensor) {
    return !tensor.defined() || (tensor.scalar_type() == at::kBFloat16 && tensor.is_contiguous() &&
                                 reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0);
  });
}

/// Whether cuBLAS can add the residual itself. It adds either that or a bias.
bool addsResidual(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) {
  return residual.defined() && !bias.defined() && x.dtype() == w.dtype();
}

HeadArguments argumentsOf(const Tensor& heads, const HeadTransform& transform) {
  const auto& [queryHeads, keyHeads, cos, sin, queryNorm, keyNorm, norm, unnormedQueries, unnormedKeys, hasGates] =
      transform;
  const int32_t turned = transform.turned();
  const Format format =
      formatOf({heads, queryNorm, keyNorm, unnormedQueries, unnormedKeys}, heads.size(2) / 2 | turned);
  TORCH_INTERNAL_ASSERT(format.isAligned || heads.size(2) <= 64);
  return {format,
          address(heads),
          address(queryNorm),
          address(keyNorm),
          address(unnormedQueries),
          address(unnormedKeys),
          address<float>(cos),
          address<float>(sin),
          sizeOf(heads, 0),
          static_cast<int32_t>(queryHeads),
          static_cast<int32_t>(keyHeads),
          sizeOf(heads, 2),
          turned,
          static_cast<float>(norm.epsilon),
          norm.isZeroCentred,
          hasGates};
}

}  // namespace

CudaKernels::Gemm CudaKernels::gemmFor(const Tensor& x, const Tensor& w, const Tensor& bias,
                                       const Tensor& residual) const {
  const int64_t rows = x.size(0), outputs = w.size(0), inputs = w.size(1);
  if (outputs % SmallGemmTask::kOutputs != 0 || inputs % SmallGemmTask::kInputs != 0 || !usesTensorCores("linear") ||
      !isPlainBfloat16({x, w, bias, residual})) {
    return Gemm::Cublas;
  }
  if (outputs <= kMaxLowRankOutputs)
    return rows <= kMaxDecodeRows && inputs <= kMaxLowRankInputs ? Gemm::Small : Gemm::Cublas;
  const bool suitsTiles = rows >= kMinTiledRows && rows <= TiledGemmTask::kTile && outputs % TiledGemmTask::kTile == 0;
  if (suitsTiles && w.nbytes() <= kMaxTiledBytes && runtime_.overlapsKernels) return Gemm::Tiled;
  return rows <= SmallGemmTask::kRows ? Gemm::Small : Gemm::Cublas;
}

Tensor CudaKernels::linear(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) const {
  const Gemm gemm = gemmFor(x, w, bias, residual);
  if (gemm == Gemm::Cublas) {
    return addsResidual(x, w, bias, residual) ? at::addmm(residual, x, w.t()) : Kernels::linear(x, w, bias, residual);
  }
  const Tensor output = x.new_empty({x.size(0), w.size(0)});
  const SmallGemmTask task{address(x),      address(w),   address(bias), address(residual),
                           address(output), sizeOf(x, 0), sizeOf(w, 0),  sizeOf(w, 1)};
  if (gemm == Gemm::Small) {
    runtime_.launch(task);
    return output;
  }
  // About one thread block for each multiprocessor.
  const int tiles = task.outputs / TiledGemmTask::kTile, wanted = (runtime_.multiprocessors + tiles / 2) / tiles;
  const int parts = std::clamp(std::min(wanted, task.inputs / kMinPartInputs), 1, TiledGemmTask::kMaxParts);
  const bool sums = parts > 1 || bias.defined() || residual.defined();
  const Tensor partialSums = sums ? emptyFloats({parts, task.rows, task.outputs}, x) : Tensor();
  runtime_.launch(TiledGemmTask{task, address<float>(partialSums), parts});
  return output;
}

Tensor CudaKernels::linearOnto(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) const {
  const bool isInPlace = addsResidual(x, w, bias, residual) && gemmFor(x, w, bias, residual) == Gemm::Cublas;
  return isInPlace ? residual.addmm_(x, w.t()) : linear(x, w, bias, residual);
}

void CudaKernels::addLowRank(const Tensor& output, const Tensor& low, const Tensor& b, std::span<const Span> modules,
                             double scale) const {
  const bool isAligned = std::ranges::all_of(modules, [](Span own) { return (own.start | own.length) % 8 == 0; });
  if (!usesTensorCores("low-rank") || !isPlainBfloat16({output, low, b}) || !isAligned || output.size(1) % 8 != 0 ||
      b.size(1) % 4 != 0 || modules.size() > LowRankTask::kMaxModules ||
      output.size(0) > kMaxGridHeight * LowRankTask::kRows) {
    return Kernels::addLowRank(output, low, b, modules, scale);
  }
  LowRankTask task{
      address(low), address(b), address(output),          sizeOf(output, 0), sizeOf(output, 1), sizeOf(b, 1), 0,
      {},           {},         static_cast<float>(scale)};
  for (const auto [start, length] : modules) task.starts[task.modules] = start, task.lengths[task.modules++] = length;
  runtime_.launch(task);
}

void CudaKernels::addLinearWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x) const {
  if (x.scalar_type() != at::kBFloat16 || !runtime_.hasBfloat16 || !uses("weight-gradient")) {
    return Kernels::addLinearWeightGradient(gradW, gradOutput, x);
  }
  // cuBLAS accumulates in float32 directly into the gradient, with no bf16 rounding and no temporary.
  Tensor sum = gradW;
  at::addmm_out(sum, sum, gradOutput.t(), x, at::kFloat);
}

Tensor CudaKernels::rmsNorm(const Tensor& x, const Tensor& w, RmsNormSettings settings) const {
  if (!launches("norm")) return Kernels::rmsNorm(x, w, settings);
  const Tensor output = at::empty_like(x);
  runtime_.launch(NormTask{formatOf({x, w}, x.size(1)), address(x), address(w), address(output), sizeOf(x, 0),
                           sizeOf(x, 1), static_cast<float>(settings.epsilon), settings.isZeroCentred});
  return output;
}

void CudaKernels::addColumnSums(const Tensor& target, const Tensor& partialSums) const {
  runtime_.launch(ColumnSumTask{address<float>(partialSums), address<float>(target), sizeOf(partialSums, 0),
                                sizeOf(partialSums, 1)});
}

Tensor CudaKernels::rmsNormBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& w,
                                    RmsNormSettings settings, const Tensor& gradW, const Tensor& gradResidual) const {
  if (!launches("norm") || x.size(1) > NormBackwardTask::kMaxWidth) {
    return Kernels::rmsNormBackward(gradOutput, x, w, settings, gradW, gradResidual);
  }
  // A block for a narrow row, such as one head, has few threads, so more of them are needed.
  const int64_t blocks = kSummingBlocksPerMultiprocessor * (x.size(1) <= 256 ? 8 : 1) * runtime_.multiprocessors;
  const int64_t parts = std::min(x.size(0), blocks);
  const Tensor gradX = at::empty_like(x), sums = emptyFloats({parts, x.size(1)}, x);
  runtime_.launch(NormBackwardTask{formatOf({x, gradOutput, w, gradResidual}, x.size(1)), address(gradOutput),
                                   address(x), address(w), address(gradResidual), address(gradX), address<float>(sums),
                                   sizeOf(x, 0), sizeOf(x, 1), sizeOf(sums, 0), static_cast<float>(settings.epsilon),
                                   settings.isZeroCentred});
  addColumnSums(gradW, sums);
  return gradX;
}

bool CudaKernels::fusesHeads(int64_t size, int64_t turned) const {
  return launches("rotation") && HeadArguments::handles(size, turned);
}

void CudaKernels::transformHeads(const Tensor& heads, const HeadTransform& transform, const CachePools* cache) const {
  if (!fusesHeads(heads.size(2), transform.turned())) return Kernels::transformHeads(heads, transform, cache);
  if (!cache && !transform.cos.defined() && !transform.queryNorm.defined()) return;
  HeadsTask task{argumentsOf(heads, transform), nullptr, {}, {}};
  if (cache) {
    TORCH_INTERNAL_ASSERT(formatOf({heads, cache->pools[0], cache->pools[1]}, heads.size(2) / 2).isAligned >=
                          task.format.isAligned);
    task.slots = address<int64_t>(cache->slots), task.keys = poolOf(*cache, 0), task.values = poolOf(*cache, 1);
    TORCH_INTERNAL_ASSERT(task.keys.slotStride == task.values.slotStride);
  }
  runtime_.launch(task);
}

void CudaKernels::transformHeadsBackward(const Tensor& gradHeads, const HeadTransform& transform,
                                         const Tensor& gradQueryNorm, const Tensor& gradKeyNorm) const {
  if (!fusesHeads(gradHeads.size(2), transform.turned()))
    return Kernels::transformHeadsBackward(gradHeads, transform, gradQueryNorm, gradKeyNorm);
  const bool hasNorms = transform.queryNorm.defined();
  if (!hasNorms && !transform.cos.defined()) return;
  const int64_t heads = transform.queryHeads + transform.keyHeads;
  const int64_t blocks = std::min(gradHeads.size(0), kSummingBlocksPerMultiprocessor * runtime_.multiprocessors);
  const int32_t parts = divideUp(blocks, heads) * heads;
  const Tensor sums = hasNorms ? emptyFloats({2, parts, gradHeads.size(2)}, gradHeads) : Tensor();
  runtime_.launch(HeadsBackwardTask{argumentsOf(gradHeads, transform), address<float>(sums), parts});
  if (hasNorms) addColumnSums(gradQueryNorm, sums[0]), addColumnSums(gradKeyNorm, sums[1]);
}

Tensor CudaKernels::swiglu(const Tensor& gateUp) const {
  if (!launches("swiglu")) return Kernels::swiglu(gateUp);
  const Tensor output = gateUp.new_empty({gateUp.size(0), gateUp.size(1) / 2});
  runtime_.launch(SwigluTask{formatOf({gateUp}, output.size(1)), address(gateUp), address(output), sizeOf(output, 0),
                             sizeOf(output, 1)});
  return output;
}

Tensor CudaKernels::swigluBackward(const Tensor& gradOutput, const Tensor& gateUp) const {
  if (!launches("swiglu")) return Kernels::swigluBackward(gradOutput, gateUp);
  const Tensor gradGateUp = at::empty_like(gateUp);
  runtime_.launch(SwigluBackwardTask{formatOf({gateUp, gradOutput}, gradOutput.size(1)), address(gradOutput),
                                     address(gateUp), address(gradGateUp), sizeOf(gradOutput, 0),
                                     sizeOf(gradOutput, 1)});
  return gradGateUp;
}

Tensor CudaKernels::runGate(const Tensor& gradOutput, const Tensor& x, const Tensor& gates, GateKind kind,
                            const Tensor& gradGates) const {
  const Tensor output = at::empty_like(x);
  runtime_.launch(GateTask{formatOf({x, gradOutput, gates, gradGates}, x.size(2)), address(x), address(gradOutput),
                           headsOf(gates), address(output), gradGates.defined() ? gradGates.data_ptr() : nullptr,
                           sizeOf(x, 0), sizeOf(x, 1), sizeOf(x, 2), kind});
  return output;
}

Tensor CudaKernels::gate(const Tensor& x, const Tensor& gates, GateKind kind) const {
  return launches("gate") ? runGate({}, x, gates, kind, {}) : Kernels::gate(x, gates, kind);
}

Tensor CudaKernels::gateBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& gates, GateKind kind,
                                 const Tensor& gradGates) const {
  return launches("gate") ? runGate(gradOutput, x, gates, kind, gradGates)
                          : Kernels::gateBackward(gradOutput, x, gates, kind, gradGates);
}

Tensor CudaKernels::dropout(const Tensor& x, const Tensor& keys, Dropout dropout) const {
  if (!launches("dropout")) return Kernels::dropout(x, keys, dropout);
  const Tensor output = at::empty_like(x);
  runtime_.launch(DropoutTask{formatOf({x}, x.size(1)), address(x), address(output), address<int64_t>(keys),
                              sizeOf(x, 0), sizeOf(x, 1), dropout.salt,
                              static_cast<uint32_t>(dropout.probability * 0x1p32),
                              static_cast<float>(1 / (1 - dropout.probability))});
  return output;
}

}  // namespace cohort::cuda
