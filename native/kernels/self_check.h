// Compares tuned kernels with their portable versions on small inputs, on the device where they will run.
#pragma once

#include "native/kernels/kernels.h"

namespace cohort {

struct KernelCheck {
  std::string kernel;
  bool passed = false;
  /// The error that was measured, or what was thrown.
  std::string detail;
};

/// The portable kernels run on the CPU in float32, from the same rounded inputs. Each kernel is checked together with
/// its backward pass. `onFailure` is called before the next check starts.
std::vector<KernelCheck> checkKernels(const Kernels& kernels, at::Device device, at::ScalarType dtype,
                                      const std::function<void(const KernelCheck&)>& onFailure = {});

bool isKernelName(std::string_view name);

}  // namespace cohort
