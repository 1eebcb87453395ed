// The parts of libtorch that the engine uses, in one header so that the build can precompile it.
#pragma once

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace cohort {

using at::Tensor;

/// Throws for a mistake in what the caller passed, as opposed to a broken invariant.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

/// A copy of `values` on `device`.
template <typename T>
Tensor toTensor(const std::vector<T>& values, at::Device device) {
  return at::tensor(at::ArrayRef<T>(values), at::dtype(c10::CppTypeToScalarType<T>::value)).to(device);
}

/// The elements of `tensor`, read back to the host.
template <typename T>
std::vector<T> toVector(const Tensor& tensor) {
  const Tensor host = tensor.to(at::kCPU).to(c10::CppTypeToScalarType<T>::value).contiguous();
  const T* first = host.const_data_ptr<T>();
  return {first, first + host.numel()};
}

}  // namespace cohort
