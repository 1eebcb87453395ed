// RMSNorm, RoPE, SwiGLU, GELU, gates, dropout and AdamW, each fused into one sweep over memory.
#pragma once

#include "native/kernels/cpu/simd/bfloat16.h"

namespace cohort::cpu {
namespace {

template <typename T>
void add(const float* x, int64_t width, T* sum) {
  forEachVector(width, [&](int64_t i, int64_t n) { store(sum + i, load(sum + i, n) + load(x + i, n), n); });
}

template <typename T>
float sumOfSquaresOfRow(const T* x, int64_t width) {
  Floats sum{};
  forEachVector(width, [&](int64_t i, int64_t n) { sum += load(x + i, n) * load(x + i, n); });
  return sumOf(sum);
}

template <typename T>
float inverseRms(const T* x, int64_t width, float epsilon) {
  return 1 / __builtin_sqrtf(sumOfSquaresOfRow(x, width) / width + epsilon);
}

template <typename T>
void rmsNorm(const T* x, const T* w, int64_t width, RmsNormSettings settings, T* output) {
  const float scale = inverseRms(x, width, settings.epsilon), centre = settings.isZeroCentred;
  forEachVector(
      width, [&](int64_t i, int64_t n) { store(output + i, load(x + i, n) * scale * (load(w + i, n) + centre), n); });
}

template <typename T>
void rmsNormBackward(const T* gradOutput, const T* x, const T* w, int64_t width, RmsNormSettings settings,
                     const T* gradResidual, float* gradW, T* gradX) {
  const float scale = inverseRms(x, width, settings.epsilon), centre = settings.isZeroCentred;
  Floats along{};
  forEachVector(width, [&](int64_t i, int64_t n) {
    const Floats product = load(gradOutput + i, n) * load(x + i, n) * scale;
    store(gradW + i, load(gradW + i, n) + product, n);
    along += product * (load(w + i, n) + centre);
  });
  const float projection = sumOf(along) / width * scale;
  forEachVector(width, [&](int64_t i, int64_t n) {
    const Floats grad = (load(gradOutput + i, n) * (load(w + i, n) + centre) - load(x + i, n) * projection) * scale;
    store(gradX + i, gradResidual ? grad + load(gradResidual + i, n) : grad, n);
  });
}

template <typename T>
void applyRope(T* head, const float* cos, const float* sin, int64_t half, float direction) {
  forEachVector(half, [&](int64_t i, int64_t n) {
    const Floats c = load(cos + i, n), s = load(sin + i, n) * direction;
    const Floats low = load(head + i, n), high = load(head + half + i, n);
    store(head + i, low * c - high * s, n);
    store(head + half + i, high * c + low * s, n);
  });
}

COHORT_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

template <typename T>
void swiglu(const T* gateUp, int64_t width, T* output) {
  forEachVector(width, [&](int64_t i, int64_t n) {
    const Floats gate = load(gateUp + i, n);
    store(output + i, gate * sigmoid(gate) * load(gateUp + width + i, n), n);
  });
}

template <typename T>
void swigluBackward(const T* gradOutput, const T* gateUp, int64_t width, T* gradGateUp) {
  forEachVector(width, [&](int64_t i, int64_t n) {
    const Floats gate = load(gateUp + i, n), open = sigmoid(gate), grad = load(gradOutput + i, n) * open;
    store(gradGateUp + i, grad * load(gateUp + width + i, n) * (1 + gate * (1 - open)), n);
    store(gradGateUp + width + i, grad * gate, n);
  });
}

template <typename T>
void gate(const T* x, const T* gates, int64_t width, GateKind kind, T* output) {
  forEachVector(width, [&](int64_t i, int64_t n) {
    const Floats logit = load(gates + i, n), open = sigmoid(logit);
    store(output + i, load(x + i, n) * (kind == GateKind::Silu ? logit * open : open), n);
  });
}

template <typename T>
void gateBackward(const T* gradOutput, const T* x, const T* gates, int64_t width, GateKind kind, T* gradGates,
                  T* gradX) {
  const bool isSilu = kind == GateKind::Silu;
  forEachVector(width, [&](int64_t i, int64_t n) {
    const Floats logit = load(gates + i, n), open = sigmoid(logit), grad = load(gradOutput + i, n) * open;
    store(gradGates + i, grad * load(x + i, n) * (isSilu ? 1 + logit * (1 - open) : 1 - open), n);
    store(gradX + i, isSilu ? grad * logit : grad, n);
  });
}

// (1 + tanh u) / 2 is sigmoid(2u), and GELU's 2u is x (kGeluLinear + kGeluCubic x²).
constexpr float kGeluLinear = 1.59576912f, kGeluCubic = 0.044715f * kGeluLinear;

COHORT_INLINE Floats geluGate(Floats x) { return sigmoid(x * (kGeluLinear + kGeluCubic * x * x)); }

template <typename T>
void gelu(const T* x, int64_t width, T* output) {
  forEachVector(width, [&](int64_t i, int64_t n) { store(output + i, load(x + i, n) * geluGate(load(x + i, n)), n); });
}

template <typename T>
void geluBackward(const T* gradOutput, const T* x, int64_t width, T* gradX) {
  forEachVector(width, [&](int64_t i, int64_t n) {
    const Floats input = load(x + i, n), open = geluGate(input), slope = kGeluLinear + 3 * kGeluCubic * input * input;
    store(gradX + i, load(gradOutput + i, n) * open * (1 + input * (1 - open) * slope), n);
  });
}

template <typename T>
void dropout(const T* x, int64_t width, uint32_t key, Dropout settings, T* output) {
  const uint32_t keepThreshold = settings.probability * 0x1p32;
  const float scale = 1 / (1 - settings.probability);
  forEachVector(width, [&](int64_t i, int64_t n) {
    store(output + i, randomBits(i, key, settings.salt) >= keepThreshold ? load(x + i, n) * scale : Floats{}, n);
  });
}

double sumOfSquares(const float* values, int64_t count) {
  // Short float32 partial sums, added in double, keep rounding error small over millions of elements.
  constexpr int64_t kRun = 2048;
  double total = 0;
  for (int64_t i = 0; i < count; i += kRun) total += sumOfSquaresOfRow(values + i, smaller(kRun, count - i));
  return total;
}

void adamw(const AdamwTask& task, Span range, const AdamwUpdate& update) {
  const float keep = task.decay, stepSize = task.stepSize, correction = 1 / __builtin_sqrt(task.secondCorrection);
  const float firstRate = 1 - update.beta1, secondRate = 1 - update.beta2, beta2 = update.beta2;
  const float scale = update.gradientScale, epsilon = update.epsilon;
  float *const weights = task.weights + range.start, *const gradients = task.gradient + range.start;
  float *const firsts = task.firstMoment + range.start, *const seconds = task.secondMoment + range.start;
  forEachVector(range.length, [&](int64_t i, int64_t n) {
    // The hardware prefetcher stops at every page boundary, in each of the four arrays.
    const int64_t ahead = i + 16 * kLineFloats;
    __builtin_prefetch(weights + ahead), __builtin_prefetch(gradients + ahead);
    __builtin_prefetch(firsts + ahead), __builtin_prefetch(seconds + ahead);
    const Floats gradient = load(gradients + i, n) * scale;
    const Floats first = load(firsts + i, n) + (gradient - load(firsts + i, n)) * firstRate;
    const Floats second = load(seconds + i, n) * beta2 + gradient * gradient * secondRate;
    store(weights + i, load(weights + i, n) * keep - first * stepSize / (squareRoot(second) * correction + epsilon), n);
    store(firsts + i, first, n);
    store(seconds + i, second, n);
    store(gradients + i, Floats{}, n);
  });
}

}  // namespace
}  // namespace cohort::cpu
