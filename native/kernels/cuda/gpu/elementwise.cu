// SwiGLU, gates, the sum over experts, dropout and AdamW, with one access to each tensor for each thread.
#include "native/kernels/cuda/gpu/device.cuh"

namespace cohort::cuda {
namespace {

constexpr int kThreads = 256;

struct Place {
  int64_t row;
  int column;
};

/// Consecutive blocks lie along a row, so that memory is read in order.
template <typename A>
__device__ Place placeIn(int width) {
  const unsigned perBlock = blockDim.x * A::kWidth, perRow = (width + perBlock - 1) / perBlock;
  return {blockIdx.x / perRow, static_cast<int>(blockIdx.x % perRow * perBlock + threadIdx.x * A::kWidth)};
}

template <typename A>
Grid gridFor(int64_t rows, int width) {
  const unsigned threads = threadsFor(width / A::kWidth, kThreads);
  return {rows * divideUp(width, threads * A::kWidth), threads};
}

template <typename A>
__global__ void swiglu(const SwigluTask task) {
  const Place place = placeIn<A>(task.width);
  waitForInputs();
  if (place.column >= task.width) return;
  const int64_t in = 2 * place.row * task.width + place.column;
  const auto gate = A::load(task.gateUp, in), up = A::load(task.gateUp, in + task.width);
  A::store(task.output, place.row * task.width + place.column,
           valuesOf<A>([&](int j) { return gate[j] * sigmoid(gate[j]) * up[j]; }));
}

template <typename A>
__global__ void swigluBackward(const SwigluBackwardTask task) {
  const Place place = placeIn<A>(task.width);
  waitForInputs();
  if (place.column >= task.width) return;
  const int64_t in = 2 * place.row * task.width + place.column;
  const auto gate = A::load(task.gateUp, in), up = A::load(task.gateUp, in + task.width);
  const auto grad = A::load(task.gradOutput, place.row * task.width + place.column);
  const auto open = valuesOf<A>([&](int j) { return sigmoid(gate[j]); });
  A::store(task.gradGateUp, in,
           valuesOf<A>([&](int j) { return grad[j] * up[j] * open[j] * (1 + gate[j] * (1 - open[j])); }));
  A::store(task.gradGateUp, in + task.width, valuesOf<A>([&](int j) { return grad[j] * gate[j] * open[j]; }));
}

template <typename A>
__global__ void gate(const GateTask task) {
  const int width = task.heads * task.size;
  const Place place = placeIn<A>(width);
  waitForInputs();
  if (place.column >= width) return;
  const int64_t own = place.row * width + place.column;
  const int64_t at =
      place.row * task.gates.tokenStride + place.column / task.size * task.gates.headStride + place.column % task.size;
  const bool isSilu = task.kind == GateKind::Silu;
  const auto x = A::load(task.x, own), logit = A::load(task.gates.data, at);
  const auto open = valuesOf<A>([&](int j) { return sigmoid(logit[j]); });
  const auto factor = task.gradOutput ? A::load(task.gradOutput, own) : x;
  A::store(task.output, own, valuesOf<A>([&](int j) { return factor[j] * open[j] * (isSilu ? logit[j] : 1); }));
  if (!task.gradOutput) return;
  A::store(task.gradGates, at, valuesOf<A>([&](int j) {
             return factor[j] * x[j] * open[j] * (isSilu ? 1 + logit[j] * (1 - open[j]) : 1 - open[j]);
           }));
}

template <typename A>
__global__ void combineExperts(const CombineTask task) {
  const Place place = placeIn<A>(task.width);
  waitForInputs();
  if (place.column >= task.width) return;
  const int64_t own = place.row * task.width + place.column;
  auto sum = task.residual ? A::load(task.residual, own) : typename A::Values{};
#pragma unroll 4
  for (int64_t pair = place.row * task.perToken; pair < (place.row + 1) * task.perToken; ++pair) {
    const auto x = A::load(task.x, task.rows[pair] * task.width + place.column);
    const float weight = task.weights ? task.weights[pair] : 1;
    sum = valuesOf<A>([&](int j) { return sum[j] + weight * x[j]; });
  }
  A::store(task.output, own, sum);
}

template <typename A>
__global__ void dropout(const DropoutTask task) {
  const Place place = placeIn<A>(task.width);
  waitForInputs();
  if (place.column >= task.width) return;
  const int64_t i = place.row * task.width + place.column;
  const uint32_t key = task.keys[place.row];
  const auto x = A::load(task.x, i);
  A::store(task.output, i, valuesOf<A>([&](int j) {
             return mixBits(mixBits(key ^ (place.column + j)) ^ task.salt) >= task.keepThreshold ? x[j] * task.scale
                                                                                                 : 0;
           }));
}

template <typename A>
__global__ void adamw(const AdamwTask task) {
  waitForInputs();
  const int64_t i = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * A::kWidth;
  if (i >= task.count) return;
  const auto gradient = A::load(task.gradient, i);
  auto weights = A::load(task.weights, i), first = A::load(task.firstMoment, i), second = A::load(task.secondMoment, i);
  for (int j = 0; j < A::kWidth; ++j) {
    const float scaled = gradient[j] * task.gradientScale;
    first[j] += task.oneMinusBeta1 * (scaled - first[j]);
    second[j] = task.beta2 * second[j] + task.oneMinusBeta2 * scaled * scaled;
    weights[j] = weights[j] * task.decay -
                 task.stepSize * (first[j] / (sqrtf(second[j]) * task.inverseRootCorrection + task.epsilon));
  }
  A::store(task.weights, i, weights);
  A::store(task.firstMoment, i, first);
  A::store(task.secondMoment, i, second);
  A::store(task.gradient, i, {});
}

}  // namespace

template <>
cudaError_t launch(const SwigluTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    return run(swiglu<decltype(access)>, gridFor<decltype(access)>(task.rows, task.width), task, queue);
  });
}

template <>
cudaError_t launch(const SwigluBackwardTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    return run(swigluBackward<decltype(access)>, gridFor<decltype(access)>(task.rows, task.width), task, queue);
  });
}

template <>
cudaError_t launch(const GateTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    return run(gate<decltype(access)>, gridFor<decltype(access)>(task.tokens, task.heads * task.size), task, queue);
  });
}

template <>
cudaError_t launch(const CombineTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    return run(combineExperts<decltype(access)>, gridFor<decltype(access)>(task.tokens, task.width), task, queue);
  });
}

template <>
cudaError_t launch(const DropoutTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    return run(dropout<decltype(access)>, gridFor<decltype(access)>(task.rows, task.width), task, queue);
  });
}

template <>
cudaError_t launch(const AdamwTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    using A = Access<false, std::min(decltype(access)::kWidth, 4)>;
    return run(adamw<A>, {divideUp(task.count, kThreads * A::kWidth), kThreads}, task, queue);
  });
}

}  // namespace cohort::cuda
