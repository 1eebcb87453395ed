// Products in which reading the weights is most of the work, and cuBLAS cannot help: the weights are quantised, or each
// expert has a few rows whose number only the device knows.
#include <cuda_fp16.h>

#include "native/kernels/cuda/gpu/mma.cuh"

namespace cohort::cuda {
namespace {

constexpr int kThreads = 256, kMostWarps = kThreads / kWarp;

__device__ const float kLevels[16] = COHORT_NF4_LEVELS;

/// Copies NF4's levels to shared memory, where each has a bank of its own.
__device__ const float* shareLevels() {
  __shared__ float levels[16];
  if (threadIdx.x < 16) levels[threadIdx.x] = kLevels[threadIdx.x];
  __syncthreads();
  return levels;
}

/// Code `index` of a word, without its scale.
__device__ float levelOf(WeightFormat format, uint32_t word, int index, const float* levels) {
  if (format == WeightFormat::Nf4) return levels[word >> 4 * (index ^ 1) & 15];
  // E4M3 is a float16 with one bit less of exponent, so this is exact for subnormals too.
  const uint32_t byte = word >> 8 * index & 255, size = byte & 127;
  return size == 127 ? NAN : 256 * __half2float(__ushort_as_half((byte & 128) << 8 | size << 7));
}

__host__ __device__ constexpr int codesPerWord(WeightFormat format) { return format == WeightFormat::Nf4 ? 8 : 4; }

/// A thread decodes 8 values.
template <typename A>
__global__ void __launch_bounds__(kThreads) dequantize(const DequantizeTask task) {
  const float* levels = shareLevels();
  waitForInputs();
  const int64_t group = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (8 * group >= task.count) return;
  const bool isNf4 = task.w.format == WeightFormat::Nf4;
  const uint2 words = isNf4 ? uint2{static_cast<const uint32_t*>(task.w.values)[group], 0}
                            : static_cast<const uint2*>(task.w.values)[group];
  const float scale = task.w.scales[static_cast<uint32_t>(group / 8) / (task.w.block / 64)];
#pragma unroll
  for (int first = 0; first < 8; first += A::kWidth) {
    A::store(task.output, 8 * group + first, valuesOf<A>([&](int j) {
               const int i = first + j;
               return scale * (isNf4 ? levelOf(WeightFormat::Nf4, words.x, i, levels)
                                     : levelOf(WeightFormat::Fp8, i < 4 ? words.x : words.y, i % 4, levels));
             }));
  }
}

__device__ Span rowsOf(const GroupedGemmTask& task, int group) {
  if (!task.ends) return {0, task.rows};
  const int start = group > 0 ? task.ends[group - 1] : 0;
  return {start, task.ends[group] - start};
}

template <typename One>
__device__ void writeOutput(const GroupedGemmTask& task, int64_t row, int output, float sum) {
  if (task.bias) sum += One::load(task.bias, output)[0];
  if (task.residual) sum += One::load(task.residual, row * task.outputs + output)[0];
  One::store(task.output, row * task.outputs + output, {sum});
}

/// A lane's 16 consecutive weights of one row, as they are stored.
template <WeightFormat kFormat>
struct Piece {
  uint4 bits[kFormat == WeightFormat::Plain ? 2 : 1];
  float scale;

  __device__ void load(const WeightData& w, int64_t row, int input) {
    const int64_t first = row * w.columns + input;
    const char* bytes = static_cast<const char*>(w.values);
    if constexpr (kFormat == WeightFormat::Plain) {
      bits[0] = stream(bytes + 2 * first), bits[1] = stream(bytes + 2 * first + 16);
    } else {
      if constexpr (kFormat == WeightFormat::Fp8) {
        bits[0] = stream(bytes + first);
      } else {
        const uint2 words = *reinterpret_cast<const uint2*>(bytes + first / 2);
        bits[0] = make_uint4(words.x, words.y, 0, 0);
      }
      scale = w.scales[row * (w.columns / w.block) + input / w.block];
    }
  }

  /// The first or the second 8, in bfloat16.
  __device__ uint4 half(int which, const float* levels) const {
    if constexpr (kFormat == WeightFormat::Plain) {
      return bits[which];
    } else {
      constexpr int kCodes = codesPerWord(kFormat);
      const uint32_t words[] = {bits[0].x, bits[0].y, bits[0].z, bits[0].w};
      const auto value = [&](int i) {
        return scale * levelOf(kFormat, words[(8 * which + i) / kCodes], i % kCodes, levels);
      };
      return {packPair(value(0), value(1)), packPair(value(2), value(3)), packPair(value(4), value(5)),
              packPair(value(6), value(7))};
    }
  }
};

/// A block has 16 outputs of one group, and its warps take turns at the steps along the inputs. The weights are operand
/// A, and go from memory to the tensor cores through registers alone.
template <WeightFormat kFormat>
__global__ void __launch_bounds__(kThreads) groupedGemm(const GroupedGemmTask task) {
  constexpr int kRows = GroupedGemmTask::kRows, kStep = GroupedGemmTask::kInputs,
                kInFlight = kFormat == WeightFormat::Plain ? 3 : 4;
  __shared__ float partials[kMostWarps][kRows][16 + 4];
  const float* levels = kFormat == WeightFormat::Nf4 ? shareLevels() : nullptr;
  waitForInputs();
  const Span rows = rowsOf(task, blockIdx.y);
  const int warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int firstOutput = 16 * blockIdx.x, inputs = task.w.columns;
  const auto weightRow = [&](int half) {
    return int64_t{blockIdx.y} * task.outputs + min(firstOutput + 8 * half + g, task.outputs - 1);
  };

  for (int done = 0; done < rows.length; done += kRows) {
    const int count = min(kRows, static_cast<int>(rows.length) - done);
    float sums[kRows / 8][4] = {};
    for (int first = warp * kStep; first < inputs; first += kInFlight * warps * kStep) {
      const auto inputOf = [&](int j) { return first + j * warps * kStep + 16 * t; };
      Piece<kFormat> pieces[kInFlight][2] = {};
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (inputOf(j) < inputs)
          pieces[j][0].load(task.w, weightRow(0), inputOf(j)), pieces[j][1].load(task.w, weightRow(1), inputOf(j));
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (inputOf(j) >= inputs) break;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint4 upper = pieces[j][0].half(half, levels), lower = pieces[j][1].half(half, levels);
#pragma unroll
          for (int i = 0; i < kRows / 8; ++i) {
            if (8 * i >= count) break;
            const int64_t row = rows.start + done + min(8 * i + g, count - 1);
            mmaWide(sums[i], upper, lower,
                    *reinterpret_cast<const uint4*>(Bfloat16x8::at(task.x, row * inputs + inputOf(j) + 8 * half)));
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i)
      partials[warp][i / 4 * 8 + 2 * t + i % 2][g + i % 4 / 2 * 8] = sums[i / 4][i % 4];
    __syncthreads();
    for (int i = threadIdx.x; i < 16 * count; i += blockDim.x) {
      float sum = 0;
      for (int other = 0; other < warps; ++other) sum += partials[other][i / 16][i % 16];
      if (firstOutput + i % 16 < task.outputs)
        writeOutput<Access<true, 1>>(task, rows.start + done + i / 16, firstOutput + i % 16, sum);
    }
    __syncthreads();
  }
}

/// The lanes that share an output's inputs.
__host__ __device__ int lanesPerOutput(const GroupedGemmTask& task) {
  return lanesOver<Bfloat16x8>(task.w.columns < 256 ? task.w.columns : 256);
}

/// For any dtype and size, such as LoRA's second product.
template <typename One>
__global__ void __launch_bounds__(kThreads) plainGroupedGemm(const GroupedGemmTask task) {
  const float* levels = shareLevels();
  waitForInputs();
  const WeightData& w = task.w;
  const Span rows = rowsOf(task, blockIdx.y);
  const int lanes = lanesPerOutput(task), output = (blockIdx.x * kThreads + threadIdx.x) / lanes,
            codes = codesPerWord(w.format);
  const int64_t weightRow = int64_t{blockIdx.y} * task.outputs + output;
  const auto weightAt = [&](int input) {
    if (w.format == WeightFormat::Plain) return One::load(w.values, weightRow * w.columns + input)[0];
    const uint32_t word = static_cast<const uint32_t*>(w.values)[weightRow * (w.columns / codes) + input / codes];
    return One::rounded(levelOf(w.format, word, input % codes, levels) *
                        w.scales[weightRow * (w.columns / w.block) + input / w.block]);
  };
  for (int64_t row = rows.start; row < rows.start + rows.length; ++row) {
    float sum = 0;
    for (int input = threadIdx.x % lanes; input < w.columns && output < task.outputs; input += lanes)
      sum += weightAt(input) * One::load(task.x, row * w.columns + input)[0];
    sum = reduceLanes<Sum>(sum, lanes);
    if (threadIdx.x % lanes == 0 && output < task.outputs) writeOutput<One>(task, row, output, sum);
  }
}

}  // namespace

template <>
cudaError_t launch(const DequantizeTask& task, const Queue& queue) {
  return withWideAccess(task.bfloat16, [&](auto access) {
    return run(dequantize<decltype(access)>, {divideUp(task.count, 8 * kThreads), kThreads}, task, queue);
  });
}

template <>
cudaError_t launch(const GroupedGemmTask& task, const Queue& queue) {
  if (!task.usesTensorCores) {
    const dim3 blocks(divideUp(int64_t{task.outputs} * lanesPerOutput(task), kThreads), task.groups);
    return run(task.bfloat16 ? plainGroupedGemm<Access<true, 1>> : plainGroupedGemm<Access<false, 1>>,
               {blocks, kThreads}, task, queue);
  }
  // Each warp should have a few steps under way at once.
  const unsigned warps = std::clamp(task.w.columns / (3 * GroupedGemmTask::kInputs), 1, kMostWarps);
  const auto kernel = task.w.format == WeightFormat::Plain ? groupedGemm<WeightFormat::Plain>
                      : task.w.format == WeightFormat::Nf4 ? groupedGemm<WeightFormat::Nf4>
                                                           : groupedGemm<WeightFormat::Fp8>;
  return run(kernel, {dim3(divideUp(task.outputs, 16), task.groups), warps * kWarp}, task, queue);
}

}  // namespace cohort::cuda
