// Helpers that run the SIMD routines over tensors, in parallel. No result may depend on how many threads took part.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>

#include "native/kernels/cpu/routines.h"
#include "native/torch.h"

namespace cohort::cpu {

/// The first element of a tensor whose last dimension is contiguous.
template <typename T>
T* firstOf(const Tensor& tensor) {
  constexpr at::ScalarType kType = std::is_same_v<std::remove_const_t<T>, float> ? at::kFloat : at::kBFloat16;
  TORCH_INTERNAL_ASSERT(tensor.scalar_type() == kType && (tensor.size(-1) <= 1 || tensor.stride(-1) == 1));
  return static_cast<T*>(tensor.data_ptr());
}

/// The elements of a contiguous tensor, or null for an undefined one.
template <typename T>
T* elements(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  TORCH_INTERNAL_ASSERT(tensor.is_contiguous());
  return firstOf<T>(tensor);
}

inline float* floats(const Tensor& tensor) { return elements<float>(tensor); }

/// Calls `body` once with each of some ranges that cover [0, count), on a thread each. A range has at least `grain`.
void forEachRange(int64_t count, int64_t grain, c10::function_ref<void(Span)> body);

/// Calls `body(row)` for every row, in parallel if `rows` * `width` is large enough to benefit.
template <typename Body>
void forEachRow(int64_t rows, int64_t width, Body body) {
  constexpr int64_t kElementsPerThread = 16384;
  forEachRange(rows, divideUp(kElementsPerThread, width), [&](Span range) {
    for (int64_t row = range.start; row < range.end(); ++row) body(row);
  });
}

/// Calls `body(index, range)` for pieces of a fixed size, so that their sums do not depend on the number of threads.
template <typename Body>
void forEachPiece(int64_t count, int64_t size, int64_t width, Body body) {
  forEachRow(divideUp(count, size), size * width,
             [&](int64_t piece) { body(piece, Span{piece * size, std::min(size, count - piece * size)}); });
}

/// Calls `body(task)` for tasks of unequal size, with dynamic scheduling and at least `grain` tasks for each thread.
/// Results are deterministic as long as no two tasks write to the same memory.
template <typename Body>
void forEachTask(int64_t tasks, Body body, int64_t grain = 1) {
  std::atomic<int64_t> next = 0;
  forEachRange(tasks, grain, [&](Span) {
    for (int64_t task = next++; task < tasks; task = next++) body(task);
  });
}

}  // namespace cohort::cpu
