// A device that is not the CPU, for machines without a GPU. Its memory is the host's and its operators are the CPU's,
// so it proves where tensors are and how often they cross over, and nothing about speed.
#pragma once

#include "native/kernels/cuda/cuda_kernels.h"

namespace cohort::test {

at::Device standInDevice();

/// Counts since the program began.
struct Traffic {
  /// Copies between the stand-in device and the host that were asked for, as opposed to those of its own operators.
  int64_t reads = 0, writes = 0;
  int64_t flashCalls = 0, recordings = 0, replays = 0;
};
Traffic& traffic();

/// The CUDA back end's runtime on the stand-in device. A row task is run by a team of `lanes` threads.
cuda::Runtime standInRuntime(int lanes = 1);

}  // namespace cohort::test
