// Decode attention over a paged KV cache, and the merge of partial results.
#include "native/kernels/cuda/gpu/mma.cuh"

namespace cohort::cuda {
namespace {

constexpr int kDecodeWarps = 4, kDecodeThreads = kDecodeWarps * kWarp;
constexpr int kKeysPerStep = 16, kTileQueries = tileSize(TileKind::Decode, 0);

/// A load that is not hoisted out of a loop.
__device__ uint4 loadShared(const uint4* address) {
  uint4 bits;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(address)))
               : "memory");
  return bits;
}

/// One tile and key head. Keys and values go from memory straight into registers, and each is requested again as soon
/// as its registers are free, so a warp always has loads under way.
/// There are registers for 128 columns of the output, from `firstColumn` on.
template <int kSize>
__device__ void decodeTile(const DecodeTask& task, int tile, int keyHead, int firstColumn, bool isFirst) {
  using A = Bfloat16x8;
  constexpr int kChunks = kSize / 32, kPanels = kSize > 64 ? 2 : 1;
  // Each thread's own, which would not fit its registers.
  __shared__ uint4 q[2][kChunks][kDecodeThreads];
  const Tiles& tiles = task.tiles;
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4, group = task.heads / task.keyHeads;
  const int keys = tiles.keys[tile], firstPacked = tiles.index[tile] * kTileQueries,
            packed = tiles.queries[tile] * group;
  const int firstQuery = tiles.firstQuery[tile];
  const int32_t* pages = task.pages + tiles.firstPage[tile];
  const PoolLocation keyPool = locate(task.k), valuePool = locate(task.v);
  const auto* keyRows = A::at(keyPool.data, keyHead * keyPool.headStride);
  const auto* valueRows = A::at(valuePool.data, keyHead * valuePool.headStride + firstColumn);
  // Past the end it repeats the last key, which is masked.
  const auto slotFrom = [&](int first) {
    const int key = min(first + static_cast<int>(threadIdx.x % kKeysPerStep), keys - 1);
    return pages[key / task.pageSize] * task.pageSize + key % task.pageSize;
  };
  int slot = slotFrom(0), nextSlot = slotFrom(kKeysPerStep);
  if (isFirst) {
    const auto* rows = threadIdx.x % kWarp < kKeysPerStep ? keyRows : valueRows;
    for (int i = 0; i < kSize; i += 64)
      prefetch(rows + slot * task.k.slotStride + i), prefetch(rows + nextSlot * task.k.slotStride + i);
    waitForInputs();
  }

  uint4 k[2][kChunks], v[4][kPanels];
  const auto fetchKeys = [&] {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto* row = keyRows + __shfl_sync(kAllLanes, slot, 8 * i + g) * task.k.slotStride + 8 * t;
#pragma unroll
      for (int j = 0; j < kChunks; ++j) k[i][j] = stream(row + 32 * j);
    }
  };
  const auto fetchValues = [&] {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto* row = valueRows + __shfl_sync(kAllLanes, slot, i / 2 * 8 + 2 * t + i % 2) * task.k.slotStride + 8 * g;
#pragma unroll
      for (int j = 0; j < kPanels; ++j) v[i][j] = stream(row + 64 * j);
    }
  };
  fetchKeys();
  fetchValues();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own = min(firstPacked + 8 * half + g, packed - 1);
    const auto* row = A::at(task.q.data, (firstQuery + own / group) * task.q.tokenStride +
                                             (keyHead * group + own % group) * task.q.headStride + 8 * t);
#pragma unroll
    for (int j = 0; j < kChunks; ++j) q[half][j][threadIdx.x] = *reinterpret_cast<const uint4*>(row + 32 * j);
  }

  OnlineSoftmax softmax[2];
  // Column c of product i in a panel is element 8c + i, so that a lane ends up with 16 consecutive ones.
  float sums[kPanels][8][4] = {};
  for (int first = 0; first < keys; first += kKeysPerStep) {
    const bool hasNext = first + kKeysPerStep < keys;
    slot = nextSlot, nextSlot = slotFrom(first + 2 * kKeysPerStep);
    float scores[2][4] = {};
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      const uint4 upper = loadShared(&q[0][j][threadIdx.x]), lower = loadShared(&q[1][j][threadIdx.x]);
#pragma unroll
      for (int i = 0; i < 2; ++i) mmaWide(scores[i], upper, lower, k[i][j]);
    }
    if (hasNext) fetchKeys();

    uint32_t weights[2][2];
    float decay[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float own[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        own[i] = first + i / 2 * 8 + 2 * t + i % 2 < keys ? scores[i / 2][2 * half + i % 2] * (task.scale * kLog2e)
                                                          : -INFINITY;
      decay[half] = softmax[half].raise(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3])));
#pragma unroll
      for (int i = 0; i < 2; ++i)
        weights[i][half] = packPair(softmax[half].weight(own[2 * i]), softmax[half].weight(own[2 * i + 1]));
    }
#pragma unroll
    for (int j = 0; j < kPanels; ++j) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const auto word = [&](int key) {
          return i < 2 ? v[key][j].x : i < 4 ? v[key][j].y : i < 6 ? v[key][j].z : v[key][j].w;
        };
        const unsigned halves = i % 2 ? 0x7632 : 0x5410;
#pragma unroll
        for (int c = 0; c < 4; ++c) sums[j][i][c] *= decay[c / 2];
        mma(sums[j][i], {weights[0][0], weights[0][1], weights[1][0], weights[1][1]},
            __byte_perm(word(0), word(1), halves), __byte_perm(word(2), word(3), halves));
      }
    }
    if (hasNext) fetchValues();
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = softmax[half].total(), inverse = 1 / total;
    const int own = firstPacked + 8 * half + g;
    if (own >= packed) continue;
    const int64_t partial =
        int64_t{tiles.firstPartial[tile] + own / group} * task.heads + keyHead * group + own % group;
    if (t == 0) task.partials.logSumExps[partial] = softmax[half].largest + log2f(total);
#pragma unroll
    for (int j = 0; j < 2 * kPanels; ++j) {
      A::store(task.partials.outputs, partial * kSize + firstColumn + j / 2 * 64 + 16 * t + j % 2 * 8,
               valuesOf<A>([&](int i) { return sums[j / 2][i][2 * half + j % 2] * inverse; }));
    }
  }
}

/// The grid is one wave of blocks, whatever the plan. A block takes consecutive tiles of one key head, so the tiles of
/// one shared prefix find its keys in the cache.
template <int kSize>
__global__ void __launch_bounds__(kDecodeThreads, kSize > 128 ? 1 : DecodeTask::kWarpsPerMultiprocessor / kDecodeWarps)
    decode(const __grid_constant__ DecodeTask task) {
  const int count = *task.tiles.count, items = divideUp(count, kDecodeWarps) * task.keyHeads, blocks = gridDim.x;
  bool isFirst = true;
  for (int round = 0; round * blocks < items; ++round) {
    // The longest tiles come first, so going back and forth evens out the blocks' work.
    const int item = round * blocks + (round % 2 ? blocks - 1 - blockIdx.x : blockIdx.x);
    const int tile = item / task.keyHeads * kDecodeWarps + threadIdx.x / kWarp;
    if (tile >= count) continue;
#pragma unroll 1
    for (int column = 0; column < kSize; column += 128, isFirst = false)
      decodeTile<kSize>(task, tile, item % task.keyHeads, column, isFirst);
  }
}

/// A lane scores one key, and sums a few columns.
template <typename A>
__global__ void __launch_bounds__(kWarp) plainDecode(const PlainDecodeTask task) {
  constexpr int kColumnsPerLane = PlainDecodeTask::kMaxHeadSize / kWarp;
  waitForInputs();
  const int tile = blockIdx.x / task.heads, head = blockIdx.x % task.heads, lane = threadIdx.x;
  if (tile >= *task.tiles.count) return;
  const int keys = task.tiles.keys[tile], size = task.headSize, keyHead = head / (task.heads / task.keyHeads);
  const int32_t* pages = task.pages + task.tiles.firstPage[tile];
  const auto* q = A::at(task.q.data, task.tiles.firstQuery[tile] * task.q.tokenStride + head * task.q.headStride);
  const PoolLocation keyPool = locate(task.k), valuePool = locate(task.v);

  float largest = -INFINITY, total = 0, sums[kColumnsPerLane] = {};
  const auto forEachColumn = [&](auto use) {
#pragma unroll
    for (int own = 0; own < kColumnsPerLane; ++own) {
      if (own * kWarp + lane < size) use(sums[own], own * kWarp + lane);
    }
  };
  for (int first = 0; first < keys; first += kWarp) {
    const int key = first + lane;
    int slot = 0;
    float score = -INFINITY;
    if (key < keys) {
      slot = pages[key / task.pageSize] * task.pageSize + key % task.pageSize;
      const auto* k = A::at(keyPool.data, keyHead * keyPool.headStride + slot * task.k.slotStride);
      score = 0;
      for (int i = 0; i < size; i += A::kWidth) {
        const auto ofQuery = A::load(q, i), ofKey = A::load(k, i);
        for (int j = 0; j < A::kWidth; ++j) score += ofQuery[j] * ofKey[j];
      }
      score *= task.scale * kLog2e;
    }
    const float next = fmaxf(largest, reduceLanes<Max>(score)), decay = exp2f(largest - next),
                weight = exp2f(score - next);
    largest = next;
    total = total * decay + reduceLanes<Sum>(weight);
    for (float& sum : sums) sum *= decay;
    for (int other = 0; other < kWarp && first + other < keys; ++other) {
      const auto* v = A::at(valuePool.data,
                            keyHead * valuePool.headStride + __shfl_sync(kAllLanes, slot, other) * task.v.slotStride);
      const float share = __shfl_sync(kAllLanes, weight, other);
      forEachColumn([&](float& sum, int column) { sum += share * static_cast<float>(v[column]); });
    }
  }
  const int64_t partial = int64_t{task.tiles.firstPartial[tile]} * task.heads + head;
  forEachColumn([&](float sum, int column) { *A::at(task.partials.outputs, partial * size + column) = sum / total; });
  if (lane == 0) task.partials.logSumExps[partial] = largest + log2f(total);
}

constexpr int kMergeThreads = 128;

/// A thread has one access to each partial result of one query and head.
template <typename A>
__global__ void __launch_bounds__(kMergeThreads) merge(const MergeTask task) {
  constexpr int kInFlight = 8;
  const unsigned thread = blockIdx.x * kMergeThreads + threadIdx.x, perHead = task.headSize / A::kWidth;
  const int row = thread / perHead, column = thread % perHead * A::kWidth,
            query = min(row / task.heads, task.queries - 1);
  const int begin = task.starts[query], end = task.starts[query + 1];
  int rows[kInFlight];
  const auto fetchRows = [&](int first) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) rows[i] = first + i < end ? task.rows[first + i] : -1;
  };
  fetchRows(begin);
  waitForInputs();
  if (row >= task.queries * task.heads) return;

  float largest = -INFINITY, total = 0;
  typename A::Values sums = {};
  for (int first = begin; first < end; first += kInFlight) {
    float logSumExps[kInFlight];
    typename A::Values outputs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      // One that does not exist repeats the first, with no weight.
      const int64_t partial = int64_t{rows[i] < 0 ? rows[0] : rows[i]} * task.heads + row % task.heads;
      logSumExps[i] = task.partials.logSumExps[partial] - (rows[i] < 0 ? INFINITY : 0);
      outputs[i] = A::load(task.partials.outputs, partial * task.headSize + column);
    }
    fetchRows(first + kInFlight);
    float next = largest;
    for (const float logSumExp : logSumExps) next = fmaxf(next, logSumExp);
    const float decay = fastExp2(largest - next);
    largest = next, total *= decay;
    sums = valuesOf<A>([&](int j) { return sums[j] * decay; });
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = fastExp2(logSumExps[i] - largest);
      total += weight;
      sums = valuesOf<A>([&](int j) { return sums[j] + weight * outputs[i][j]; });
    }
  }
  const float inverse = 1 / total;
  A::store(task.output, int64_t{row} * task.headSize + column, valuesOf<A>([&](int j) { return sums[j] * inverse; }));
  if (column == 0) task.logSumExp[row] = (largest + log2f(total)) * kLn2;
}

}  // namespace

template <>
cudaError_t launch(const DecodeTask& task, const Queue& queue) {
  const int64_t blocks = std::min<int64_t>(divideUp(task.tiles.capacity, kDecodeWarps) * task.keyHeads,
                                           queue.multiprocessors * DecodeTask::kWarpsPerMultiprocessor / kDecodeWarps);
  const auto kernel = task.headSize == 64 ? decode<64> : task.headSize == 128 ? decode<128> : decode<256>;
  return run(kernel, {blocks, kDecodeThreads}, task, queue);
}

template <>
cudaError_t launch(const PlainDecodeTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    return run(plainDecode<decltype(access)>, {task.tiles.capacity * task.heads, kWarp}, task, queue);
  });
}

template <>
cudaError_t launch(const MergeTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    using A = decltype(access);
    const int64_t threads = int64_t{task.queries} * task.heads * task.headSize / A::kWidth;
    return run(merge<A>, {divideUp(threads, kMergeThreads), kMergeThreads}, task, queue);
  });
}

}  // namespace cohort::cuda
