// Runs the row tasks on a GPU.
#include <algorithm>

#include "native/kernels/cuda/gpu/launch.h"

namespace cohort::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr int kElementsPerThread = 4;

/// The thread block that row tasks run on. Its size is a multiple of the warp size.
struct ThreadBlock {
  __device__ int lane() const { return threadIdx.x; }
  __device__ int size() const { return blockDim.x; }
  __device__ void sync() const { __syncthreads(); }

  template <typename T>
  __device__ T fromLane(T value, int lane) const {
    return __shfl_sync(0xffffffff, value, lane);
  }

  __device__ float sum(float value) const {
    return reduce(value, 0, [](float a, float b) { return a + b; });
  }

  __device__ float max(float value) const {
    return reduce(value, -INFINITY, [](float a, float b) { return fmaxf(a, b); });
  }

  /// Butterfly reduction: both threads of an exchange combine the same two numbers, so all get a bit-identical result.
  template <typename Combine>
  __device__ float reduce(float value, float neutral, Combine combine) const {
    const auto acrossWarp = [&](float own) {
      for (int distance = kWarp / 2; distance > 0; distance /= 2) {
        own = combine(own, __shfl_xor_sync(0xffffffff, own, distance));
      }
      return own;
    };
    const int place = lane() % kWarp;
    value = acrossWarp(value);
    if (place == 0) perWarp[lane() / kWarp] = value;
    __syncthreads();
    value = place < size() / kWarp ? perWarp[place] : neutral;
    // The next reduction must not overwrite what a slower warp has yet to read.
    __syncthreads();
    return acrossWarp(value);
  }

  /// In shared memory.
  float* perWarp;
};

template <typename Task>
__global__ void __launch_bounds__(kMaxThreads) runRows(const Task task) {
  __shared__ float perWarp[kMaxThreads / kWarp];
  task(ThreadBlock{perWarp}, blockIdx.x);
}

template <typename Task>
cudaError_t launch(const Task& task, unsigned blocks, unsigned threads, cudaStream_t stream) {
  runRows<<<blocks, threads, 0, stream>>>(task);
  return cudaGetLastError();
}

}  // namespace

cudaError_t launchRows(const RowTask& task, int64_t rows, int64_t width, cudaStream_t stream) {
  if (rows == 0) return cudaSuccess;
  const int64_t warps = std::clamp<int64_t>(width / (kWarp * kElementsPerThread), 1, kMaxThreads / kWarp);
  return std::visit([&](const auto& which) { return launch(which, rows, warps * kWarp, stream); }, task);
}

}  // namespace cohort::cuda
