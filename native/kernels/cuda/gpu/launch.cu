// Runs the row tasks on a GPU. This is all the device code that the host cannot test.
#include <algorithm>

#include "native/kernels/cuda/gpu/launch.h"

namespace cohort::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kMostThreads = 1024;
constexpr int kElementsPerThread = 4;

/// A block of whole warps as a team. nvcc wants a host side for whatever the tasks call; it is never run.
struct Block {
  COHORT_ANYWHERE int lane() const {
#if defined(__CUDA_ARCH__)
    return threadIdx.x;
#else
    return 0;
#endif
  }

  COHORT_ANYWHERE int size() const {
#if defined(__CUDA_ARCH__)
    return blockDim.x;
#else
    return 1;
#endif
  }

  COHORT_ANYWHERE void sync() const {
#if defined(__CUDA_ARCH__)
    __syncthreads();
#endif
  }

  COHORT_ANYWHERE float sum(float value) const {
    return reduce(value, 0, [](float a, float b) { return a + b; });
  }

  COHORT_ANYWHERE float max(float value) const {
    return reduce(value, -INFINITY, [](float a, float b) { return fmaxf(a, b); });
  }

  /// Both partners of an exchange combine the same two numbers, so all threads end with the same bits.
  template <typename Combine>
  COHORT_ANYWHERE float reduce(float value, [[maybe_unused]] float neutral, [[maybe_unused]] Combine combine) const {
#if defined(__CUDA_ARCH__)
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
    value = acrossWarp(value);
#endif
    return value;
  }

  /// In shared memory.
  float* perWarp;
};

template <typename Task>
__global__ void __launch_bounds__(kMostThreads) runRows(const Task task) {
  __shared__ float perWarp[kMostThreads / kWarp];
  task(Block{perWarp}, blockIdx.x);
}

template <typename Task>
cudaError_t launch(const Task& task, unsigned blocks, unsigned threads, cudaStream_t stream) {
  runRows<<<blocks, threads, 0, stream>>>(task);
  return cudaGetLastError();
}

}  // namespace

cudaError_t launchRows(const RowTask& task, int64_t rows, int64_t width, cudaStream_t stream) {
  if (rows == 0) return cudaSuccess;
  const int64_t warps = std::clamp<int64_t>(width / (kWarp * kElementsPerThread), 1, kMostThreads / kWarp);
  return std::visit([&](const auto& which) { return launch(which, rows, warps * kWarp, stream); }, task);
}

}  // namespace cohort::cuda
