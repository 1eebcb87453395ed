#if defined(COHORT_CUDA) && !defined(USE_C10D_NCCL)
#define USE_C10D_NCCL
#endif

#include "native/distributed/backends.h"

#include <c10/util/Logging.h>
#include <fcntl.h>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#if defined(COHORT_CUDA)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

#include "native/distributed/gloo.h"

namespace cohort {
namespace {

/// Our declarations of Gloo's classes have spare room, so libtorch's own `delete` would name the wrong size, which
/// allocators such as tcmalloc believe. So the last reference to one is ours, and this ends it.
template <typename Base>
std::shared_ptr<Base> freedByUs(c10::intrusive_ptr<Base> object, std::shared_ptr<void> outliving = {}) {
  return {object.release(), [outliving](Base* owned) {
            owned->~Base();
            ::operator delete(owned);
          }};
}

BackendPointer openGloo(const Meeting& meeting, const StorePointer& store, int size) {
  using Gloo = c10d::ProcessGroupGloo;
  auto made = c10::make_intrusive<Gloo::Options>(meeting.libtorchTimeout());
  const auto heldOptions = freedByUs<c10d::Backend::Options>(std::move(made));
  // Declared second, so that it lets go first if anything below throws.
  auto options = c10::intrusive_ptr<Gloo::Options>::reclaim_copy(static_cast<Gloo::Options*>(heldOptions.get()));
  if (!options->looksRight()) throw std::runtime_error("this libtorch's Gloo is not one that Cohort knows");
  options->threads = 1;
  for (const std::string& name : meeting.interfaces) {
    options->devices.push_back(Gloo::createDeviceForInterface(name, /*lazyInit=*/false));
  }
  if (meeting.interfaces.empty()) {
    options->devices.push_back(Gloo::createDeviceForHostname(meeting.ownAddress, /*lazyInit=*/false));
  }
  return freedByUs<c10d::Backend>(c10::make_intrusive<Gloo>(store, meeting.rank, size, std::move(options)),
                                  heldOptions);
}

#if defined(COHORT_CUDA)
BackendPointer openNccl(const Meeting& meeting, const StorePointer& store, int size, at::Device device) {
  const c10::cuda::CUDAGuard onDevice(device);
  // At high priority, collectives get their turn while the backward pass fills the GPU.
  auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = meeting.libtorchTimeout();
  auto backend = c10::make_intrusive<c10d::ProcessGroupNCCL>(store, meeting.rank, size, std::move(options));
  backend->setBoundDeviceId(device);
  // With NCCL_RUNTIME_CONNECT=0, NCCL takes its buffers now, before the model takes the rest.
  backend->eagerConnectSingleDevice(device);
  return {backend.get(), [backend](c10d::Backend*) mutable { backend.reset(); }};
}
#endif

}  // namespace

StorePointer openStore(const Meeting& meeting) {
  // The store warns, with a stack trace, about each connection that a dead rank leaves behind.
  static std::once_flag quieted;
  std::call_once(quieted, [] {
    if (!std::getenv("TORCH_CPP_LOG_LEVEL")) FLAGS_caffe2_log_level = c10::GLOG_ERROR;
  });
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(meeting.storePort);
  options.waitWorkers = false;
  options.timeout = meeting.libtorchTimeout();
  // libtorch and Node both export libuv's symbols.
  options.useLibUV = false;
  if (meeting.listener >= 0) {
    // A socket from Node does not block, which on some systems passes to the connections that it accepts.
    fcntl(meeting.listener, F_SETFL, 0);
    options.isServer = true;
    options.masterListenFd = meeting.listener;
  }
  return c10::make_intrusive<c10d::TCPStore>(meeting.storeAddress, options);
}

BackendPointer openBackend(const Meeting& meeting, const StorePointer& store, int size, at::Device device) {
  if (device.is_cpu()) return openGloo(meeting, store, size);
#if defined(COHORT_CUDA)
  if (device.is_cuda()) return openNccl(meeting, store, size, device);
#endif
  throw std::invalid_argument("this build cannot exchange tensors on " + device.str());
}

}  // namespace cohort
