// Everything that the CUDA back end needs from the CUDA runtime. The rest of it is ATen calls and host code.
#pragma once

#include "native/kernels/cuda/tasks.h"
#include "native/kernels/kernels.h"

namespace cohort::cuda {

/// See `GraphCapturer::capture`.
using Capture = std::function<GraphReplay(const std::function<void()>& work)>;

struct Runtime {
  at::Device device = at::kCPU;
  /// sm_80 or newer, which flash attention needs too.
  bool hasBfloat16 = false;
  /// Whether a kernel in a graph can start before the one ahead of it has ended, as it can from sm_90.
  bool overlapsKernels = false;
  int multiprocessors = 0;
  /// Queues one of our kernels. Empty in a build without nvcc.
  std::function<void(const Task& task)> launch;
  /// Queues tiles of a prefill. Empty in a build without FlashInfer.
  std::function<void(TileKind kind, const PagedCall& call)> launchFlashInfer;
  /// The graphs made by one `Capture` share a memory pool.
  std::function<Capture()> startCapturing;
};

Runtime runtimeOf(at::Device gpu);

}  // namespace cohort::cuda
