// What the cases of the self-check are written with.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "native/kernels/kernels.h"

namespace cohort::trials {

using Results = std::vector<Tensor>;

/// One side of a comparison. Both sides generate the same random inputs.
class Trial {
 public:
  Trial(const Kernels& kernels, at::Device device, at::ScalarType dtype, at::ScalarType rounding)
      : kernels(kernels), device(device), dtype(dtype), rounding_(rounding) {}

  Tensor values(at::IntArrayRef shape, double stddev = 1) {
    return (at::randn(shape, random_) * stddev).to(rounding_).to(dtype).to(device);
  }
  Tensor floats(at::IntArrayRef shape) { return at::randn(shape, random_).to(device); }

  Tensor integers(at::IntArrayRef shape, int64_t bound) { return at::randint(bound, shape, random_).to(device); }

  HeadFormat heads(int64_t size, int64_t heads, int64_t keyHeads) const { return {dtype, size, heads, keyHeads}; }

  const Kernels& kernels;
  const at::Device device;
  const at::ScalarType dtype;

 private:
  at::ScalarType rounding_;
  at::Generator random_ = at::detail::createCPUGenerator(7);
};

// In block_trials.cpp.
Results gates(Trial& trial);
Results deltaNet(Trial& trial);
Results quantized(Trial& trial);
Results experts(Trial& trial);
Results groupedGemm(Trial& trial);

}  // namespace cohort::trials
