#include "test/native/stand_in.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <barrier>
#include <thread>

#include "test/native/check.h"

namespace cohort::test {
namespace {

const at::Device kDevice(at::kPrivateUse1, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

/// Fresh memory reads as NaN, so that using what was never written shows.
struct PoisonedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    if (data) std::memset(data, 0xff, bytes);
    return {data, data, &c10::free_cpu, kDevice};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

struct Guard final : c10::impl::NoOpDeviceGuardImpl<at::kPrivateUse1> {
  at::Device exchangeDevice(at::Device) const override { return kDevice; }
  at::Device getDevice() const override { return kDevice; }
  c10::Stream getStream(at::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(at::DeviceIndex) const override { return true; }
};

// Autograd has to know of the device before its first use, which may be in a test of the CPU.
[[maybe_unused]] const bool registered = [] {
  c10::register_privateuse1_backend("standin");
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(at::kPrivateUse1, &allocator);
  return true;
}();

thread_local bool insideOperator = false;

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor emptyStrided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                    std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(dtype));
}

Tensor copyFrom(const Tensor& from, const Tensor& to, bool) {
  if (!insideOperator) traffic().reads += to.is_cpu(), traffic().writes += from.is_cpu();
  const auto onHost = [](const Tensor& tensor) {
    return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
  };
  if (to.numel() > 0) onHost(to).copy_(onHost(from));
  return to;
}

const Tensor& resizeEmpty(const Tensor& tensor, at::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  TORCH_CHECK(tensor.numel() == 0, "the stand-in device resizes only empty tensors");
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(at::empty(size, tensor.options()).storage());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  return tensor;
}

Tensor copyFromAndResize(const Tensor& from, const Tensor& to) {
  return copyFrom(from, resizeEmpty(to, from.sizes(), {}), false);
}

/// As on a GPU, a host tensor may join in only if it is a scalar.
void runOnCpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    std::vector<Tensor> tensors;
    if (argument.isTensor()) tensors = {argument.toTensor()};
    if (argument.isTensorList()) tensors = argument.toTensorVector();
    for (const Tensor& tensor : tensors) {
      TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || tensor.dim() == 0, op.schema().name(),
                  " was given a tensor that was left on the host");
    }
  }
  // These wait for the device on a GPU, since the host needs a value or a size from them.
  for (const char* name : {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal"}) {
    traffic().reads += op.schema().name() == name;
  }
  const bool before = std::exchange(insideOperator, true);
  const std::shared_ptr<void> restore(nullptr, [&](void*) { insideOperator = before; });
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", emptyStrided);
  library.impl("resize_", resizeEmpty);
  library.impl("_copy_from", copyFrom);
  library.impl("_copy_from_and_resize", copyFromAndResize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<runOnCpu>()); }

/// A member of a team of host threads, in place of a GPU's block.
struct Thread {
  int lane() const { return index; }
  int size() const { return shared.size(); }
  void sync() const { barrier.arrive_and_wait(); }
  float sum(float value) const { return reduce(value, std::plus()); }
  float max(float value) const { return reduce(value, fmaxf); }

  template <typename Combine>
  float reduce(float value, Combine combine) const {
    shared[index] = value;
    sync();
    value = std::accumulate(shared.begin() + 1, shared.end(), shared[0], combine);
    sync();
    return value;
  }

  int index;
  std::vector<float>& shared;
  std::barrier<>& barrier;
};

void launch(const cuda::RowTask& task, int64_t rows, int lanes) {
  std::vector<float> shared(lanes);
  std::barrier<> barrier(lanes);
  const auto work = [&](int lane) {
    const Thread thread{lane, shared, barrier};
    for (int64_t row = 0; row < rows; ++row) std::visit([&](const auto& which) { which(thread, row); }, task);
  };
  std::vector<std::thread> others;
  for (int lane = 1; lane < lanes; ++lane) others.emplace_back(work, lane);
  work(0);
  for (std::thread& other : others) other.join();
}

/// Replays by calling again, and refuses what a capture would.
Replay record(const std::function<void()>& work) {
  const Traffic before = traffic();
  work();
  check(traffic().reads == before.reads && traffic().writes == before.writes, "a recording touched the host");
  ++traffic().recordings;
  return [work] {
    ++traffic().replays;
    work();
  };
}

}  // namespace

at::Device standInDevice() { return kDevice; }

Traffic& traffic() {
  static Traffic counts;
  return counts;
}

cuda::Runtime standInRuntime(int lanes) {
  return {kDevice, true, [lanes](const cuda::RowTask& task, int64_t rows, int64_t) { launch(task, rows, lanes); },
          [] { return record; }};
}

}  // namespace cohort::test
