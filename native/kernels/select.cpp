#include <cstdlib>

#include "native/kernels/cpu/cpu_kernels.h"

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

cpu::LargeProducts chooseLargeProducts(const std::string& forced) {
  if (forced.empty()) return cpu::fastestLargeProducts();
  require(forced == "blas" || forced == "onednn", "COHORT_PRODUCTS must be 'blas' or 'onednn'");
  return forced == "blas" ? cpu::LargeProducts::Blas : cpu::LargeProducts::OneDnn;
}

}  // namespace

std::unique_ptr<Kernels> kernelsFor(at::Device device) {
  const std::string forced = variable("COHORT_KERNELS");
  if (forced == "portable" || !device.is_cpu()) return std::make_unique<Kernels>();
  return std::make_unique<cpu::CpuKernels>(chooseRoutines(forced), chooseLargeProducts(variable("COHORT_PRODUCTS")));
}

}  // namespace cohort
