// The delta rule and its backward pass, a token at a time, with the state in registers. See `Sweep`.
#include "native/kernels/cuda/gpu/device.cuh"

namespace cohort::cuda {
namespace {

/// A lane holds 4 columns of every eighth group of 4 rows, so a warp has 16 whole columns and sums them by shuffles.
constexpr int kRowLanes = 8, kWarpColumns = 16, kThreads = 128, kColumns = kThreads / kWarp * kWarpColumns;
/// The tokens whose operands are in shared memory at once.
constexpr int kStaged = 8;

using Four = Access<false, 4>;

/// A block has up to `kColumns` columns of one head's state in one run. `kGroups` groups of 32 rows cover the state.
template <typename A, bool kReverse, int kGroups>
__global__ void __launch_bounds__(kThreads, 3) sweepState(const __grid_constant__ SweepTask task) {
  constexpr int kSize = 4 * kRowLanes * kGroups;
  __shared__ __align__(16) float inner[3][kStaged][kSize], outer[2][kStaged][kColumns];
  __shared__ float betas[kStaged], decays[kStaged];
  waitForInputs();
  const StateRun& run = task.runs[blockIdx.x / task.heads];
  const int head = blockIdx.x % task.heads, rowLane = threadIdx.x % kRowLanes;
  const int inBlock = threadIdx.x / kRowLanes * 4, firstColumn = blockIdx.y * kColumns, column = firstColumn + inBlock;

  Floats<4> x[kGroups][4] = {};
  const auto forEachRow = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) visit(x[i / 4][i % 4], i / 4 * 4 * kRowLanes + 4 * rowLane + i % 4);
  };
  const auto forEachStored = [&](int slot, auto visit) {
    float* const states = task.location ? static_cast<float*>(task.location->data) : task.states;
    float* first = states + (int64_t{slot} * task.heads + head) * task.innerSize * task.outerSize + column;
    forEachRow([&](Floats<4>& own, int row) {
      if (row < task.innerSize && column < task.outerSize) visit(own, first + row * task.outerSize);
    });
  };
  for (int source = 0; source < run.sources; ++source) {
    forEachStored(run.from + source, [&](Floats<4>& own, const float* stored) {
      const Floats<4> values = Four::load(stored);
      own = valuesOf<Four>([&](int j) { return own[j] + values[j]; });
    });
  }

  for (int done = 0; done < run.length; done += kStaged) {
    const int count = min(kStaged, run.length - done);
    const auto tokenAt = [&](int step) -> int64_t {
      return run.start + (kReverse ? run.length - 1 - done - step : done + step);
    };
    const auto stage = [&](const SweepOperand& from, int size, int first, float* to, int width) {
      const int accesses = width / A::kWidth;
      for (int i = threadIdx.x; i < count * accesses; i += blockDim.x) {
        const int own = first + i % accesses * A::kWidth;
        const auto values =
            own < size
                ? A::load(from.data, tokenAt(i / accesses) * from.tokenStride + head / from.sharedBy * size + own)
                : typename A::Values{};
        FloatsLike<A>::store(to, i * A::kWidth, values);
      }
    };
    if (done > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < 3; ++i) stage(task.inner[i], task.innerSize, 0, inner[i][0], kSize);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (task.outer[i].data) stage(task.outer[i], task.outerSize, firstColumn, outer[i][0], kColumns);
    }
    if (threadIdx.x < count) {
      betas[threadIdx.x] = task.beta[tokenAt(threadIdx.x) * task.heads + head];
      decays[threadIdx.x] = expf(task.logDecay[tokenAt(threadIdx.x) * task.heads + head]);
    }
    __syncthreads();

#pragma unroll 1
    for (int step = 0; step < count; ++step) {
      const float beta = betas[step], decay = decays[step];
      // Calls `visit(row of the state, that row's element of an inner operand)`.
      const auto with = [&](int which, auto visit) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const Floats<4> values = Four::load(inner[which][step], 4 * (group * kRowLanes + rowLane));
#pragma unroll
          for (int i = 0; i < 4; ++i) visit(x[group][i], values[i]);
        }
      };
      const auto update = [&](int which, const Floats<4>& added, float kept) {
        with(which, [&](Floats<4>& own, float factor) {
          own = valuesOf<Four>([&](int j) { return own[j] * kept + factor * added[j]; });
        });
      };
      const auto read = [&](int which, float scale) {
        Floats<4> sums = {};
        with(which, [&](const Floats<4>& own, float factor) {
          sums = valuesOf<Four>([&](int j) { return sums[j] + own[j] * factor; });
        });
        return valuesOf<Four>([&](int j) { return scale * reduceLanes<Sum>(sums[j], kRowLanes); });
      };
      const auto write = [&](int which, const Floats<4>& values) {
        if (!task.outputs[which] || rowLane >= 4 || column >= task.outerSize) return;
        const int64_t place = tokenAt(step) * task.outputStride + head * task.outerSize + column + rowLane;
        const float value = rowLane == 0 ? values[0] : rowLane == 1 ? values[1] : rowLane == 2 ? values[2] : values[3];
        task.solves ? Access<A::kIsBfloat16, 1>::store(task.outputs[which], place, {value})
                    : Access<false, 1>::store(task.outputs[which], place, {value});
      };

      const Floats<4> given = Four::load(outer[0][step], inBlock);
      if constexpr (kReverse) {
        update(0, given, 1);
        const Floats<4> result = read(1, beta);
        write(0, result);
        const Floats<4> removed = task.solves ? valuesOf<Four>([&](int j) { return A::rounded(result[j]); })
                                              : Four::load(outer[1][step], inBlock);
        update(2, valuesOf<Four>([&](int j) { return -decay * removed[j]; }), decay);
      } else {
        const Floats<4> held = read(0, decay);
        const Floats<4> residual = valuesOf<Four>([&](int j) { return given[j] - (task.solves ? held[j] : 0); });
        write(0, valuesOf<Four>([&](int j) { return task.solves ? residual[j] : held[j]; }));
        update(1, valuesOf<Four>([&](int j) { return beta * residual[j]; }), decay);
        write(1, read(2, 1));
      }
    }
  }
  if (run.to >= 0) forEachStored(run.to, [&](const Floats<4>& own, float* stored) { Four::store(stored, 0, own); });
}

/// Some lanes have one key head of one token, and go through its value heads.
template <typename A>
__global__ void __launch_bounds__(kThreads) sumSweeps(const SweepSumsTask task) {
  waitForInputs();
  const DeltaNetSizes sizes = task.sizes;
  const int lanes = lanesPerHead<A>(sizes), column = threadIdx.x % lanes * A::kWidth,
            shared = sizes.valueHeads / sizes.keyHeads;
  const unsigned group = blockIdx.x * (kThreads / lanes) + threadIdx.x / lanes;
  const int64_t token = group / sizes.keyHeads, keys = sizes.keyHeads * sizes.keySize;
  const int keyHead = group % sizes.keyHeads;
  const bool exists = token < task.tokens, inKey = exists && column < sizes.keySize,
             inValue = exists && column < sizes.valueSize;
  const int64_t row = token * (2 * keys + sizes.valueHeads * sizes.valueSize),
                query = row + keyHead * sizes.keySize + column;
  typename A::Values gradQ = {}, gradK = {};
  for (int head = keyHead * shared; head < (keyHead + 1) * shared; ++head) {
    const int64_t own = token * sizes.valueHeads + head;
    float term = 0, along = 0;
    if (inKey) {
      const auto of = [&](const float* values) { return FloatsLike<A>::load(values, own * sizes.keySize + column); };
      const auto q = A::load(task.qkv, query), k = A::load(task.qkv, query + keys);
      const auto ofQuery = of(task.ofQuery), ofWrite = of(task.ofWrite), ofRead = of(task.ofRead);
      for (int j = 0; j < A::kWidth; ++j) {
        term += q[j] * ofQuery[j] - k[j] * (ofWrite[j] + ofRead[j]);
        gradQ[j] += ofQuery[j], gradK[j] += ofWrite[j] - ofRead[j];
      }
    }
    if (inValue) {
      const auto gradV = A::load(task.gradQkv, row + 2 * keys + head * sizes.valueSize + column);
      const auto residual = A::load(task.residual, own * sizes.valueSize + column);
      for (int j = 0; j < A::kWidth; ++j) along += gradV[j] * residual[j];
    }
    term = reduceLanes<Sum>(term, lanes), along = reduceLanes<Sum>(along, lanes);
    if (exists && column == 0)
      task.decayTerms[int64_t{head} * task.tokens + token] = term, task.gradLogBeta[own] = along;
  }
  if (inKey) A::store(task.gradQkv, query, gradQ), A::store(task.gradQkv, query + keys, gradK);
}

template <typename A, bool kReverse>
auto sweepFor(int innerSize) {
  return innerSize <= 4 * kRowLanes ? sweepState<A, kReverse, 1>
                                    : sweepState<A, kReverse, Sweep::kMaxSize / (4 * kRowLanes)>;
}

}  // namespace

template <>
cudaError_t launch(const SweepTask& task, const Queue& queue) {
  const Grid grid{dim3(task.runCount * task.heads, divideUp(task.outerSize, kColumns)),
                  threadsFor(task.outerSize * kWarp / kWarpColumns, kThreads)};
  return withWideAccess(task.bfloat16, [&](auto access) {
    using A = decltype(access);
    return run(task.isReverse ? sweepFor<A, true>(task.innerSize) : sweepFor<A, false>(task.innerSize), grid, task,
               queue);
  });
}

template <>
cudaError_t launch(const SweepSumsTask& task, const Queue& queue) {
  return withWideAccess(task.bfloat16, [&](auto access) {
    using A = decltype(access);
    const int64_t threads = int64_t{task.tokens} * task.sizes.keyHeads * lanesPerHead<A>(task.sizes);
    return run(sumSweeps<A>, {divideUp(threads, kThreads), kThreads}, task, queue);
  });
}

}  // namespace cohort::cuda
