// Single-threaded SIMD routines over raw memory. Their source is in simd/, which is compiled once for each
// instruction set. CpuKernels picks a table at run time and divides the work among threads.
#pragma once

#include "native/kernels/delta_rule_tasks.h"

namespace cohort::cpu {

/// The upper half of a float32. Routines take either type as `T`, and always add in float32.
enum class Bfloat16 : uint16_t {};

template <typename T>
struct Matrix {
  T* data;
  /// From one row to the next.
  int64_t stride;
};

/// output [rows, columns] = a b + bias + residual, where a is [rows, depth]. Bias and residual may be null.
template <typename T, typename Output = T>
struct MatrixProduct {
  Matrix<const T> a, b;
  /// Whether b is stored as [columns, depth], as a linear layer's weights are.
  bool bIsTransposed;
  int64_t depth;
  Matrix<Output> output;
  const T* bias;
  /// It has the output's stride, and may be the output.
  const Output* residual;
};

/// A small-M GEMM runs fastest on output ranges that start at a multiple of this.
inline constexpr int64_t kSmallMBlock = 48;
/// The most rows of one call of a packed GEMM, and the 32-bit words of depth that it packs at once. Together they fit
/// in a core's L2 cache.
inline constexpr int64_t kPackedRows = 768, kPackedWords = 768;
inline constexpr int64_t kMaxHeadSize = 256;

/// The query heads that share one key head: element e of head h of token t is at data[t * token + h * head + e].
template <typename T>
struct QueryHeads {
  T* data;
  int64_t token, head;
};

/// Some consecutive leaves of an `AttentionLayout`, for one KV head.
template <typename T>
struct AttentionTask {
  /// The leaves' tokens, and every segment that contains any of them.
  Span tokens;
  const AttentionSegment* segments;
  int64_t segmentCount;
  /// Null without pages.
  const int32_t* pages;
  int64_t pageSize;
  int64_t headsPerKey, headSize;
  QueryHeads<T> q, output;
  QueryHeads<float> logSumExp;
  /// A row for each key.
  Matrix<T> k, v;
};

template <typename T>
struct AttentionGradients {
  QueryHeads<T> output, q;
  Matrix<float> k, v;
  /// Zeroed buffers for the keys of the task's segments that are not causal, in order. Other tasks use those keys too.
  Matrix<float> sharedK, sharedV;
};

struct SoftmaxSummary {
  float logSumExp, entropy;
};

struct TokenScore {
  float logprob;
  SoftmaxSummary summary;
};

struct AdamwTask {
  float *weights, *gradient, *firstMoment, *secondMoment;
  /// What the methods of `AdamwUpdate` give. A routine must not call an inline function that other sources share.
  double decay, stepSize, secondCorrection;
};

template <typename T>
struct TypedRoutines {
  /// Writes `from` [rows, columns] transposed into `to`, whose rows must have room for a whole number of 32-bit words.
  void (*transpose)(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to);
  /// Packs a `range` of a's depth that starts at a whole word. `packed` has a word for each word of a, with the rows
  /// rounded up to `lanes`.
  void (*packInput)(const MatrixProduct<T>& product, int64_t rows, Span range, float* packed);
  /// Takes a transposed b whose rows are adjacent. `packed` is null for up to `lanes` / 2 rows.
  void (*smallMGemm)(const MatrixProduct<T>& product, int64_t rows, Span columns, const float* packed);
  /// Takes one panel of columns, or as many as have `kPackedWords` of depth in all.
  /// `scratch` holds (kPackedRows + kPackedWords) * panel floats.
  void (*packedGemm)(const MatrixProduct<T>& product, Span rows, Span columns, float* scratch);
  void (*packedGemmToFloat)(const MatrixProduct<T, float>& product, Span rows, Span columns, float* scratch);

  /// `queries` counts tokens times heads from the task's first query, and is at most `panel` long.
  void (*attend)(const AttentionTask<T>& task, Span queries);
  void (*attendBackward)(const AttentionTask<T>& task, const AttentionGradients<T>& gradients, Span queries);

  void (*add)(const float* x, int64_t width, T* sum);
  void (*rmsNorm)(const T* x, const T* w, int64_t width, RmsNormSettings settings, T* output);
  void (*rmsNormBackward)(const T* gradOutput, const T* x, const T* w, int64_t width, RmsNormSettings settings,
                          const T* gradResidual, float* gradW, T* gradX);
  void (*applyRope)(T* head, const float* cos, const float* sin, int64_t half, float direction);
  void (*swiglu)(const T* gateUp, int64_t width, T* output);
  void (*swigluBackward)(const T* gradOutput, const T* gateUp, int64_t width, T* gradGateUp);
  void (*gelu)(const T* x, int64_t width, T* output);
  void (*geluBackward)(const T* gradOutput, const T* x, int64_t width, T* gradX);
  void (*gate)(const T* x, const T* gates, int64_t width, GateKind kind, T* output);
  void (*gateBackward)(const T* gradOutput, const T* x, const T* gates, int64_t width, GateKind kind, T* gradGates,
                       T* gradX);
  void (*dropout)(const T* x, int64_t width, uint32_t key, Dropout dropout, T* output);

  void (*dequantize)(const WeightData& w, Span rows, T* output);
  /// `w` takes the place of the product's b. `scratch` holds `kSmallMBlock` of its rows.
  void (*quantizedGemm)(const MatrixProduct<T>& product, const WeightData& w, int64_t rows, Span columns, T* scratch);
  void (*quantizeNf4)(const T* values, Span blocks, uint8_t* codes, float* scales);

  void (*convolve)(const Convolution& task, int64_t token);
  /// Through a token's norms and SiLU. Once that is done for all of them, the second goes through the taps, and adds to
  /// `gradWeight`.
  void (*convolveBackward)(const Convolution& task, int64_t token);
  void (*tapsBackward)(const Convolution& task, int64_t token, float* gradWeight);
  void (*sweep)(const Sweep& sweep, const StateRun& run, int64_t head);
  void (*sumSweeps)(const SweepSums& task, int64_t token);

  /// For one token. `scratch` holds `experts` floats.
  void (*route)(const T* logits, int64_t experts, int64_t count, bool renormalizes, float* scratch, int32_t* routes,
                float* weights);
  /// `weights` and `residual` may be null.
  void (*combineExperts)(const T* x, int64_t width, const int64_t* rows, const float* weights, int64_t count,
                         const T* residual, T* output);

  TokenScore (*scoreToken)(const T* logits, int64_t count, float scale, int64_t target);
  /// Overwrites the logits with their gradient.
  void (*logitGradient)(T* logits, int64_t count, float scale, int64_t target, SoftmaxSummary summary,
                        float gradLogprob, float gradEntropy);
  /// `scratch` holds 2 * `count` floats.
  SampledToken (*sampleToken)(const T* logits, int64_t count, const TokenRequest& request, float* scratch);
};

struct Routines {
  const char* name;
  int64_t lanes;
  /// The GEMM columns, or attention's queries (tokens times heads), that the registers hold at once.
  int64_t panel;
  /// Otherwise two float32 multiply-adds stand in for each bf16 dot product.
  bool hasBfloat16Dot;

  TypedRoutines<float> float32;
  TypedRoutines<Bfloat16> bfloat16;

  double (*sumOfSquares)(const float* values, int64_t count);
  void (*adamw)(const AdamwTask& task, Span range, const AdamwUpdate& update);
};

namespace baseline {
extern const Routines routines;
}
namespace avx2 {
extern const Routines routines;
}
namespace avx512 {
extern const Routines routines;
}
namespace avx512bf16 {
extern const Routines routines;
}

}  // namespace cohort::cpu
