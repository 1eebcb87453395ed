// Single-threaded vector routines over raw float32 memory. simd/ holds their one source, which is compiled once for
// each instruction set; CpuKernels picks a table at run time and shares the work out among threads.
#pragma once

#include "native/kernels/arguments.h"

namespace cohort::cpu {

/// output [rows, outputs] = x wᵀ + bias + residual, with x as `packInput` left it. Bias and residual may be null.
struct ThinProduct {
  const float* packed;
  const void* w;
  const float* bias;
  const float* residual;
  float* output;
  int64_t rows, depth;
  /// From one row of the output, or of the residual, to the next.
  int64_t stride;
};

/// Ranges of a thin product's outputs run fastest when they start at a multiple of this.
inline constexpr int64_t kThinBlock = 48;
inline constexpr int64_t kWidenedRows = 8;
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

/// Consecutive members of one attention group, for one key head.
struct AttentionTask {
  Span sharedKeys;
  const AttentionMember* members;
  int64_t memberCount;
  int64_t headsPerKey, headSize;
  QueryHeads q, output, logSumExp;
  KeyHead k, v;
};

struct AttentionGradients {
  QueryHeads output, q;
  KeyHead k, v;
  /// Zeroed buffers of this task alone, indexed from the first shared key: other tasks see those keys too.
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
  /// The weights are float32 if `widened` is null. Otherwise they are bf16, and it has room for kWidenedRows of them.
  void (*thinProduct)(const ThinProduct& product, Span outputs, float* widened);

  /// `queries` counts tokens times heads from the task's first query, and is at most `queryTile` long.
  void (*attend)(const AttentionTask& task, Span queries);
  void (*attendBackward)(const AttentionTask& task, const AttentionGradients& gradients, Span queries);

  void (*rmsNorm)(const float* x, const float* w, int64_t width, float epsilon, float* output);
  void (*rmsNormBackward)(const float* gradOutput, const float* x, const float* w, int64_t width, float epsilon,
                          const float* gradResidual, float* gradW, float* gradX);
  void (*rotate)(float* head, const float* cos, const float* sin, int64_t half, float direction);
  void (*swiglu)(const float* gateUp, int64_t width, float* output);
  void (*swigluBackward)(const float* gradOutput, const float* gateUp, int64_t width, float* gradGateUp);

  void (*dropout)(const float* x, int64_t width, uint32_t key, Dropout dropout, float* output);

  SoftmaxSummary (*summarize)(const float* logits, int64_t count, float scale);
  void (*logitGradient)(float* logits, int64_t count, float scale, SoftmaxSummary summary, float gradLogprob,
                        float gradEntropy);
  /// `scratch` holds 2 * `count` floats.
  Draw (*draw)(const float* logits, int64_t count, const DrawRequest& request, float* scratch);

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
