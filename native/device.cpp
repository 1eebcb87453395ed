#include "native/device.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/headeronly/version.h>

#if defined(COHORT_CUDA)
#include <c10/cuda/CUDAGuard.h>
#endif

#include "native/kernels/cpu/cpu_kernels.h"

namespace cohort {
namespace {

struct GpuSearch {
  std::vector<Gpu> gpus;
  /// Why no GPU was found.
  std::string reason;
};

GpuSearch findGpus() {
#if defined(COHORT_CUDA)
  // Asks CUDA directly, because libtorch's device count prints a warning on an old driver.
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    return {{}, c10::str("CUDA says: ", cudaGetErrorString(status), ". Check nvidia-smi and CUDA_VISIBLE_DEVICES")};
  }
  GpuSearch search{{}, "none is visible"};
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp gpu{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&gpu, index));
    search.gpus.push_back({gpu.name, static_cast<int64_t>(gpu.totalGlobalMem), gpu.major, gpu.minor});
  }
  return search;
#else
  return {{}, "this build has a CPU libtorch. Run `cohort setup` on a machine where nvidia-smi shows a GPU"};
#endif
}

at::Device useGpu(const std::string& name, int index) {
  const auto [gpus, reason] = findGpus();
  if (gpus.empty()) throw std::invalid_argument("there is no GPU for device '" + name + "': " + reason);
  if (index >= std::ssize(gpus)) {
    throw std::invalid_argument(c10::str("there is no device '", name, "': the last GPU is cuda:", gpus.size() - 1));
  }
  const at::Device device(at::kCUDA, static_cast<at::DeviceIndex>(index));
#if defined(COHORT_CUDA)
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::cuda::set_device(device.index());
#endif
  return device;
}

}  // namespace

Devices describeDevices() {
  Devices devices;
  devices.libtorch = TORCH_VERSION;
#if defined(COHORT_CUDA)
  devices.builtWithCuda = true;
#endif
#if defined(COHORT_CUDA_KERNELS)
  devices.cudaKernels = true;
#endif
  devices.cpuKernels = kernelsFor(at::kCPU)->describe();
  const cpu::Processor processor = cpu::thisProcessor();
  devices.cpuHasBfloat16 = processor.hasBfloat16();
  devices.cpuPrefersBfloat16 = processor.prefersBfloat16();
  devices.mps = at::hasMPS();
  devices.gpus = findGpus().gpus;
  return devices;
}

at::Device useDevice(const std::string& name) {
  if (name == "cpu") return at::kCPU;
  if (name == "cuda") return useGpu(name, 0);
  if (name == "mps") {
    require(at::hasMPS(), "there is no device 'mps': it needs a Mac with Apple silicon");
    return at::Device(at::kMPS, 0);
  }
  const std::string index = name.starts_with("cuda:") ? name.substr(5) : "";
  if (index.empty() || index.size() > 3 || index.find_first_not_of("0123456789") != std::string::npos) {
    throw std::invalid_argument("'" + name + "' is no device: use cpu, cuda, cuda:N or mps");
  }
  return useGpu(name, std::stoi(index));
}

int64_t freeMemoryOf(at::Device gpu) {
  require(gpu.is_cuda(), "only a GPU has memory of its own");
  size_t free = 0;
#if defined(COHORT_CUDA)
  const c10::cuda::CUDAGuard onGpu(gpu);
  size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
#endif
  return free;
}

void waitForDevice(at::Device device) {
  if (device.is_cuda() || device.is_mps()) c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
}

}  // namespace cohort
