// Log-probs and their gradient, with one thread block for each row of logits.
#include "native/kernels/cuda/gpu/softmax.cuh"

namespace cohort::cuda {
namespace {

constexpr int kThreads = 512;

template <typename A>
__global__ void __launch_bounds__(kThreads) score(const ScoreTask task) {
  waitForInputs();
  const int64_t row = blockIdx.x;
  const auto* logits = A::at(task.logits, row * task.vocabulary);
  const Softmax softmax = softmaxOf<A>(logits, task.vocabulary, task.scale);
  if (threadIdx.x != 0) return;
  task.logprobs[row] = static_cast<float>(logits[task.targets[row]]) * task.scale - softmax.logSumExp;
  task.entropies[row] = softmax.entropy;
  task.logSumExps[row] = softmax.logSumExp;
}

template <typename A>
__global__ void __launch_bounds__(kThreads) scoreBackward(const ScoreBackwardTask task) {
  waitForInputs();
  const int64_t row = blockIdx.x;
  void* logits = A::at(task.logits, row * task.vocabulary);
  const int target = task.targets[row];
  const float gradToken = task.gradLogprobs[row], towardEntropy = task.gradEntropies ? task.gradEntropies[row] : 0;
  const float logSumExp = task.logSumExps[row], entropy = task.entropies[row];
  sweepLogits<A>(logits, task.vocabulary, [&](int i, const auto& x) {
    A::store(logits, i, valuesOf<A>([&](int j) {
               const float logprob = x[j] * task.scale - logSumExp;
               const float pull = fastExp2(kLog2e * logprob) * (gradToken + towardEntropy * (logprob + entropy));
               return ((i + j == target ? gradToken : 0) - pull) * task.scale;
             }));
  });
}

}  // namespace

template <>
cudaError_t launch(const ScoreTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    using A = decltype(access);
    return run(score<A>, {task.rows, threadsFor(task.vocabulary / A::kWidth, kThreads)}, task, queue);
  });
}

template <>
cudaError_t launch(const ScoreBackwardTask& task, const Queue& queue) {
  return withAccess(task.format, [&](auto access) {
    using A = decltype(access);
    return run(scoreBackward<A>, {task.rows, threadsFor(task.vocabulary / A::kWidth, kThreads)}, task, queue);
  });
}

}  // namespace cohort::cuda
