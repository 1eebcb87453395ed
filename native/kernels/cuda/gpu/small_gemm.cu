// The products that are too small for cuBLAS: a few rows with a whole weight matrix, and LoRA's second product.
#include "native/kernels/cuda/gpu/mma.cuh"

namespace cohort::cuda {
namespace {

using A = Bfloat16x8;

constexpr int kGemmWarps = 8, kGemmThreads = kGemmWarps * kWarp;
/// Loads of each of a lane's two weight rows that are under way at once. A warp's load covers 32 inputs.
constexpr int kInFlight = 8, kStep = 32;

/// With more groups, two blocks on one multiprocessor would spill registers.
#if __CUDA_ARCH__ >= 900
constexpr int kMostGroupsOfTwoBlocks = 2;
#else
constexpr int kMostGroupsOfTwoBlocks = 1;
#endif

/// A block has 16 outputs and `kGroups` groups of 8 rows, and its warps share the inputs. The weights are operand A.
/// Their first loads go out while the kernels ahead still run, so memory stays busy between two products.
template <int kGroups>
__global__ void __launch_bounds__(kGemmThreads, kGroups <= kMostGroupsOfTwoBlocks ? 2 : 1)
    smallGemm(const SmallGemmTask task) {
  __shared__ float partials[kGemmWarps][8 * kGroups][SmallGemmTask::kOutputs + 4];
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int firstOutput = blockIdx.x * SmallGemmTask::kOutputs, firstRow = blockIdx.y * SmallGemmTask::kRows;
  const int steps = task.inputs / SmallGemmTask::kInputs;
  const int begin = steps * warp / kGemmWarps * SmallGemmTask::kInputs,
            end = steps * (warp + 1) / kGemmWarps * SmallGemmTask::kInputs;
  const auto* upper = A::at(task.w, int64_t{firstOutput + g} * task.inputs + 8 * t);
  const auto* lower = upper + 8 * task.inputs;

  uint4 w[kInFlight][2] = {};
  const auto fetch = [&](int j, int input) {
    if (input < end) w[j][0] = stream(upper + input), w[j][1] = stream(lower + input);
  };
#pragma unroll
  for (int j = 0; j < kInFlight; ++j) fetch(j, begin + j * kStep);
  // One lane for each 128 bytes.
  for (int input = begin + kInFlight * kStep + 64 * t; input < end; input += 256)
    prefetch(upper + input), prefetch(lower + input);
  waitForInputs();

  float sums[kGroups][4] = {};
  for (int first = begin; first < end; first += kInFlight * kStep) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto* row = A::at(task.x, int64_t{min(firstRow + 8 * group + g, task.rows - 1)} * task.inputs + 8 * t);
      uint4 x[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) x[j] = loadEarly(row + min(first + j * kStep, end - kStep));
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (first + j * kStep < end) mmaWide(sums[group], w[j][0], w[j][1], x[j]);
        if (group == kGroups - 1) fetch(j, first + (kInFlight + j) * kStep);
      }
    }
  }

  const int own = threadIdx.x / SmallGemmTask::kOutputs, column = threadIdx.x % SmallGemmTask::kOutputs;
  const bool writes = own < 8 * kGroups && firstRow + own < task.rows;
  const int64_t place = int64_t{firstRow + own} * task.outputs + firstOutput + column;
  using One = Access<true, 1>;
  float sum = 0;
  if (writes && task.bias) sum += One::load(task.bias, firstOutput + column)[0];
  if (writes && task.residual) sum += One::load(task.residual, place)[0];
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i)
    partials[warp][i / 4 * 8 + 2 * t + i % 2][g + i % 4 / 2 * 8] = sums[i / 4][i % 4];
  __syncthreads();
  if (!writes) return;
  for (const auto& partial : partials) sum += partial[own][column];
  One::store(task.output, place, {sum});
}

constexpr int kLowRankWarps = 4, kLowRankThreads = kLowRankWarps * kWarp, kLowRankColumns = 64;

/// A warp has 16 rows and 64 columns of one module. Column c of product i is output 8c + i, so that a lane ends up with
/// 16 consecutive outputs.
__global__ void __launch_bounds__(kLowRankThreads) lowRank(const __grid_constant__ LowRankTask task) {
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  int module = 0, first = (blockIdx.x * kLowRankWarps + threadIdx.x / kWarp) * kLowRankColumns, rowOfB = 0;
  for (; module < task.modules && first >= task.lengths[module]; ++module) {
    first -= divideUp(task.lengths[module], kLowRankColumns) * kLowRankColumns;
    rowOfB += task.lengths[module];
  }
  const int length = module < task.modules ? task.lengths[module] : 0;
  const auto* b = A::at(task.b, int64_t{rowOfB + first + 8 * g} * task.rank);
  const bool hasB = first + 8 * g < length;
  for (int i = 16 * t; hasB && i < 8 * task.rank; i += 64) prefetch(b + i);
  waitForInputs();
  if (length == 0) return;

  const int64_t row = int64_t{blockIdx.y} * LowRankTask::kRows + g;
  const auto outputAt = [&](int i) {
    return A::at(task.output, (row + i / 2 * 8) * task.width + task.starts[module] + first + 16 * t + i % 2 * 8);
  };
  const auto exists = [&](int i) { return row + i / 2 * 8 < task.rows && first + 16 * t + i % 2 * 8 < length; };
  A::Values outputs[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (exists(i)) outputs[i] = A::load(outputAt(i));
  }
  float sums[8][4] = {};
  for (int inner = 4 * t; inner - 4 * t < task.rank; inner += 16) {
    const auto load = [&](bool isThere, const __nv_bfloat16* values) {
      return isThere && inner < task.rank ? *reinterpret_cast<const uint2*>(values + inner) : uint2{};
    };
    const auto low = [&](int64_t own) {
      return load(own < task.rows, A::at(task.low, (own * task.modules + module) * task.rank));
    };
    const uint2 upper = low(row), lower = low(row + 8);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint2 column = load(hasB, b + i * task.rank);
      mma(sums[i], {upper.x, lower.x, upper.y, lower.y}, column.x, column.y);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (exists(i))
      A::store(outputAt(i), 0, valuesOf<A>([&](int j) { return outputs[i][j] + task.scale * sums[j][i]; }));
  }
}

}  // namespace

template <>
cudaError_t launch(const SmallGemmTask& task, const Queue& queue) {
  const dim3 blocks(task.outputs / SmallGemmTask::kOutputs, divideUp(task.rows, SmallGemmTask::kRows));
  return run(task.rows <= 8 ? smallGemm<1> : smallGemm<2>, {blocks, kGemmThreads}, task, queue);
}

template <>
cudaError_t launch(const LowRankTask& task, const Queue& queue) {
  int warps = 0;
  for (int module = 0; module < task.modules; ++module) warps += divideUp(task.lengths[module], kLowRankColumns);
  const dim3 blocks(divideUp(warps, kLowRankWarps), divideUp(task.rows, LowRankTask::kRows));
  return run(lowRank, {blocks, kLowRankThreads}, task, queue);
}

}  // namespace cohort::cuda
