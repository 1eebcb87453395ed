// Runs tiles on FlashInfer's paged prefill kernel.
//
// FlashInfer's own planner wants every query in one run, so it takes a launch and a merge for each level of a cascade.
// Its kernel asks only where a run starts and how long it is, so with our plan all levels go in one launch.
#include <flashinfer/attention/default_prefill_params.cuh>
#include <flashinfer/attention/prefill.cuh>

#include "native/kernels/cuda/gpu/launch.h"

namespace cohort::cuda {
namespace {

using Bfloat16 = __nv_bfloat16;

struct Params : flashinfer::BatchPrefillPagedParams<Bfloat16, Bfloat16, Bfloat16, int32_t> {
  /// Our plan splits the keys itself.
  static constexpr bool partition_kv = false;

  Tiles tiles;

  __host__ __device__ uint32_t get_qo_len(uint32_t tile) const { return tiles.queries[tile]; }
  __host__ __device__ uint32_t get_kv_len(uint32_t tile) const { return tiles.keys[tile]; }
};

Params paramsOf(const PagedCall& call) {
  const Tiles& tiles = call.tiles;
  const int64_t strides[] = {call.pageSize * call.k.slotStride, call.k.slotStride, call.k.location.headStride};
  Params params;
  params.tiles = tiles;
  params.q = static_cast<Bfloat16*>(call.q.data);
  params.q_stride_n = call.q.tokenStride;
  params.q_stride_h = call.q.headStride;
  params.paged_kv = flashinfer::paged_kv_t<Bfloat16, int32_t>(
      call.keyHeads, call.pageSize, call.headSize, tiles.capacity, flashinfer::QKVLayout::kNHD,
      static_cast<Bfloat16*>(call.k.location.data), static_cast<Bfloat16*>(call.v.location.data), strides, call.pages,
      tiles.firstPage,
      /*last_page_len=*/nullptr);
  params.o = static_cast<Bfloat16*>(call.partials.outputs);
  params.lse = call.partials.logSumExps;
  params.num_qo_heads = call.heads;
  params.group_size = flashinfer::uint_fastdiv(call.heads / call.keyHeads);
  params.sm_scale = call.scale;
  params.window_left = -1;
  params.request_indices = tiles.ids;
  params.qo_tile_indices = tiles.index;
  params.q_indptr = tiles.firstQuery;
  params.o_indptr = tiles.firstPartial;
  // Read, but used only under `partition_kv`.
  params.kv_tile_indices = tiles.ids;
  params.kv_chunk_size_ptr = tiles.count;
  return params;
}

template <typename Traits>
__global__ void __launch_bounds__(Traits::NUM_THREADS) runBatchPrefill(const __grid_constant__ Params params) {
// For an older GPU FlashInfer compiles a trap. Doing nothing fails the self-check, and leaves the context usable.
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(16) uint8_t shared[];
  flashinfer::BatchPrefillWithPagedKVCacheDevice<Traits, /*SAME_KV_STRIDES=*/true>(
      params, reinterpret_cast<typename Traits::SharedStoragePaged&>(shared));
#endif
}

template <TileKind kKind, int kHeadSize>
struct Configuration {
  static constexpr int kTile = tileSize(kKind, kHeadSize);
  /// Keys for each warp and iteration, in sixteens. FlashInfer's launcher compiles four values and chooses by the GPU's
  /// shared memory. These fit on every GPU from sm_80.
  static constexpr int kKeySteps = kHeadSize > 128 ? 2 : 4;

  using Traits =
      flashinfer::KernelTraits<kKind == TileKind::Causal ? flashinfer::MaskMode::kCausal : flashinfer::MaskMode::kNone,
                               kTile, flashinfer::get_num_mma_q(kTile), kKeySteps, kHeadSize / 16, kHeadSize / 16,
                               flashinfer::get_num_warps_q(kTile), flashinfer::get_num_warps_kv(kTile),
                               flashinfer::PosEncodingMode::kNone, Bfloat16, Bfloat16, Bfloat16, float, int32_t,
                               flashinfer::DefaultAttention<false, false, false, false>>;
  static constexpr int kSharedBytes = sizeof(typename Traits::SharedStoragePaged);
  static_assert(!Traits::IsInvalid() && kSharedBytes <= 99 * 1024);

  static cudaError_t launch(const PagedCall& call, cudaStream_t stream) {
    const auto kernel = runBatchPrefill<Traits>;
    const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
    if (error != cudaSuccess) return error;
    const dim3 blocks(call.tiles.capacity, 1, call.keyHeads), threads(32, Traits::NUM_WARPS_Q, Traits::NUM_WARPS_KV);
    kernel<<<blocks, threads, kSharedBytes, stream>>>(paramsOf(call));
    return cudaGetLastError();
  }
};

template <int kHeadSize>
cudaError_t launch(TileKind kind, const PagedCall& call, cudaStream_t stream) {
  if (kind == TileKind::Shared) return Configuration<TileKind::Shared, kHeadSize>::launch(call, stream);
  return Configuration<TileKind::Causal, kHeadSize>::launch(call, stream);
}

}  // namespace

cudaError_t launchFlashInfer(TileKind kind, const PagedCall& call, cudaStream_t stream) {
  if (call.headSize == 64) return launch<64>(kind, call, stream);
  if (call.headSize == 128) return launch<128>(kind, call, stream);
  if (call.headSize == 256) return launch<256>(kind, call, stream);
  return cudaErrorInvalidValue;
}

}  // namespace cohort::cuda
