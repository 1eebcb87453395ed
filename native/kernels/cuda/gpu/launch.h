#pragma once

#include <cuda_runtime_api.h>

#include "native/kernels/cuda/rows/task.h"

namespace cohort::cuda {

/// Queues `task` on the current GPU, with a block of threads for each of `rows` rows of about `width` elements.
cudaError_t launchRows(const RowTask& task, int64_t rows, int64_t width, cudaStream_t stream);

/// Queues tiles of bfloat16 attention with a head size of 64, 128 or 256 on the current GPU.
cudaError_t launchFlashInfer(TileKind kind, const PagedCall& call, cudaStream_t stream);

}  // namespace cohort::cuda
