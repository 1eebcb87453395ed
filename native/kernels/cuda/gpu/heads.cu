// Everything between the QKV projection and attention, in one kernel: QK-norm, RoPE and the store into the KV cache.
#include "native/kernels/cuda/gpu/device.cuh"

namespace cohort::cuda {
namespace {

constexpr int kThreads = HeadArguments::kThreads;

/// The lanes for one head, as a power of two.
template <typename A>
__host__ __device__ int lanesFor(const HeadArguments& task) {
  return lanesOver<A>(task.size / 2);
}

/// Where a lane's two accesses lie in a head. Within the channels that RoPE turns, they are the ones that it pairs.
__device__ int channelOf(const HeadArguments& task, int column, int half) {
  return column + (column < task.turned ? half * task.turned : half ? task.size / 2 : task.turned);
}

/// A lane's part of one head.
template <typename A>
struct Halves {
  typename A::Values halves[2] = {};

  template <typename Term>
  __device__ static Halves of(Term term) {
    return {{valuesOf<A>([&](int j) { return term(0, j); }), valuesOf<A>([&](int j) { return term(1, j); })}};
  }
  __device__ float operator()(int half, int j) const { return halves[half][j]; }
};

/// One lane of the group that works on a head. An idle lane holds zeros, and takes part only in shuffles.
template <typename A>
struct Lane {
  const HeadArguments& task;
  int lanes, token, head, column;
  bool isIdle;

  /// Groups count over the tokens, with `heads` for each.
  __device__ Lane(const HeadArguments& task, unsigned group, unsigned heads)
      : task(task),
        lanes(lanesFor<A>(task)),
        token(group / heads),
        head(group % heads),
        column(threadIdx.x % lanes * A::kWidth),
        isIdle(token >= task.tokens || 2 * column >= task.size) {}

  __device__ void advance(int tokens) { isIdle |= (token += tokens) >= task.tokens; }
  __device__ int channel(int half) const { return channelOf(task, column, half); }
  __device__ bool isQuery() const { return head < task.queryHeads; }
  __device__ const void* weight() const { return isQuery() ? task.queryNorm : task.keyNorm; }
  __device__ void* own() const {
    const int gates = task.hasGates * task.queryHeads, place = head + min(head, gates);
    return A::at(task.heads, (int64_t{token} * (gates + task.queryHeads + 2 * task.keyHeads) + place) * task.size);
  }
  __device__ void* unnormed() const {
    return isQuery() ? A::at(task.unnormedQueries, (int64_t{token} * task.queryHeads + head) * task.size)
                     : A::at(task.unnormedKeys, (int64_t{token} * task.keyHeads + head - task.queryHeads) * task.size);
  }

  __device__ Halves<A> load(const void* head) const {
    if (isIdle) return {};
    return {{A::load(head, channel(0)), A::load(head, channel(1))}};
  }
  __device__ void prefetchHalves(const void* head) const {
    if (!isIdle) prefetch(A::at(head, channel(0))), prefetch(A::at(head, channel(1)));
  }
  __device__ void store(void* head, const Halves<A>& x) const {
    if (isIdle) return;
    A::store(head, channel(0), x.halves[0]);
    A::store(head, channel(1), x.halves[1]);
  }

  /// The mean of `term` over the head.
  template <typename Term>
  __device__ float mean(Term term) const {
    float sum = 0;
    for (int j = 0; j < A::kWidth; ++j) sum += term(0, j) + term(1, j);
    return __fdividef(reduceLanes<Sum>(sum, lanes), task.size);
  }
  __device__ float inverseRms(const Halves<A>& x) const {
    return rsqrtf(mean([&](int half, int j) { return x(half, j) * x(half, j); }) + task.epsilon);
  }

  /// `direction` is 1 in the forward pass, and -1 in the backward pass.
  __device__ Halves<A> rotated(const Halves<A>& x, float direction) const {
    if (column >= task.turned || isIdle) return x;
    const int64_t angle = int64_t{token} * task.turned + column;
    const auto cos = FloatsLike<A>::load(task.cos, angle), sin = FloatsLike<A>::load(task.sin, angle);
    return Halves<A>::of([&](int half, int j) {
      return x(half, j) * cos[j] + x(1 - half, j) * sin[j] * (half ? direction : -direction);
    });
  }
};

template <typename A>
__device__ unsigned groupInBlock(const HeadArguments& task) {
  return threadIdx.x / lanesFor<A>(task);
}

__host__ __device__ int headsOf(const HeadsTask& task) {
  return task.queryHeads + (task.slots ? 2 : 1) * task.keyHeads;
}

template <typename A>
__global__ void __launch_bounds__(kThreads) transformHeads(const HeadsTask task) {
  const Lane<A> lane(task, blockIdx.x * (kThreads / lanesFor<A>(task)) + groupInBlock<A>(task), headsOf(task));
  const int cachedHead = lane.head - task.queryHeads;
  const bool isValue = cachedHead >= task.keyHeads;
  const Halves<A> w = task.queryNorm ? lane.load(lane.weight()) : Halves<A>();
  waitForInputs();
  const Halves<A> input = lane.load(lane.own());
  Halves<A> x = input;
  if (task.queryNorm) {
    const float scale = lane.inverseRms(input);
    if (task.unnormedQueries && !isValue) lane.store(lane.unnormed(), input);
    x = Halves<A>::of([&](int half, int j) {
      return A::rounded(timesNormWeight<A>(input(half, j) * scale, w(half, j), task.isZeroCentred));
    });
  }
  x = isValue ? input : lane.rotated(x, 1);
  if (!isValue) lane.store(lane.own(), x);
  if (!task.slots || lane.isQuery() || lane.isIdle) return;
  const PoolLocation pool = isValue ? locate(task.values) : locate(task.keys);
  lane.store(
      A::at(pool.data, cachedHead % task.keyHeads * pool.headStride + task.slots[lane.token] * task.keys.slotStride),
      x);
}

/// The groups of all blocks are a multiple of the heads, so a group has the same head in every token that it takes.
template <typename A>
__global__ void __launch_bounds__(kThreads) transformHeadsBackward(const HeadsBackwardTask task) {
  __shared__ float ofGroups[kThreads * 2 * A::kWidth];
  waitForInputs();
  const unsigned heads = task.queryHeads + task.keyHeads, groups = kThreads / lanesFor<A>(task);
  Halves<A> gradWeight;
  Lane<A> lane(task, blockIdx.x * groups + groupInBlock<A>(task), heads);
  const Halves<A> stored = task.queryNorm ? lane.load(lane.weight()) : Halves<A>();
  const Halves<A> w = Halves<A>::of([&](int half, int j) { return stored(half, j) + task.isZeroCentred; });
  const int step = gridDim.x * groups / heads;
  for (int first = blockIdx.x * groups / heads; first < task.tokens; first += step, lane.advance(step)) {
    // There are too few threads to keep memory busy with one token each.
    Lane<A> next = lane;
    next.advance(step);
    next.prefetchHalves(next.own());
    if (task.queryNorm) next.prefetchHalves(next.unnormed());
    const Halves<A> x = task.queryNorm ? lane.load(lane.unnormed()) : Halves<A>();
    const Halves<A> grad = lane.rotated(lane.load(lane.own()), -1);
    if (!task.queryNorm) {
      lane.store(lane.own(), grad);
      continue;
    }
    // With an epsilon of 0, an idle lane's would be infinite.
    const float inverse = lane.inverseRms(x), scale = lane.isIdle ? 0 : inverse;
    const float along = scale * lane.mean([&](int half, int j) { return grad(half, j) * w(half, j) * x(half, j); });
    lane.store(lane.own(), Halves<A>::of([&](int half, int j) {
                 return (grad(half, j) * w(half, j) - x(half, j) * scale * along) * scale;
               }));
    gradWeight =
        Halves<A>::of([&](int half, int j) { return gradWeight(half, j) + grad(half, j) * x(half, j) * scale; });
  }
  if (!task.queryNorm) return;

  const int column = threadIdx.x % lanesFor<A>(task) * A::kWidth;
  for (int j = 0; j < A::kWidth && 2 * column < task.size; ++j) {
    for (int half = 0; half < 2; ++half)
      ofGroups[groupInBlock<A>(task) * task.size + channelOf(task, column, half) + j] = gradWeight(half, j);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * task.size; i += kThreads) {
    const int ofKeys = i / task.size;
    float sum = 0;
    for (unsigned group = 0; group < groups; ++group) {
      const int head = (blockIdx.x * groups + group) % heads;
      if ((head >= task.queryHeads) == ofKeys) sum += ofGroups[group * task.size + i % task.size];
    }
    task.partialSums[(ofKeys * gridDim.x + blockIdx.x) * task.size + i % task.size] = sum;
  }
}

}  // namespace

template <>
cudaError_t launch(const HeadsTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    using A = decltype(access);
    const int64_t threads = int64_t{task.tokens} * headsOf(task) * lanesFor<A>(task);
    return run(transformHeads<A>, {divideUp(threads, kThreads), kThreads}, task, queue);
  });
}

template <>
cudaError_t launch(const HeadsBackwardTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    return run(transformHeadsBackward<decltype(access)>, {task.parts, kThreads}, task, queue);
  });
}

}  // namespace cohort::cuda
