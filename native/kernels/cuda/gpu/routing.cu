// Picks each token's experts, and sorts the tokens by expert, with no help from the host.
#include "native/kernels/cuda/gpu/device.cuh"

namespace cohort::cuda {
namespace {

constexpr int kRouteThreads = 128, kGroupThreads = 256;

/// A warp has a token.
template <typename One>
__global__ void __launch_bounds__(kRouteThreads) route(const RouteTask task) {
  waitForInputs();
  const int64_t token = (int64_t{blockIdx.x} * kRouteThreads + threadIdx.x) / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (token >= task.tokens) return;
  int32_t* routes = task.routes + token * task.perToken;
  const auto logitOf = [&](int expert) { return One::load(task.logits, token * task.experts + expert)[0]; };
  const bool isOpen = routes[0] < 0;
  __syncwarp();
  // Each round finds the best of those that rank after the last. A NaN ranks last, so the routes are always experts.
  float last = INFINITY;
  for (int choice = 0, previous = -1; isOpen && choice < task.perToken; ++choice) {
    float best = -INFINITY;
    int index = task.experts;
    for (int expert = lane; expert < task.experts; expert += kWarp) {
      const float logit = fmaxf(logitOf(expert), -INFINITY);
      const bool isLeft = logit < last || (logit == last && expert > previous);
      if (isLeft && (logit > best || index == task.experts)) best = logit, index = expert;
    }
    last = reduceLanes<Max>(best);
    previous = -reduceLanes<Max>(best == last ? -index : -task.experts);
    if (lane == 0) routes[choice] = previous;
  }
  __syncwarp();

  const int size = task.renormalizes ? task.perToken : task.experts;
  const auto competitor = [&](int i) { return logitOf(task.renormalizes ? routes[i] : i); };
  float largest = -INFINITY, total = 0;
  for (int i = lane; i < size; i += kWarp) largest = fmaxf(largest, competitor(i));
  largest = reduceLanes<Max>(largest);
  for (int i = lane; i < size; i += kWarp) total += expf(competitor(i) - largest);
  total = reduceLanes<Sum>(total);
  for (int i = lane; i < task.perToken; i += kWarp)
    task.weights[token * task.perToken + i] = expf(logitOf(routes[i]) - largest) / total;
}

__device__ int sumOfLanes(int value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

/// A block has an expert, and each of its warps a range of the pairs. The sort is stable, so results are reproducible.
__global__ void __launch_bounds__(kGroupThreads) groupByExpert(const GroupTask task) {
  __shared__ int earlierOf[kGroupThreads / kWarp], ownOf[kGroupThreads / kWarp];
  waitForInputs();
  const int expert = blockIdx.x, warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int length = (task.count + warps - 1) / warps, begin = warp * length, end = min(begin + length, task.count);
  int earlier = 0, own = 0;
#pragma unroll 4
  for (int pair = begin + lane; pair < end; pair += kWarp)
    earlier += task.routes[pair] < expert, own += task.routes[pair] == expert;
  earlier = sumOfLanes(earlier), own = sumOfLanes(own);
  if (lane == 0) earlierOf[warp] = earlier, ownOf[warp] = own;
  __syncthreads();
  int row = 0;
  for (int other = 0; other < warps; ++other) row += earlierOf[other] + (other < warp ? ownOf[other] : 0);
  if (warp == warps - 1 && lane == 0) task.ends[expert] = row + own;
  for (int first = begin; own > 0 && first < end; first += kWarp) {
    const int pair = first + lane;
    const unsigned matches = __ballot_sync(kAllLanes, pair < end && task.routes[pair] == expert);
    if (matches >> lane & 1) {
      const int place = row + __popc(matches & ((1u << lane) - 1));
      task.rows[pair] = place, task.pairs[place] = pair, task.tokens[place] = pair / task.perToken;
    }
    row += __popc(matches);
  }
}

}  // namespace

template <>
cudaError_t launch(const RouteTask& task, const Queue& queue) {
  const Grid grid{divideUp(task.tokens, kRouteThreads / kWarp), kRouteThreads};
  return run(task.bfloat16 ? route<Access<true, 1>> : route<Access<false, 1>>, grid, task, queue);
}

template <>
cudaError_t launch(const GroupTask& task, const Queue& queue) {
  return run(groupByExpert, {task.experts, threadsFor(task.count / 4, kGroupThreads)}, task, queue);
}

}  // namespace cohort::cuda
