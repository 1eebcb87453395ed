// The plain-data arguments of the tuned DeltaNet kernels, which the CPU and CUDA back ends share.
#pragma once

#include "native/kernels/arguments.h"

namespace cohort {

/// The taps of DeltaNet's causal convolution. The last is the token's own, and the others read its history.
inline constexpr int kTaps = 4, kHistory = kTaps - 1;
/// Added to the sum of squares when a query or key is normalised.
inline constexpr float kUnitEpsilon = 1e-6f;

/// Consecutive tokens that one recurrent state passes through. It starts as the sum of `sources` slots from `from` on,
/// and ends in slot `to`, unless that is -1.
struct StateRun {
  int32_t start, length, from, sources, to;
};

/// In `Recurrence::history`, a token before the start of its sequence. An entry below this is a row of the cache.
inline constexpr int32_t kNoToken = -1;
#define COHORT_CACHED_ROW(entry) (-2 - (entry))

struct DeltaNetSizes {
  int32_t keyHeads, valueHeads, keySize, valueSize;
};

/// See `Kernels::convolve`. The pointers without a type have the activations' dtype.
struct Convolution {
  DeltaNetSizes sizes;
  int32_t tokens, channels;
  /// [tokens, channels], with `inputStride` between its rows, which `gradInput` has too.
  const void* input;
  int64_t inputStride;
  const void* weight;
  const int32_t* history;
  /// [tokens, channels]. The backward pass turns it from the gradient of the result into that of the convolution's sum.
  void* output;

  /// Only in the forward pass. `cached` is null in training.
  void* cached;
  const void *gates, *logRate, *timeBias;
  float *beta, *logDecay;

  /// Only in the backward pass.
  const int32_t *readerOffsets, *readers;
  void* gradInput;
};

/// [tokens, heads / `sharedBy`, size], with adjacent heads.
struct SweepOperand {
  const void* data;
  int64_t tokenStride;
  int32_t sharedBy;
};

/// Takes a float32 matrix X [innerSize, outerSize] for each head through the tokens of some independent runs. Its
/// columns never interact, so they can be divided among threads. With i and o for a token's `inner` and `outer`
/// vectors:
///
///     forward:  X *= decay;  y = Xᵀ i0;  r = solves ? o0 - y : o0;  X += beta i1 rᵀ
///               outputs: solves ? r : y, and Xᵀ i2
///     reverse:  X += i0 o0ᵀ;  y = beta Xᵀ i1;  X -= i2 (solves ? y : o1)ᵀ;  X *= decay
///               output: y
///
/// The delta rule is the forward sweep that solves, and its backward pass is the other three.
struct Sweep {
  static constexpr int kMaxSize = 128;

  bool isReverse, solves;
  int32_t heads, innerSize, outerSize;
  SweepOperand inner[3], outer[2];
  /// [tokens, heads, outerSize], in the activations' dtype if it `solves`, and otherwise in float32. The first may be
  /// null in a forward sweep.
  void* outputs[2];
  int64_t outputStride;
  /// [tokens, heads]
  const float *beta, *logDecay;
  const StateRun* runs = nullptr;
  int32_t runCount = 0;
  /// [slots, heads, innerSize, outerSize]
  float* states = nullptr;
};

/// Turns the sweeps' results for each value head into the gradients of the delta rule's inputs.
struct SweepSums {
  DeltaNetSizes sizes;
  int32_t tokens;
  /// [tokens, channels]. The gradients of the values are there already.
  const void* qkv;
  void* gradQkv;
  const void* residual;
  /// [tokens, valueHeads, keySize]: a query's gradient, and a key's as it writes to the state and (negated) as it
  /// reads.
  const float *ofQuery, *ofWrite, *ofRead;
  /// [tokens, valueHeads]
  float* gradLogBeta;
  /// [valueHeads, tokens]. The gradient of a log decay is their sum over the token and all that follow from it.
  float* decayTerms;
};

}  // namespace cohort
