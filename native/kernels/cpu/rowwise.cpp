// Kernels that process each row, or each chunk of a flat array, independently.
#include <numeric>

#include "native/kernels/cpu/cpu_kernels.h"
#include "native/kernels/cpu/parallel.h"

namespace cohort::cpu {
namespace {

constexpr int64_t kRowsPerSum = 64;
constexpr int64_t kFlatPiece = 1 << 16;

}  // namespace

Tensor CpuKernels::rmsNorm(const Tensor& x, const Tensor& w, RmsNormSettings settings) const {
  const Tensor output = at::empty(x.sizes(), x.options());
  const int64_t width = x.size(1);
  withRoutinesFor(x, [&]<typename T>(const TypedRoutines<T>& routines) {
    const T *input = elements<T>(x), *weights = elements<T>(w);
    T* result = elements<T>(output);
    forEachRow(x.size(0), width, [&](int64_t row) {
      routines.rmsNorm(input + row * width, weights, width, settings, result + row * width);
    });
  });
  return output;
}

Tensor CpuKernels::rmsNormBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& w, RmsNormSettings settings,
                                   const Tensor& gradW, const Tensor& gradResidual) const {
  const int64_t rows = x.size(0), width = x.size(1);
  const Tensor gradX = at::empty(x.sizes(), x.options());
  const Tensor partialGradW = at::zeros({divideUp(rows, kRowsPerSum), width}, at::kFloat);
  float* partial = floats(partialGradW);
  withRoutinesFor(x, [&]<typename T>(const TypedRoutines<T>& routines) {
    const T *grad = elements<T>(gradOutput), *input = elements<T>(x), *weights = elements<T>(w),
            *residual = elements<T>(gradResidual);
    T* result = elements<T>(gradX);
    forEachPiece(rows, kRowsPerSum, width, [&](int64_t piece, Span range) {
      for (int64_t at = range.start * width; at < range.end() * width; at += width) {
        routines.rmsNormBackward(grad + at, input + at, weights, width, settings, residual ? residual + at : nullptr,
                                 partial + piece * width, result + at);
      }
    });
  });
  gradW.add_(partialGradW.sum(0));
  return gradX;
}

void CpuKernels::applyRope(const Tensor& heads, const Tensor& cos, const Tensor& sin, bool backward) const {
  const int64_t count = heads.size(1), half = cos.size(1), tokenStride = heads.stride(0), headStride = heads.stride(1);
  const float *cosines = floats(cos), *sines = floats(sin);
  withRoutinesFor(heads, [&]<typename T>(const TypedRoutines<T>& routines) {
    T* first = firstOf<T>(heads);
    forEachRow(heads.size(0), count * half, [&](int64_t token) {
      for (int64_t head = 0; head < count; ++head) {
        routines.applyRope(first + token * tokenStride + head * headStride, cosines + token * half,
                           sines + token * half, half, backward ? -1 : 1);
      }
    });
  });
}

Tensor CpuKernels::swiglu(const Tensor& gateUp) const {
  const int64_t width = gateUp.size(1) / 2;
  const Tensor output = at::empty({gateUp.size(0), width}, gateUp.options());
  withRoutinesFor(gateUp, [&]<typename T>(const TypedRoutines<T>& routines) {
    const T* input = elements<T>(gateUp);
    T* result = elements<T>(output);
    forEachRow(gateUp.size(0), 2 * width,
               [&](int64_t row) { routines.swiglu(input + 2 * row * width, width, result + row * width); });
  });
  return output;
}

Tensor CpuKernels::swigluBackward(const Tensor& gradOutput, const Tensor& gateUp) const {
  const int64_t width = gradOutput.size(1);
  const Tensor gradGateUp = at::empty(gateUp.sizes(), gateUp.options());
  withRoutinesFor(gateUp, [&]<typename T>(const TypedRoutines<T>& routines) {
    const T *grad = elements<T>(gradOutput), *input = elements<T>(gateUp);
    T* result = elements<T>(gradGateUp);
    forEachRow(gateUp.size(0), 2 * width, [&](int64_t row) {
      routines.swigluBackward(grad + row * width, input + 2 * row * width, width, result + 2 * row * width);
    });
  });
  return gradGateUp;
}

Tensor CpuKernels::gelu(const Tensor& x) const {
  const int64_t width = x.size(1);
  const Tensor output = at::empty(x.sizes(), x.options());
  withRoutinesFor(x, [&]<typename T>(const TypedRoutines<T>& routines) {
    const T* input = elements<T>(x);
    T* result = elements<T>(output);
    forEachRow(x.size(0), 2 * width,
               [&](int64_t row) { routines.gelu(input + row * width, width, result + row * width); });
  });
  return output;
}

Tensor CpuKernels::geluBackward(const Tensor& gradOutput, const Tensor& x) const {
  const int64_t width = x.size(1);
  const Tensor gradX = at::empty(x.sizes(), x.options());
  withRoutinesFor(x, [&]<typename T>(const TypedRoutines<T>& routines) {
    const T *grad = elements<T>(gradOutput), *input = elements<T>(x);
    T* result = elements<T>(gradX);
    forEachRow(x.size(0), 2 * width, [&](int64_t row) {
      routines.geluBackward(grad + row * width, input + row * width, width, result + row * width);
    });
  });
  return gradX;
}

Tensor CpuKernels::gate(const Tensor& x, const Tensor& gates, GateKind kind) const {
  const Tensor output = at::empty(x.sizes(), x.options());
  const int64_t heads = x.size(1), width = x.size(2), tokenStride = gates.stride(0), headStride = gates.stride(1);
  withRoutinesFor(x, [&]<typename T>(const TypedRoutines<T>& routines) {
    const T *input = elements<T>(x), *logits = firstOf<T>(gates);
    T* result = elements<T>(output);
    forEachRow(x.size(0) * heads, 2 * width, [&](int64_t row) {
      routines.gate(input + row * width, logits + row / heads * tokenStride + row % heads * headStride, width, kind,
                    result + row * width);
    });
  });
  return output;
}

Tensor CpuKernels::gateBackward(const Tensor& gradOutput, const Tensor& x, const Tensor& gates, GateKind kind,
                                const Tensor& gradGates) const {
  const Tensor gradX = at::empty(x.sizes(), x.options());
  const int64_t heads = x.size(1), width = x.size(2), tokenStride = gates.stride(0), headStride = gates.stride(1);
  withRoutinesFor(x, [&]<typename T>(const TypedRoutines<T>& routines) {
    const T *grad = elements<T>(gradOutput), *input = elements<T>(x), *logits = firstOf<T>(gates);
    T *result = elements<T>(gradX), *gradLogits = firstOf<T>(gradGates);
    forEachRow(x.size(0) * heads, 2 * width, [&](int64_t row) {
      const int64_t own = row * width, gate = row / heads * tokenStride + row % heads * headStride;
      routines.gateBackward(grad + own, input + own, logits + gate, width, kind, gradLogits + gate, result + own);
    });
  });
  return gradX;
}

Tensor CpuKernels::dequantize(const WeightMatrix& w, at::ScalarType dtype) const {
  if (w.format() == WeightFormat::Plain) return w.values;
  const Tensor output = at::empty({w.rows(), w.columns}, dtype);
  const WeightData data = w.data();
  withRoutinesFor(output, [&]<typename T>(const TypedRoutines<T>& routines) {
    T* result = elements<T>(output);
    forEachRange(w.rows(), divideUp(kFlatPiece, w.columns),
                 [&](Span rows) { routines.dequantize(data, rows, result + rows.start * w.columns); });
  });
  return output;
}

WeightMatrix CpuKernels::quantizeNf4(const Tensor& values) const {
  const int64_t blocks = values.size(0);
  const WeightMatrix w{at::empty({blocks, kNf4Block / 2}, at::kByte), at::empty({blocks, 1}, at::kFloat), kNf4Block};
  uint8_t* codes = w.values.data_ptr<uint8_t>();
  float* scales = floats(w.scales);
  withRoutinesFor(values, [&]<typename T>(const TypedRoutines<T>& routines) {
    const T* input = elements<T>(values);
    forEachRange(blocks, kFlatPiece / kNf4Block, [&](Span some) { routines.quantizeNf4(input, some, codes, scales); });
  });
  return w;
}

Tensor CpuKernels::dropout(const Tensor& x, const Tensor& keys, Dropout dropout) const {
  const Tensor output = at::empty(x.sizes(), x.options());
  const int64_t width = x.size(1), *key = keys.const_data_ptr<int64_t>();
  withRoutinesFor(x, [&]<typename T>(const TypedRoutines<T>& routines) {
    const T* input = elements<T>(x);
    T* result = elements<T>(output);
    forEachRow(x.size(0), width, [&](int64_t row) {
      routines.dropout(input + row * width, width, key[row], dropout, result + row * width);
    });
  });
  return output;
}

void CpuKernels::scatterRows(const Tensor& pool, const Tensor& slots, const Tensor& rows, const Tensor& picks) const {
  if (rows.stride(-1) != 1) return Kernels::scatterRows(pool, slots, rows, picks);
  TORCH_INTERNAL_ASSERT(pool.scalar_type() == rows.scalar_type());
  // A row is one run of elements, or one for each head.
  const int64_t runs = rows.dim() == 3 ? rows.size(1) : 1, length = rows.size(-1), size = rows.element_size();
  const int64_t toRow = pool.stride(0), toRun = pool.stride(1), fromRow = rows.stride(0), fromRun = rows.stride(1);
  const int64_t* slot = slots.const_data_ptr<int64_t>();
  const int64_t* pick = picks.defined() ? picks.const_data_ptr<int64_t>() : nullptr;
  const char* from = static_cast<const char*>(rows.const_data_ptr());
  char* to = static_cast<char*>(pool.data_ptr());
  forEachRow(slots.size(0), runs * length, [&](int64_t i) {
    const int64_t row = pick ? pick[i] : i;
    for (int64_t run = 0; run < runs; ++run) {
      std::copy_n(from + (row * fromRow + run * fromRun) * size, length * size,
                  to + (slot[i] * toRow + run * toRun) * size);
    }
  });
}

TokenScores CpuKernels::scoreTokens(const Tensor& logits, const Tensor& targets, double temperature) const {
  const int64_t rows = logits.size(0), vocabulary = logits.size(1);
  const Tensor scores = at::empty({3, rows}, at::kFloat);
  const int64_t* target = targets.const_data_ptr<int64_t>();
  float* result = floats(scores);
  withRoutinesFor(logits, [&]<typename T>(const TypedRoutines<T>& routines) {
    const T* input = elements<T>(logits);
    forEachRow(rows, vocabulary, [&](int64_t row) {
      const TokenScore score = routines.scoreToken(input + row * vocabulary, vocabulary, 1 / temperature, target[row]);
      result[row] = score.logprob;
      result[rows + row] = score.summary.entropy;
      result[2 * rows + row] = score.summary.logSumExp;
    });
  });
  return {scores[0], scores[1], scores[2]};
}

Tensor CpuKernels::scoreTokensBackward(const Tensor& logits, const Tensor& targets, double temperature,
                                       const TokenScores& scores, const Tensor& gradLogprob,
                                       const Tensor& gradEntropy) const {
  const int64_t vocabulary = logits.size(1);
  const float *logSumExp = floats(scores.logSumExp), *entropy = floats(scores.entropy);
  const float *gradToken = floats(gradLogprob), *towardEntropy = floats(gradEntropy);
  const int64_t* target = targets.const_data_ptr<int64_t>();
  withRoutinesFor(logits, [&]<typename T>(const TypedRoutines<T>& routines) {
    T* values = elements<T>(logits);
    forEachRow(logits.size(0), vocabulary, [&](int64_t row) {
      routines.logitGradient(values + row * vocabulary, vocabulary, 1 / temperature, target[row],
                             {logSumExp[row], entropy[row]}, gradToken[row], towardEntropy ? towardEntropy[row] : 0);
    });
  });
  return logits;
}

std::vector<SampledToken> CpuKernels::sampleTokens(const Tensor& logits, std::span<const TokenRequest> requests) const {
  const int64_t vocabulary = logits.size(1);
  const Tensor scratch = at::empty({at::get_num_threads(), 2 * vocabulary}, at::kFloat);
  float* space = floats(scratch);
  std::vector<SampledToken> samples(requests.size());
  withRoutinesFor(logits, [&]<typename T>(const TypedRoutines<T>& routines) {
    const T* input = elements<T>(logits);
    forEachRow(logits.size(0), vocabulary, [&](int64_t row) {
      samples[row] = routines.sampleToken(input + row * vocabulary, vocabulary, requests[row],
                                          space + at::get_thread_num() * 2 * vocabulary);
    });
  });
  return samples;
}

Tensor CpuKernels::sumOfSquares(const Tensor& flat) const {
  const float* values = floats(flat);
  std::vector<double> sums(divideUp(flat.numel(), kFlatPiece));
  forEachPiece(flat.numel(), kFlatPiece, 1, [&](int64_t piece, Span range) {
    sums[piece] = routines_.sumOfSquares(values + range.start, range.length);
  });
  return at::scalar_tensor(std::accumulate(sums.begin(), sums.end(), 0.0), at::kDouble);
}

void CpuKernels::adamw(const AdamwState& state, const AdamwUpdate& update) const {
  const AdamwTask task{floats(state.weights),      floats(state.gradient), floats(state.firstMoment),
                       floats(state.secondMoment), update.decay(),         update.stepSize(),
                       update.secondCorrection()};
  forEachPiece(state.weights.numel(), kFlatPiece, 1,
               [&](int64_t, Span range) { routines_.adamw(task, range, update); });
}

}  // namespace cohort::cpu
