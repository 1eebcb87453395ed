// The products of a decode step with more rows than small_gemm.cu takes. Reading the weights is still all the work, and
// unlike cuBLAS this starts on that while the kernels ahead still run.
#include "native/kernels/cuda/gpu/tile_products.cuh"

namespace cohort::cuda {
namespace {

using A = Bfloat16x8;

/// A stage has a tile of the rows and a tile of the weights. Two blocks fit on a multiprocessor, so the next product's
/// can start.
constexpr int kTile = TiledGemmTask::kTile, kStages = 6;

extern __shared__ __align__(1024) char gemmMemory[];

/// A block has a tile of the outputs, and one of the parts of the inputs.
__global__ void __launch_bounds__(kTileThreads, 2) tiledGemm(const __grid_constant__ TiledGemmTask task) {
  const int firstOutput = blockIdx.x * kTile, total = task.inputs / kTile;
  const int begin = total * blockIdx.y / task.parts, steps = total * (blockIdx.y + 1) / task.parts - begin;
  const auto rowsAt = [&](int step) -> uint32_t {
    return __cvta_generic_to_shared(gemmMemory) + step % kStages * 2 * kPanelBytes;
  };
  const auto weightsAt = [&](int step) { return rowsAt(step) + kPanelBytes; };
  const auto chunkOf = [&](const void* matrix, int64_t row, int step, int chunk) {
    return A::at(matrix, row * task.inputs + (begin + step) * kTile + 8 * chunk);
  };
  const auto loadWeights = [&](int step) {
    forEachTileRow([&](int row, int chunk) {
      if (step < steps)
        streamChunk(weightsAt(step) + chunkOffset(row, chunk), chunkOf(task.w, firstOutput + row, step, chunk));
    });
  };
  const auto loadRows = [&](int step) {
    forEachTileRow([&](int row, int chunk) {
      if (step < steps)
        copyChunk(rowsAt(step) + chunkOffset(row, chunk), chunkOf(task.x, min(row, task.rows - 1), step, chunk),
                  row < task.rows);
    });
    commitCopies();
  };
  for (int step = 0; step < kStages - 1; ++step) loadWeights(step);
  waitForInputs();
  for (int step = 0; step < kStages - 1; ++step) loadRows(step);

  Panel product;
  pin(product);
  for (int step = 0; step < steps; ++step) {
    waitForCopies<kStages - 2>();
    multiplyTransposed<1, true>(product, rowsAt(step), weightsAt(step));
    loadWeights(step + kStages - 1);
    loadRows(step + kStages - 1);
    finish(product);
  }

#pragma unroll
  for (int i = 0; i < 32; i += 2) {
    const int row = Panel::row(Panel::halfOf(i)), place = row * task.outputs + firstOutput + Panel::columnOf(i);
    if (row >= task.rows) continue;
    if (task.partialSums) {
      *reinterpret_cast<float2*>(task.partialSums + blockIdx.y * task.rows * task.outputs + place) = {
          product.sums[i], product.sums[i + 1]};
    } else {
      *reinterpret_cast<uint32_t*>(A::at(task.output, place)) = packPair(product.sums[i], product.sums[i + 1]);
    }
  }
}

constexpr int kSumThreads = 128;

__global__ void __launch_bounds__(kSumThreads) sumParts(const TiledGemmTask task) {
  const int i = (blockIdx.x * kSumThreads + threadIdx.x) * A::kWidth, count = task.rows * task.outputs;
  waitForInputs();
  if (i >= count) return;
  A::Values sums = task.bias ? A::load(task.bias, i % task.outputs) : A::Values{};
  const auto add = [&](const A::Values& more) { sums = valuesOf<A>([&](int j) { return sums[j] + more[j]; }); };
  const A::Values residual = task.residual ? A::load(task.residual, i) : A::Values{};
  A::Values parts[TiledGemmTask::kMaxParts];
#pragma unroll
  for (int part = 0; part < TiledGemmTask::kMaxParts; ++part)
    parts[part] = part < task.parts ? FloatsLike<A>::load(task.partialSums, part * count + i) : A::Values{};
  for (const A::Values& part : parts) add(part);
  add(residual);
  A::store(task.output, i, sums);
}

}  // namespace

template <>
cudaError_t launch(const TiledGemmTask& task, const Queue& queue) {
  const Grid grid{dim3(task.outputs / kTile, task.parts), kTileThreads, kStages * 2 * kPanelBytes};
  const cudaError_t error = run(tiledGemm, grid, task, queue);
  if (error != cudaSuccess || !task.partialSums) return error;
  return run(sumParts, {divideUp(task.rows * task.outputs, kSumThreads * A::kWidth), kSumThreads}, task, queue);
}

}  // namespace cohort::cuda
