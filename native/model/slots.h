#pragma once

#include <array>
#include <string_view>

namespace cohort {

/// A parameter's role in its bucket. `Qkv` stacks the three projections, and a gated `Up` stacks gate on up.
/// An adapter's A and B are stacked in the same way, for the modules that it adapts.
enum class Slot {
  Embedding,
  Positions,
  Head,
  FinalNorm,
  FinalNormBias,
  AttentionNorm,
  AttentionNormBias,
  Qkv,
  QkvBias,
  QueryNorm,
  KeyNorm,
  Output,
  OutputBias,
  MlpNorm,
  MlpNormBias,
  Up,
  UpBias,
  Down,
  DownBias,
  QkvA,
  QkvB,
  OutputA,
  OutputB,
  UpA,
  UpB,
  DownA,
  DownB,
  EmbeddingBias,
  Value,
  ValueBias,
};

/// In the order of `Slot`.
inline constexpr auto kSlotNames = std::to_array<std::string_view>(
    {"embedding",   "positions", "head",      "finalNorm", "finalNormBias", "attentionNorm", "attentionNormBias",
     "qkv",         "qkvBias",   "queryNorm", "keyNorm",   "output",        "outputBias",    "mlpNorm",
     "mlpNormBias", "up",        "upBias",    "down",      "downBias",      "qkvA",          "qkvB",
     "outputA",     "outputB",   "upA",       "upB",       "downA",         "downB",         "embeddingBias",
     "value",       "valueBias"});

/// One of a layer's four products.
struct Projection {
  /// Its place in `kProjections`.
  int index;
  Slot weight, bias, a, b;
};

inline constexpr Projection kQkv{0, Slot::Qkv, Slot::QkvBias, Slot::QkvA, Slot::QkvB};
inline constexpr Projection kOutput{1, Slot::Output, Slot::OutputBias, Slot::OutputA, Slot::OutputB};
inline constexpr Projection kUp{2, Slot::Up, Slot::UpBias, Slot::UpA, Slot::UpB};
inline constexpr Projection kDown{3, Slot::Down, Slot::DownBias, Slot::DownA, Slot::DownB};
inline constexpr std::array kProjections{kQkv, kOutput, kUp, kDown};

}  // namespace cohort
