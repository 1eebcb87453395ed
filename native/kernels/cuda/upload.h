#pragma once

#include "native/torch.h"

namespace cohort::cuda {

/// Queues a copy of `values` to the start of `target`, without waiting for the stream. It goes through a pinned buffer,
/// which libtorch's allocator does not reuse until the copy has run.
template <typename T>
void upload(const std::vector<T>& values, const Tensor& target) {
  const Tensor staging =
      at::empty({std::ssize(values)}, at::dtype(c10::CppTypeToScalarType<T>::value).pinned_memory(true));
  std::ranges::copy(values, staging.mutable_data_ptr<T>());
  target.narrow(0, 0, std::ssize(values)).copy_(staging, /*non_blocking=*/true);
}

template <typename T>
Tensor uploaded(const std::vector<T>& values, at::Device device) {
  const Tensor target = at::empty({std::ssize(values)}, at::dtype(c10::CppTypeToScalarType<T>::value).device(device));
  upload(values, target);
  return target;
}

}  // namespace cohort::cuda
