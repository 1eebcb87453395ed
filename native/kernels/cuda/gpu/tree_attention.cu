// Flash attention over a prefix tree. A tile meets the keys of all its ancestors in one online softmax, so no results
// are merged. The backward pass has one kernel for the queries' gradient and one for that of the keys and values. That
// computes the scores twice, but needs no atomics, no zeroed buffers and no sum over a GQA group.
#include "native/kernels/cuda/gpu/tile_products.cuh"

namespace cohort::cuda {
namespace {

using A = Bfloat16x8;

/// One key head's view of a tensor, whose rows are packed queries, or keys if `group` is 1.
struct Rows {
  __nv_bfloat16* data;
  uint32_t tokenStride, headStride, group, reciprocal;

  __device__ Rows(const Heads& heads, int keyHead, int group = 1)
      : data(A::at(heads.data, int64_t{keyHead} * group * heads.headStride)),
        tokenStride(heads.tokenStride),
        headStride(heads.headStride),
        group(group),
        reciprocal(0x7fffffffu / group + 1) {}

  /// Exact while row × group is below 2³¹.
  __device__ uint32_t tokenOf(uint32_t row) const { return group == 1 ? row : __umulhi(2 * row, reciprocal); }
  __device__ __nv_bfloat16* at(uint32_t row) const {
    const uint32_t token = tokenOf(row);
    return data + uint64_t{token} * tokenStride + uint64_t{row - token * group} * headStride;
  }
};

/// A thread block, with its tile and its shared memory.
template <int kPanels>
struct TreeBlock {
  static constexpr int kTileBytes = kPanels * kPanelBytes;

  const TreeCall& call;
  const TreeTile tile;
  const int keyHead, group;
  char* const memory;

  __device__ TreeBlock(const TreeCall& call, char* memory)
      : call(call),
        tile(call.tiles[blockIdx.x / call.keyHeads]),
        keyHead(blockIdx.x % call.keyHeads),
        group(call.heads / call.keyHeads),
        memory(memory) {}

  __device__ Rows queryRows(const Heads& heads) const { return {heads, keyHead, group}; }
  __device__ Rows keyRows(const Heads& heads) const { return {heads, keyHead}; }
  /// The address of one of the tiles in shared memory.
  __device__ uint32_t slot(int index) const { return __cvta_generic_to_shared(memory) + index * kTileBytes; }

  /// Rows from `end` on are zeros.
  __device__ void load(int index, const Rows& rows, int first, int end) const {
    forEachTileRow([&](int row, int chunk) {
      const auto* source = rows.at(min(first + row, end - 1)) + 8 * chunk;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copyChunk(slot(index) + chunkOffset(row, chunk) + panel * kPanelBytes, source + 64 * panel, first + row < end);
      }
    });
  }

  /// Writes the tile's sums, times a factor for each of the thread's two rows. They pass through a slot that is free.
  __device__ void store(int index, const Panel (&panels)[kPanels], Floats<2> factors, const Rows& rows,
                        int first) const {
    char* staged = memory + index * kTileBytes;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 32 * kPanels; i += 2) {
      const int half = Panel::halfOf(i);
      const float* sums = panels[i / 32].sums + i % 32;
      *reinterpret_cast<uint32_t*>(staged + chunkOffset(Panel::row(half), i / 4) + threadIdx.x % 4 * 4) =
          packPair(sums[0] * factors[half], sums[1] * factors[half]);
    }
    __syncthreads();
    forEachTileRow([&](int row, int chunk) {
#pragma unroll
      for (int own = chunk; own - chunk < 8 * kPanels && row < tile.count; own += 8) {
        *reinterpret_cast<uint4*>(rows.at(first + row) + 8 * own) =
            *reinterpret_cast<const uint4*>(staged + chunkOffset(row, own));
      }
    });
  }

  /// Walks through the tile's ranges, 64 rows at a time, with two stages of shared memory. Both functions take the rest
  /// of the range and the stage.
  template <typename Load, typename Use>
  __device__ void forEachStep(Load load, Use use) const {
    int index = tile.firstRange;
    const auto nextRange = [&] { return index < tile.endRange ? call.ranges[index++] : TreeRange{}; };
    TreeRange range = nextRange(), following = nextRange();
    if (range.first < range.end) load(range, 0);
    for (int stage = 0; range.first < range.end; stage ^= 1) {
      TreeRange next{range.first + kTreeTile, range.end, range.diagonal};
      if (next.first >= next.end) next = following, following = nextRange();
      commitCopies(), waitForCopies<0>();
      if (next.first < next.end) load(next, stage ^ 1);
      use(range, stage);
      range = next;
    }
    commitCopies(), waitForCopies<0>();
  }

  /// For a tile of queries: loads keys and values into the slots from `index` on. `use` gets those two slots'
  /// addresses, and for each of the thread's rows how many of the keys it sees.
  template <typename Use>
  __device__ void forEachKeyTile(int index, Use use) const {
    const Rows keys = keyRows(call.k), values = keyRows(call.v);
    const int tokens[] = {(tile.first + Panel::row(0)) / group, (tile.first + Panel::row(1)) / group};
    forEachStep(
        [&](const TreeRange& range, int stage) {
          load(index + 2 * stage, keys, range.first, range.end);
          load(index + 2 * stage + 1, values, range.first, range.end);
        },
        [&](const TreeRange& range, int stage) {
          const auto seen = [&](int half) { return min(range.end, tokens[half] + range.diagonal + 1) - range.first; };
          use(slot(index + 2 * stage), slot(index + 2 * stage + 1), int2{seen(0), seen(1)});
        });
  }

  /// The index of a packed query's log-sum-exp.
  __device__ int64_t logSumExpAt(int row) const {
    return int64_t{row / group} * call.heads + keyHead * group + row % group;
  }
};

/// Scales the scores to base 2, and masks all but the first `seen` keys of each row.
__device__ void scaleAndMask(Panel& scores, float scale, int2 seen) {
  for (float& score : scores.sums) score *= scale * kLog2e;
  if (seen.x >= kTreeTile) return;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    if (Panel::columnOf(i) >= (Panel::halfOf(i) ? seen.y : seen.x)) scores.sums[i] = -INFINITY;
  }
}

extern __shared__ __align__(1024) char treeMemory[];

template <int kPanels>
__global__ void __launch_bounds__(kTileThreads, 2) treeForward(const __grid_constant__ TreeForwardTask task) {
  waitForInputs();
  const TreeBlock<kPanels> block(task, treeMemory);
  const TreeTile& tile = block.tile;
  block.load(0, block.queryRows(task.q), tile.first, tile.first + tile.count);
  OnlineSoftmax softmax[2];
  Panel output[kPanels];
  block.forEachKeyTile(1, [&](uint32_t keys, uint32_t values, int2 seen) {
    Panel scores;
    multiplyTransposed<kPanels>(scores, block.slot(0), keys);
    finish(scores);
    scaleAndMask(scores, task.scale, seen);
    float largest[] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < 32; ++i) largest[Panel::halfOf(i)] = fmaxf(largest[Panel::halfOf(i)], scores.sums[i]);
    const float decay[] = {softmax[0].raise(largest[0]), softmax[1].raise(largest[1])};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      scores.sums[i] = softmax[Panel::halfOf(i)].weight(scores.sums[i]);
      for (Panel& panel : output) panel.sums[i] *= decay[Panel::halfOf(i)];
    }
    addProduct(output, Operand(scores), values);
    finish(output);
  });
  Floats<2> factors;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = softmax[half].total();
    factors[half] = 1 / total;
    if (threadIdx.x % 4 != 0 || Panel::row(half) >= tile.count) continue;
    task.logSumExp[block.logSumExpAt(tile.first + Panel::row(half))] = (softmax[half].largest + log2f(total)) * kLn2;
  }
  block.store(0, output, factors, block.queryRows(task.output), tile.first);
}

__device__ float2* statisticsOf(const TreeBackwardCall& call, int keyHead) {
  return reinterpret_cast<float2*>(call.statistics) + int64_t{keyHead} * call.tokens * (call.heads / call.keyHeads);
}

template <int kPanels>
__global__ void __launch_bounds__(kTileThreads, 2)
    treeQueryGradient(const __grid_constant__ TreeQueryGradientTask task) {
  waitForInputs();
  const TreeBlock<kPanels> block(task, treeMemory);
  const TreeTile& tile = block.tile;
  const Rows gradOutput = block.queryRows(task.gradOutput), output = block.queryRows(task.output);
  block.load(0, block.queryRows(task.q), tile.first, tile.first + tile.count);
  block.load(1, gradOutput, tile.first, tile.first + tile.count);
  float2 statistics[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = tile.first + min(Panel::row(half), tile.count - 1);
    float dot = 0;
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i) {
      const auto own = A::load(output.at(row), 32 * i + threadIdx.x % 4 * 8),
                 grad = A::load(gradOutput.at(row), 32 * i + threadIdx.x % 4 * 8);
      for (int j = 0; j < A::kWidth; ++j) dot += own[j] * grad[j];
    }
    statistics[half] = {task.logSumExp[block.logSumExpAt(row)] * kLog2e, reduceLanes<Sum>(dot, 4)};
  }

  Panel gradQ[kPanels];
  block.forEachKeyTile(2, [&](uint32_t keys, uint32_t values, int2 seen) {
    Panel scores, gradWeights;
    multiplyTransposed<kPanels>(scores, block.slot(0), keys);
    multiplyTransposed<kPanels>(gradWeights, block.slot(1), values);
    finish<1>(scores);
    scaleAndMask(scores, task.scale, seen);
#pragma unroll
    for (int i = 0; i < 32; ++i) scores.sums[i] = fastExp2(scores.sums[i] - statistics[Panel::halfOf(i)].x);
    finish(gradWeights);
#pragma unroll
    for (int i = 0; i < 32; ++i) scores.sums[i] *= gradWeights.sums[i] - statistics[Panel::halfOf(i)].y;
    addProduct(gradQ, Operand(scores), keys);
    finish(gradQ);
  });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (threadIdx.x % 4 == 0 && Panel::row(half) < tile.count)
      statisticsOf(task, block.keyHead)[tile.first + Panel::row(half)] = statistics[half];
  }
  block.store(0, gradQ, {task.scale, task.scale}, block.queryRows(task.gradQ), tile.first);
}

constexpr int kStatisticsBytes = kTreeTile * sizeof(float2);

/// Its products are transposed: a row is a key, and a column is a query. A column past the range is all zeros, and so
/// adds nothing.
template <int kPanels>
__global__ void __launch_bounds__(kTileThreads, 2) treeKeyGradient(const __grid_constant__ TreeKeyGradientTask task) {
  waitForInputs();
  const TreeBlock<kPanels> block(task, treeMemory);
  const TreeTile& tile = block.tile;
  const Rows queries = block.queryRows(task.q), gradOutput = block.queryRows(task.gradOutput);
  block.load(0, block.keyRows(task.k), tile.first, tile.first + tile.count);
  block.load(1, block.keyRows(task.v), tile.first, tile.first + tile.count);
  const auto load = [&](const TreeRange& range, int stage) {
    block.load(2 + 2 * stage, queries, range.first, range.end);
    block.load(3 + 2 * stage, gradOutput, range.first, range.end);
    if (threadIdx.x >= kTreeTile) return;
    const int row = range.first + threadIdx.x;
    copyPair(block.slot(6) + stage * kStatisticsBytes + threadIdx.x * sizeof(float2),
             statisticsOf(task, block.keyHead) + min(row, range.end - 1), row < range.end);
  };
  Panel gradK[kPanels], gradV[kPanels];
  block.forEachStep(load, [&](const TreeRange& range, int stage) {
    const uint32_t q = block.slot(2 + 2 * stage), grad = block.slot(3 + 2 * stage);
    const auto* statistics =
        reinterpret_cast<const float2*>(treeMemory + 6 * block.kTileBytes + stage * kStatisticsBytes);
    Panel weights, gradScores;
    multiplyTransposed<kPanels>(weights, block.slot(0), q);
    multiplyTransposed<kPanels>(gradScores, block.slot(1), grad);
    const auto hidden = [&](int half) {
      return max(tile.first + Panel::row(half) - range.diagonal, 0) * block.group - range.first;
    };
    const int firstSeeing[] = {hidden(0), hidden(1)};
    finish<1>(weights);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float weight = fastExp2(weights.sums[i] * (task.scale * kLog2e) - statistics[Panel::columnOf(i)].x);
      weights.sums[i] = Panel::columnOf(i) >= firstSeeing[Panel::halfOf(i)] ? weight : 0;
    }
    finish(gradScores);
#pragma unroll
    for (int i = 0; i < 32; ++i)
      gradScores.sums[i] = weights.sums[i] * (gradScores.sums[i] - statistics[Panel::columnOf(i)].y);
    const Operand ofValues(weights), ofKeys(gradScores);
    addProduct(gradV, ofValues, grad);
    addProduct(gradK, ofKeys, q);
    finish(gradV);
    finish(gradK);
  });
  const bool isWhole = tile.partial < 0;
  const int first = isWhole ? tile.first : tile.partial * kTreeTile;
  block.store(0, gradK, {task.scale, task.scale}, isWhole ? block.keyRows(task.gradK) : block.keyRows(task.partials),
              first);
  block.store(1, gradV, {1, 1},
              isWhole ? block.keyRows(task.gradV) : Rows(task.partials, task.keyHeads + block.keyHead), first);
}

/// A block has one key.
__global__ void treeSum(const __grid_constant__ TreeSumTask task) {
  waitForInputs();
  const TreeTile tile = task.tiles[blockIdx.x / kTreeTile];
  const int key = blockIdx.x % kTreeTile;
  if (key >= tile.count) return;
  for (int i = threadIdx.x * A::kWidth; i < 2 * task.keyHeads * task.headSize; i += blockDim.x * A::kWidth) {
    const int head = i / task.headSize, column = i % task.headSize;
    A::Values sums = {};
    for (int partial = tile.firstRange; partial < tile.endRange; ++partial) {
      const auto part = A::load(Rows(task.partials, head).at(partial * kTreeTile + key), column);
      sums = valuesOf<A>([&](int j) { return sums[j] + part[j]; });
    }
    A::store(Rows(head < task.keyHeads ? task.gradK : task.gradV, head % task.keyHeads).at(tile.first + key), column,
             sums);
  }
}

/// A block for each tile and key head. At most 97 KiB of shared memory, which every GPU from sm_80 has.
Grid gridFor(const TreeCall& call, int slots, int moreBytes = 0) {
  return {call.tileCount * call.keyHeads, kTileThreads,
          static_cast<size_t>(slots * call.headSize / 64 * kPanelBytes + moreBytes)};
}

}  // namespace

template <>
cudaError_t launch(const TreeForwardTask& task, const Queue& queue) {
  return run(task.headSize == 64 ? treeForward<1> : treeForward<2>, gridFor(task, 5), task, queue);
}

template <>
cudaError_t launch(const TreeQueryGradientTask& task, const Queue& queue) {
  return run(task.headSize == 64 ? treeQueryGradient<1> : treeQueryGradient<2>, gridFor(task, 6), task, queue);
}

template <>
cudaError_t launch(const TreeKeyGradientTask& task, const Queue& queue) {
  return run(task.headSize == 64 ? treeKeyGradient<1> : treeKeyGradient<2>, gridFor(task, 6, 2 * kStatisticsBytes),
             task, queue);
}

template <>
cudaError_t launch(const TreeSumTask& task, const Queue& queue) {
  return run(treeSum, {task.tileCount * kTreeTile, threadsFor(2 * task.keyHeads * task.headSize / A::kWidth)}, task,
             queue);
}

}  // namespace cohort::cuda
