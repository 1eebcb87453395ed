// The parts of libtorch that the engine uses, in one header so that the build can precompile it.
#pragma once

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/Event.h>

#include <cstdint>
#include <functional>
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

/// Copies the bytes of `values` to the start of the vector `target`. For a GPU they go through a pinned buffer, which
/// libtorch does not reuse until the copy has run, so the host does not wait.
template <typename T>
void upload(const std::vector<T>& values, const Tensor& target) {
  const int64_t count = values.size() * sizeof(T) / target.element_size();
  const Tensor staging = at::empty({count}, at::dtype(target.dtype()).pinned_memory(target.is_cuda()));
  std::ranges::copy(values, static_cast<T*>(staging.data_ptr()));
  target.narrow(0, 0, count).copy_(staging, /*non_blocking=*/target.is_cuda());
}

/// A copy of `values` on `device`. Structs become bytes.
template <typename T>
Tensor toTensor(const std::vector<T>& values, at::Device device) {
  using Element = std::conditional_t<std::is_class_v<T>, uint8_t, T>;
  const int64_t count = values.size() * (sizeof(T) / sizeof(Element));
  const Tensor target = at::empty({count}, at::dtype<Element>().device(device));
  upload(values, target);
  return target;
}

/// Starts copying the bytes of `tensor` to the host. The result waits for that copy alone, not for later work.
template <typename T>
std::function<std::vector<T>()> startReading(const Tensor& tensor) {
  const Tensor host = at::empty(tensor.sizes(), at::dtype(tensor.dtype()).pinned_memory(tensor.is_cuda()));
  host.copy_(tensor, /*non_blocking=*/tensor.is_cuda());
  std::shared_ptr<c10::Event> copied;
  if (tensor.is_cuda()) {
    copied = std::make_shared<c10::Event>(at::kCUDA);
    copied->record(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(tensor.device()));
  }
  return [host, copied] {
    if (copied) copied->synchronize();
    const T* first = static_cast<const T*>(host.const_data_ptr());
    return std::vector<T>(first, first + host.nbytes() / sizeof(T));
  };
}

/// The elements of `tensor`, read back to the host.
template <typename T>
std::vector<T> toVector(const Tensor& tensor) {
  const Tensor host = tensor.to(at::kCPU).to(c10::CppTypeToScalarType<T>::value).contiguous();
  const T* first = host.const_data_ptr<T>();
  return {first, first + host.numel()};
}

}  // namespace cohort
