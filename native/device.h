// The devices that this build and this machine support.
#pragma once

#include "native/torch.h"

namespace cohort {

struct Gpu {
  std::string name;
  /// In bytes.
  int64_t memory = 0;
  int major = 0, minor = 0;

  bool hasBfloat16() const { return major >= 8; }
};

struct Devices {
  std::string libtorch;
  bool builtWithCuda = false;
  /// Whether our .cu kernels were compiled.
  bool cudaKernels = false;
  std::string cpuKernels;
  bool cpuHasBfloat16 = false, cpuPrefersBfloat16 = false;
  bool mps = false;
  std::vector<Gpu> gpus;
};

/// Does not create a CUDA context.
Devices describeDevices();

/// Parses `name` ("cpu", "cuda", "cuda:N" or "mps"), or throws std::invalid_argument saying why that device is
/// unavailable. A GPU becomes the calling thread's current device, so that nothing is allocated on GPU 0 by accident.
at::Device useDevice(const std::string& name);

/// The GPU's free memory in bytes, measured after this call has created the process's CUDA context.
int64_t freeMemoryOf(at::Device gpu);

/// Blocks until all work queued on `device` is done, like torch.cuda.synchronize.
void waitForDevice(at::Device device);

}  // namespace cohort
