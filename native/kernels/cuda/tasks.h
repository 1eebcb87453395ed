// The arguments of our CUDA kernels, as plain data. The host code fills them in, and the files of gpu/ launch them.
// Neither this file nor those include libtorch, so nvcc compiles them in seconds.
#pragma once

#include <variant>

#include "native/kernels/cuda/attention_tasks.h"
#include "native/kernels/delta_rule_tasks.h"

namespace cohort::cuda {

struct NormTask {
  Format format;
  const void *x, *w;
  void* output;
  int32_t rows, width;
  float epsilon;
  bool isZeroCentred;
};

/// Each of `parts` thread blocks sums the weight's gradient over its rows. Atomic adds would not be deterministic.
struct NormBackwardTask {
  /// The sums are in shared memory.
  static constexpr int kMaxWidth = 11 * 1024;

  Format format;
  /// `gradResidual` may be null.
  const void *gradOutput, *x, *w, *gradResidual;
  void* gradX;
  /// [parts, width]
  float* partialSums;
  int32_t rows, width, parts;
  float epsilon;
  bool isZeroCentred;
};

/// Adds the column sums of `partialSums` [parts, width] to `target`.
struct ColumnSumTask {
  const float* partialSums;
  float* target;
  int32_t parts, width;
};

/// See `HeadTransform`. Up to a warp works on each head, with one access to each half for each lane.
struct HeadArguments {
  static constexpr int kThreads = 256;
  static constexpr bool handles(int64_t size, int64_t turned) {
    return size % 2 == 0 && (size <= 64 || (size % 16 == 0 && turned % 8 == 0 && size <= 256));
  }

  Format format;
  /// [tokens, (1 + hasGates) * queryHeads + 2 * keyHeads, size]
  void* heads;
  /// Any of these pairs may be null.
  const void *queryNorm, *keyNorm;
  void *unnormedQueries, *unnormedKeys;
  const float *cos, *sin;
  int32_t tokens, queryHeads, keyHeads, size;
  /// The pairs of channels that RoPE turns.
  int32_t turned;
  float epsilon;
  bool isZeroCentred, hasGates;
};

struct HeadsTask : HeadArguments {
  /// Null without a KV cache.
  const int64_t* slots;
  Pool keys, values;
};

struct HeadsBackwardTask : HeadArguments {
  /// [2, parts, size], for the two norms' weights. `parts` is a multiple of the query and key heads together.
  float* partialSums;
  int32_t parts;
};

struct SwigluTask {
  Format format;
  const void* gateUp;
  void* output;
  int32_t rows, width;
};

struct SwigluBackwardTask {
  Format format;
  const void *gradOutput, *gateUp;
  void* gradGateUp;
  int32_t rows, width;
};

/// See `Kernels::gate`. If `gradOutput` is not null, `output` gets the gradient of x instead.
struct GateTask {
  Format format;
  const void *x, *gradOutput;
  Heads gates;
  void *output, *gradGates;
  int32_t tokens, heads, size;
  GateKind kind;
};

struct DropoutTask {
  Format format;
  const void* x;
  void* output;
  const int64_t* keys;
  int32_t rows, width;
  uint32_t salt, keepThreshold;
  float scale;
};

/// The factors are worked out on the host, in double precision.
struct AdamwTask {
  Format format;
  float *weights, *gradient, *firstMoment, *secondMoment;
  int64_t count;
  float gradientScale, oneMinusBeta1, beta2, oneMinusBeta2, inverseRootCorrection, epsilon, decay, stepSize;
};

/// output = x wᵀ + bias + residual in bfloat16, for so few rows that reading `w` is all the work.
struct SmallGemmTask {
  /// The rows and outputs of a thread block, and the step along the inputs.
  static constexpr int kRows = 16, kOutputs = 16, kInputs = 64;

  /// The last two may be null.
  const void *x, *w, *bias, *residual;
  void* output;
  int32_t rows, outputs, inputs;
};

/// The same in tiles, for one tile of rows. The inputs are cut into `parts`, so that there are enough thread blocks.
struct TiledGemmTask : SmallGemmTask {
  static constexpr int kTile = 64, kMaxParts = 8;

  /// [parts, rows, outputs], which a second kernel sums. Null for one part with no bias and no residual.
  float* partialSums;
  int32_t parts;
};

/// See `Kernels::addLowRank`. In bfloat16, with a rank that is a multiple of 4, and modules aligned to 8 columns.
struct LowRankTask {
  static constexpr int kMaxModules = 4, kRows = 16;

  const void *low, *b;
  void* output;
  int32_t rows, width, rank, modules;
  int32_t starts[kMaxModules], lengths[kMaxModules];
  float scale;
};

struct DequantizeTask {
  bool bfloat16;
  WeightData w;
  void* output;
  int64_t count;
};

/// output = x wᵀ + bias + residual, with a matrix of `outputs` rows for each group of x's rows. Reading the weights is
/// most of the work, and they may be quantised.
struct GroupedGemmTask {
  /// With tensor cores: the step along the inputs, and the rows that use one read of the weights.
  static constexpr int kInputs = 64, kRows = 32;

  bool bfloat16, usesTensorCores;
  /// The last two may be null.
  const void *x, *bias, *residual;
  WeightData w;
  void* output;
  /// Null for a single group.
  const int32_t* ends;
  int32_t groups, rows, outputs;
};

struct RouteTask {
  bool bfloat16, renormalizes;
  const void* logits;
  int32_t* routes;
  float* weights;
  int32_t tokens, experts, perToken;
};

/// See `ExpertGroups`.
struct GroupTask {
  const int32_t* routes;
  int64_t *pairs, *tokens, *rows;
  int32_t* ends;
  int32_t count, experts, perToken;
};

struct CombineTask {
  Format format;
  /// `residual` and `weights` may be null.
  const void *x, *residual;
  const int64_t* rows;
  const float* weights;
  void* output;
  int32_t tokens, width, perToken;
};

// DeltaNet's tensors are always aligned to 16 bytes.

/// The forward pass, or with `gradInput` the first step of the backward pass.
struct ConvolveTask : Convolution {
  bool bfloat16;
  /// For the history in the KV cache, as in `Pool::current`.
  const PoolLocation* location;
};

/// See `Recurrence::stores`.
struct StoreHistoryTask : ConvolveTask {
  const int32_t* stores;
  int32_t count;
};

/// The second step of the backward pass.
struct TapsBackwardTask : ConvolveTask {
  /// [parts, kTaps, channels]
  float* partialSums;
  int32_t parts;
};

struct SweepTask : Sweep {
  bool bfloat16;
  const PoolLocation* location;
};

struct SweepSumsTask : SweepSums {
  bool bfloat16;
};

struct ScoreTask {
  Format format;
  const void* logits;
  const int64_t* targets;
  float *logprobs, *entropies, *logSumExps;
  int32_t rows, vocabulary;
  /// 1 / temperature.
  float scale;
};

/// Overwrites the logits with their gradient.
struct ScoreBackwardTask {
  Format format;
  void* logits;
  const int64_t* targets;
  /// The last may be null.
  const float *entropies, *logSumExps, *gradLogprobs, *gradEntropies;
  int32_t rows, vocabulary;
  float scale;
};

/// A `TokenRequest` whose id lists are spans of one array shared by all rows.
struct PackedRequest {
  SamplingFilters filters;
  uint64_t key;
  /// In the task's `ids`.
  Span seen, banned;
};

struct SampleTask {
  Format format;
  void* logits;
  const PackedRequest* requests;
  const int32_t* ids;
  /// [rows, vocabulary], for the rows that have a repetition penalty. Null if none has.
  float* scratch;
  SampledToken* samples;
  int64_t* tokens;
  int32_t rows, vocabulary;
};

using Task = std::variant<NormTask, NormBackwardTask, ColumnSumTask, HeadsTask, HeadsBackwardTask, SwigluTask,
                          SwigluBackwardTask, DropoutTask, AdamwTask, SmallGemmTask, TiledGemmTask, LowRankTask,
                          ScoreTask, ScoreBackwardTask, SampleTask, DecodeTask, PlainDecodeTask, MergeTask,
                          TreeForwardTask, TreeQueryGradientTask, TreeKeyGradientTask, TreeSumTask, GateTask,
                          DequantizeTask, GroupedGemmTask, RouteTask, GroupTask, CombineTask, ConvolveTask,
                          StoreHistoryTask, TapsBackwardTask, SweepTask, SweepSumsTask>;

}  // namespace cohort::cuda
