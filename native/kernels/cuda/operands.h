// Hands tensors to our kernels, which take plain pointers.
#pragma once

#include "native/kernels/cuda/attention_tasks.h"
#include "native/kernels/kernels.h"

namespace cohort::cuda {

/// Null for an undefined tensor.
template <typename T = void>
T* address(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  TORCH_INTERNAL_ASSERT(tensor.is_cuda() && tensor.is_contiguous());
  if constexpr (std::is_arithmetic_v<T>) return tensor.data_ptr<T>();
  return static_cast<T*>(tensor.data_ptr());
}

/// [tokens, heads, size]
inline Heads headsOf(const Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(tensor.is_cuda() && tensor.stride(2) == 1);
  return {tensor.data_ptr(), tensor.stride(0), tensor.stride(1)};
}

inline Pool poolOf(const CachePools& cache, size_t index) {
  const Heads pool = headsOf(cache.pools[index]);
  const PoolLocation* locations = address<PoolLocation>(cache.locations);
  return {{pool.data, pool.headStride}, locations ? locations + index : nullptr, pool.tokenStride};
}

/// For tensors of one dtype, whose rows are accessed in runs of `width` elements. All but the first may be undefined.
inline Format formatOf(std::initializer_list<Tensor> tensors, int64_t width) {
  const at::ScalarType dtype = tensors.begin()->scalar_type();
  TORCH_INTERNAL_ASSERT(dtype == at::kBFloat16 || dtype == at::kFloat);
  int64_t elements = width, bytes = 0;
  for (const Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    TORCH_INTERNAL_ASSERT(tensor.scalar_type() == dtype);
    for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) elements |= tensor.stride(dim);
    bytes |= reinterpret_cast<intptr_t>(tensor.data_ptr());
  }
  return {dtype == at::kBFloat16, (bytes | elements * tensors.begin()->element_size()) % 16 == 0};
}

inline bool isBfloat16(const Tensor& tensor) { return tensor.scalar_type() == at::kBFloat16; }

/// The length of a dimension. Our kernels count rows and columns in 32 bits.
inline int32_t sizeOf(const Tensor& tensor, int64_t dim) {
  TORCH_INTERNAL_ASSERT(tensor.size(dim) <= INT32_MAX);
  return tensor.size(dim);
}

inline Tensor emptyFloats(at::IntArrayRef shape, const Tensor& beside) { return beside.new_empty(shape, at::kFloat); }

}  // namespace cohort::cuda
