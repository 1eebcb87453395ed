// RMSNorm. A row's second sweep finds it in the L1 cache.
#include "native/kernels/cuda/gpu/device.cuh"

namespace cohort::cuda {
namespace {

constexpr int kNormThreads = 256, kInFlight = 2;

template <typename A>
__global__ void __launch_bounds__(kNormThreads) norm(const NormTask task) {
  for (int i = threadIdx.x * A::kWidth; blockIdx.x == 0 && i < task.width; i += blockDim.x * A::kWidth)
    prefetch(A::at(task.w, i));
  waitForInputs();
  const int64_t start = int64_t{blockIdx.x} * task.width;
  const auto read = [&](int i) { return A::load(task.x, start + i); };
  float squares = 0;
  sweep<A, kInFlight>(task.width, read, [&](int, const auto& x) {
    for (const float value : x.values) squares += value * value;
  });
  const float scale = rsqrtf(reduceBlock<Sum>(squares) / task.width + task.epsilon);
  sweep<A, kInFlight>(task.width, read, [&](int i, const auto& x) {
    const auto w = A::load(task.w, i);
    A::store(task.output, start + i,
             valuesOf<A>([&](int j) { return timesNormWeight<A>(x[j] * scale, w[j], task.isZeroCentred); }));
  });
}

template <typename A>
__global__ void __launch_bounds__(kMaxThreads) normBackward(const NormBackwardTask task) {
  // Element j of every access lies together, which avoids bank conflicts. Each belongs to one thread.
  extern __shared__ float weightSums[];
  const auto sumAt = [&](int i, int j) -> float& { return weightSums[(j * task.width + i) / A::kWidth]; };
  const auto forEachAccess = [&](auto use) {
    sweep<A, 1>(task.width, [](int) { return 0; }, [&](int i, int) { use(i); });
  };
  waitForInputs();
  forEachAccess([&](int i) {
    for (int j = 0; j < A::kWidth; ++j) sumAt(i, j) = 0;
  });
  for (int64_t row = blockIdx.x; row < task.rows; row += gridDim.x) {
    const int64_t start = row * task.width;
    Floats<2> sums = {};
    forEachAccess([&](int i) {
      if (task.gradResidual) prefetch(A::at(task.gradResidual, start + i));
      const auto x = A::load(task.x, start + i), grad = A::load(task.gradOutput, start + i), w = A::load(task.w, i);
      for (int j = 0; j < A::kWidth; ++j)
        sums[0] += x[j] * x[j], sums[1] += grad[j] * (w[j] + task.isZeroCentred) * x[j];
    });
    sums = reduceBlock<Sum>(sums);
    const float scale = rsqrtf(sums[0] / task.width + task.epsilon), along = sums[1] * scale / task.width;
    forEachAccess([&](int i) {
      const auto x = A::load(task.x, start + i), grad = A::load(task.gradOutput, start + i), w = A::load(task.w, i);
      auto gradX = task.gradResidual ? A::load(task.gradResidual, start + i) : typename A::Values{};
      for (int j = 0; j < A::kWidth; ++j) {
        gradX[j] += (grad[j] * (w[j] + task.isZeroCentred) - x[j] * scale * along) * scale;
        sumAt(i, j) += grad[j] * x[j] * scale;
      }
      A::store(task.gradX, start + i, gradX);
    });
  }
  forEachAccess([&](int i) {
    FloatsLike<A>::store(task.partialSums, int64_t{blockIdx.x} * task.width + i,
                         valuesOf<A>([&](int j) { return sumAt(i, j); }));
  });
}

/// A block has one sector of each part.
constexpr int kSumColumns = 8;

__global__ void __launch_bounds__(kMaxThreads) columnSum(const ColumnSumTask task) {
  constexpr int kRows = kMaxThreads / kSumColumns;
  __shared__ float sums[kRows][kSumColumns];
  waitForInputs();
  const int row = threadIdx.x / kSumColumns, own = threadIdx.x % kSumColumns, column = blockIdx.x * kSumColumns + own;
  float sum = 0;
#pragma unroll 4
  for (int64_t part = row; part < task.parts && column < task.width; part += kRows)
    sum += task.partialSums[part * task.width + column];
  sums[row][own] = sum;
  for (int left = kRows / 2; left > 0; left /= 2) {
    __syncthreads();
    if (row < left) sums[row][own] += sums[row + left][own];
  }
  if (row == 0 && column < task.width) task.target[column] += sums[0][own];
}

}  // namespace

template <>
cudaError_t launch(const NormTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    using A = decltype(access);
    return run(norm<A>, {task.rows, threadsFor(task.width / A::kWidth, kNormThreads)}, task, queue);
  });
}

template <>
cudaError_t launch(const NormBackwardTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    using A = decltype(access);
    return run(normBackward<A>, {task.parts, threadsFor(task.width / A::kWidth), task.width * sizeof(float)}, task,
               queue);
  });
}

template <>
cudaError_t launch(const ColumnSumTask& task, const Queue& queue) {
  return run(columnSum, {divideUp(task.width, kSumColumns), kMaxThreads}, task, queue);
}

bool canOverlap() {
  cudaFuncAttributes compiled{};
  const cudaError_t error = cudaFuncGetAttributes(&compiled, columnSum);
  // A build with no code for this GPU fails the self-check, which reports it.
  cudaGetLastError();
  return error == cudaSuccess && compiled.ptxVersion >= 90 && CUDART_VERSION >= 12030;
}

}  // namespace cohort::cuda
