// Run-time dispatch: the instruction sets that this processor supports, and its fastest way to run large GEMMs.
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include "native/kernels/cpu/cpu_kernels.h"

namespace cohort::cpu {
namespace {

/// Intel's AMX or Arm's bf16 extension, which only libtorch's GEMMs use.
bool hasBfloat16Matrices() {
#if defined(__x86_64__)
  constexpr unsigned kAmxBf16 = 1u << 22;
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kAmxBf16);
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kBf16 = 1ul << 14;
  return getauxval(AT_HWCAP2) & kBf16;
#elif defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_BF16", &present, &size, nullptr, 0) == 0 && present;
#else
  return false;
#endif
}

const char* nameOf(GemmBackend backend) {
  return backend == GemmBackend::Packed ? "packed" : backend == GemmBackend::OneDnn ? "oneDNN" : "BLAS";
}

}  // namespace

std::vector<const Routines*> supportedRoutines() {
  std::vector<const Routines*> supported;
#if defined(__x86_64__)
  const bool hasAvx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (hasAvx512 && __builtin_cpu_supports("avx512bf16")) supported.push_back(&avx512bf16::routines);
  if (hasAvx512) supported.push_back(&avx512::routines);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) supported.push_back(&avx2::routines);
#endif
  supported.push_back(&baseline::routines);
  return supported;
}

Processor thisProcessor() {
  Processor processor{.routines = supportedRoutines().front(), .hasBfloat16Matrices = hasBfloat16Matrices()};
#if defined(__x86_64__)
  processor.isIntel = __builtin_cpu_is("intel");
#endif
  return processor;
}

GemmBackends Processor::fastestBackends() const {
  // libtorch's BLAS on x86 is MKL, which uses AVX-512 only on Intel's processors.
  const bool blasSkipsAvx512 = !isIntel && routines->lanes == 16;
  return {blasSkipsAvx512 ? GemmBackend::Packed : GemmBackend::Blas,
          hasBfloat16Matrices ? GemmBackend::Blas : GemmBackend::Packed};
}

bool Processor::prefersBfloat16() const {
  // Decoding needs the dot product. Intel's is no faster than its float32 multiply-add, so the gain there is AMX's.
  return routines->hasBfloat16Dot && (!isIntel || hasBfloat16Matrices);
}

CpuKernels::CpuKernels(const Routines& routines, GemmBackends backends) : routines_(routines), backends_(backends) {}

std::string CpuKernels::describe() const { return c10::str(routines_.name, ", ", nameOf(backends_.float32)); }

}  // namespace cohort::cpu
