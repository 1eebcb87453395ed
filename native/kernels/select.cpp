#include <cstdlib>
#include <mutex>
#include <sstream>

#include "native/kernels/cpu/cpu_kernels.h"
#include "native/kernels/cuda/cuda_kernels.h"
#include "native/kernels/self_check.h"

namespace cohort {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

const cpu::Routines& chooseRoutines(const std::string& forced) {
  for (const cpu::Routines* routines : cpu::supportedRoutines()) {
    if (forced.empty() || forced == routines->name) return *routines;
  }
  throw std::invalid_argument("COHORT_KERNELS is '" + forced + "', which this processor does not have");
}

cpu::GemmBackends chooseGemmBackends(const std::string& forced) {
  if (forced.empty()) return cpu::thisProcessor().fastestBackends();
  if (forced == "packed") return {cpu::GemmBackend::Packed, cpu::GemmBackend::Packed};
  require(forced == "blas" || forced == "onednn", "COHORT_PRODUCTS must be 'packed', 'blas' or 'onednn'");
  return {forced == "blas" ? cpu::GemmBackend::Blas : cpu::GemmBackend::OneDnn, cpu::GemmBackend::Blas};
}

#if defined(COHORT_CUDA)
/// A process checks a GPU's kernels once, however many engines it opens.
void disableFaulty(cuda::CudaKernels& kernels, const std::string& key) {
  static std::mutex mutex;
  static std::map<std::string, std::decay_t<decltype(kernels.disabled())>> known;
  const std::lock_guard lock(mutex);
  if (!known.contains(key)) {
    kernels.disableFaulty();
    known[key] = kernels.disabled();
  }
  for (const auto& [kernel, reason] : known[key]) kernels.disable(kernel, reason);
}

std::unique_ptr<Kernels> kernelsForGpu(at::Device gpu, bool unchecked) {
  auto kernels = std::make_unique<cuda::CudaKernels>(cuda::runtimeOf(gpu));
  std::istringstream names(variable("COHORT_CUDA_OFF"));
  for (std::string name; std::getline(names, name, ',');) {
    if (!isKernelName(name))
      throw std::invalid_argument("COHORT_CUDA_OFF has '" + name + "', which is not a kernel name");
    kernels->disable(name, "COHORT_CUDA_OFF");
  }
  if (!unchecked) disableFaulty(*kernels, gpu.str() + " " + names.str());
  return kernels;
}
#endif

}  // namespace

std::unique_ptr<Kernels> kernelsFor(at::Device device, [[maybe_unused]] bool unchecked) {
  const std::string forced = variable("COHORT_KERNELS");
#if defined(COHORT_CUDA)
  if (forced != "portable" && device.is_cuda()) return kernelsForGpu(device, unchecked);
#endif
  if (forced == "portable" || !device.is_cpu()) return std::make_unique<Kernels>();
  return std::make_unique<cpu::CpuKernels>(chooseRoutines(forced), chooseGemmBackends(variable("COHORT_PRODUCTS")));
}

}  // namespace cohort
