#include "native/kernels/cuda/runtime.h"

#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <mutex>

#include "native/kernels/cuda/gpu/launch.h"

namespace cohort::cuda {
namespace {

struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

/// If CUDA has invalidated a capture, libtorch's `capture_end` can throw before it notifies its allocators and its
/// generator, which then stay in capture mode. So this gives it an empty, valid capture to end instead.
void abandonCapture(at::cuda::CUDAGraph& graph, cudaStream_t stream) {
  cudaGraph_t partial = nullptr;
  if (cudaStreamEndCapture(stream, &partial) == cudaSuccess) C10_CUDA_CHECK_WARN(cudaGraphDestroy(partial));
  cudaGetLastError();
  C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  NoWarnings quiet;
  const c10::WarningUtils::WarningHandlerGuard graphMayBeEmpty(&quiet);
  graph.capture_end();
}

/// Lends a stream to capture on, which cannot be the default one. libtorch keeps a cuBLAS workspace for each stream.
/// Newer versions free it when any of the stream's graphs is destroyed, so one stream's graphs must be dropped
/// together, and it cannot come from libtorch's shared pool. Older ones never free it, so streams are used again.
std::shared_ptr<CUstream_st> borrowStream(at::DeviceIndex gpu) {
  static std::mutex mutex;
  // Never destroyed, because an engine may close while the process exits.
  static auto& unused = *new std::multimap<at::DeviceIndex, cudaStream_t>;
  const std::lock_guard lock(mutex);
  cudaStream_t stream = nullptr;
  if (const auto found = unused.extract(gpu)) {
    stream = found.mapped();
  } else {
    const c10::cuda::CUDAGuard onGpu(gpu);
    C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }
  return {stream, [gpu](cudaStream_t returned) {
            const std::lock_guard lock(mutex);
            unused.emplace(gpu, returned);
          }};
}

/// Whether this thread's kernels are going into a graph.
thread_local bool isCapturing = false;

GraphReplay capture(const std::function<void()>& work, c10::cuda::CUDAStream side, c10::cuda::MempoolId_t pool) {
  // libtorch allows one capture at a time in a process, which may hold several engines.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  // Captures are rare, so synchronizing is cheap, and no tensor is then in use on two streams.
  c10::cuda::getCurrentCUDAStream(side.device_index()).synchronize();
  const c10::cuda::CUDAStreamGuard onSide(side);
  // Warm-up run: cuBLAS allocates its workspace for this stream and kernels are loaded, which a capture does not allow.
  {
    const auto wait = c10::make_scope_exit([&] { cudaStreamSynchronize(side); });
    work();
  }

  // During capture the allocator cannot free cached blocks, such as those left by training or by the warm-up.
  c10::cuda::CUDACachingAllocator::emptyCache();

  const auto graph = std::make_shared<at::cuda::CUDAGraph>();
  // The global mode would be broken by NCCL's watchdog, which polls events from its own thread.
  graph->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
  try {
    isCapturing = true;
    const auto done = c10::make_scope_exit([] { isCapturing = false; });
    work();
    cudaStreamCaptureStatus status{};
    C10_CUDA_CHECK(cudaStreamIsCapturing(side, &status));
    TORCH_CHECK(status == cudaStreamCaptureStatusActive, "a CUDA graph capture was invalidated");
  } catch (...) {
    abandonCapture(*graph, side);
    throw;
  }
  graph->capture_end();
  // libtorch sets up its random state for the graph on the capturing stream.
  side.synchronize();
  return [graph] { graph->replay(); };
}

}  // namespace

Runtime runtimeOf(at::Device gpu) {
  at::globalContext().lazyInitDevice(at::kCUDA);
  const at::DeviceIndex index = gpu.has_index() ? gpu.index() : c10::cuda::current_device();
  int major = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index));

  Runtime runtime;
  runtime.device = at::Device(at::kCUDA, index);
  runtime.hasBfloat16 = major >= 8;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&runtime.multiprocessors, cudaDevAttrMultiProcessorCount, index));
#if defined(COHORT_CUDA_KERNELS)
  const c10::cuda::CUDAGuard onGpu(index);
  runtime.overlapsKernels = canOverlap();
  runtime.launch = [index, overlaps = runtime.overlapsKernels,
                    multiprocessors = runtime.multiprocessors](const Task& task) {
    const c10::cuda::CUDAGuard onGpu(index);
    // Only in a graph, where no kernel writes the weights that another may read early.
    const Queue queue{c10::cuda::getCurrentCUDAStream(index), multiprocessors, overlaps && isCapturing};
    C10_CUDA_CHECK(std::visit([&](const auto& own) { return launch(own, queue); }, task));
  };
#endif
#if defined(COHORT_FLASHINFER)
  runtime.launchFlashInfer = [index](TileKind kind, const PagedCall& call) {
    const c10::cuda::CUDAGuard onGpu(index);
    C10_CUDA_CHECK(launchFlashInfer(kind, call, c10::cuda::getCurrentCUDAStream(index)));
  };
#endif
  runtime.startCapturing = [index]() -> Capture {
    return
        [index, stream = borrowStream(index), pool = at::cuda::graph_pool_handle()](const auto& work) -> GraphReplay {
          const GraphReplay replay = capture(work, c10::cuda::getStreamFromExternal(stream.get(), index), pool);
          // The stream is returned only after its graphs are gone.
          return [held = std::pair(stream, replay)] { held.second(); };
        };
  };
  return runtime;
}

}  // namespace cohort::cuda
