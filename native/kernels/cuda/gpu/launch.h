#pragma once

#include <cuda_runtime_api.h>

#include "native/kernels/cuda/tasks.h"

namespace cohort::cuda {

/// Where a kernel goes, on the current GPU.
struct Queue {
  cudaStream_t stream;
  int multiprocessors;
  /// Programmatic dependent launch: the kernel may start before the one ahead of it has ended. See `waitForInputs`.
  bool overlaps;
};

/// There is one specialization for each kind of `Task`, beside its kernel.
template <typename Kind>
cudaError_t launch(const Kind& task, const Queue& queue);

/// Whether the current GPU runs code that was compiled for sm_90 or newer, as `Queue::overlaps` requires.
bool canOverlap();

/// Queues tiles of bfloat16 attention with a head size of 64, 128 or 256.
cudaError_t launchFlashInfer(TileKind kind, const PagedCall& call, cudaStream_t stream);

}  // namespace cohort::cuda
