// Single-threaded SIMD routines over raw float32 memory. Their source is in simd/, which is compiled once for each
// instruction set. CpuKernels picks a table at run time and divides the work among threads.
#pragma once

#include "native/kernels/arguments.h"

namespace cohort::cpu {

/// A GEMM with few rows (small M), as in decoding: output [rows, outputs] = x wᵀ + bias + residual.
/// `packed` is x [rows, depth] after `packInput`, and w is [outputs, depth]. Bias and residual may be null.
struct SmallMGemm {
  const float* packed;
  const void* w;
  const float* bias;
  const float* residual;
  float* output;
  int64_t rows, depth;
  /// Row stride of the output and the residual.
  int64_t stride;
};

/// A small-M GEMM runs fastest on output ranges that start at a multiple of this.
inline constexpr int64_t kSmallMBlock = 48;
inline constexpr int64_t kUpcastRows = 8;
inline constexpr int64_t kMaxHeadSize = 256;

/// The query heads that share one key head: element e of head h of token t is at data[t * token + h * head + e].
struct QueryHeads {
  float* data;
  int64_t token, head;
};

/// One key or value head: element e of key t is at data[t * token + e].
struct KeyHead {
  float* data;
  int64_t token;
};

/// Some consecutive leaves of an `AttentionLayout`, for one KV head.
struct AttentionTask {
  /// The leaves' tokens, and every segment that contains any of them.
  Span tokens;
  const AttentionSegment* segments;
  int64_t segmentCount;
  /// Null without pages.
  const int32_t* pages;
  int64_t pageSize;
  int64_t headsPerKey, headSize;
  QueryHeads q, output, logSumExp;
  KeyHead k, v;
};

struct AttentionGradients {
  QueryHeads output, q;
  KeyHead k, v;
  /// Zeroed buffers for the keys of the task's segments that are not causal, in order. Other tasks use those keys too.
  KeyHead sharedK, sharedV;
};

struct SoftmaxSummary {
  float logSumExp, entropy;
};

struct AdamwArrays {
  float *weights, *gradient, *firstMoment, *secondMoment;
};

struct Routines {
  const char* name;
  int64_t lanes;
  /// Queries (tokens times heads) that attention handles at once.
  int64_t queryTile;

  /// Writes `from` [rows, columns] transposed into `to`.
  void (*transpose)(const float* from, int64_t fromStride, int64_t rows, int64_t columns, float* to, int64_t toStride);
  /// Transposes columns `range` of x [rows, depth] into `packed`, which holds depth * (rows rounded up to `lanes`).
  void (*packInput)(const float* x, int64_t rows, int64_t depth, Span range, float* packed);
  /// The weights are float32 if `upcastRows` is null. Otherwise they are bf16, and it is scratch space of [kUpcastRows,
  /// depth].
  void (*smallMGemm)(const SmallMGemm& gemm, Span outputs, float* upcastRows);

  /// `queries` counts tokens times heads from the task's first query, and is at most `queryTile` long.
  void (*attend)(const AttentionTask& task, Span queries);
  void (*attendBackward)(const AttentionTask& task, const AttentionGradients& gradients, Span queries);

  void (*rmsNorm)(const float* x, const float* w, int64_t width, float epsilon, float* output);
  void (*rmsNormBackward)(const float* gradOutput, const float* x, const float* w, int64_t width, float epsilon,
                          const float* gradResidual, float* gradW, float* gradX);
  void (*applyRope)(float* head, const float* cos, const float* sin, int64_t half, float direction);
  void (*swiglu)(const float* gateUp, int64_t width, float* output);
  void (*swigluBackward)(const float* gradOutput, const float* gateUp, int64_t width, float* gradGateUp);

  void (*dropout)(const float* x, int64_t width, uint32_t key, Dropout dropout, float* output);

  SoftmaxSummary (*summarize)(const float* logits, int64_t count, float scale);
  void (*logitGradient)(float* logits, int64_t count, float scale, SoftmaxSummary summary, float gradLogprob,
                        float gradEntropy);
  /// `scratch` holds 2 * `count` floats.
  SampledToken (*sampleToken)(const float* logits, int64_t count, const TokenRequest& request, float* scratch);

  double (*sumOfSquares)(const float* values, int64_t count);
  void (*adamw)(const AdamwArrays& arrays, Span range, const AdamwUpdate& update);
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

}  // namespace cohort::cpu
