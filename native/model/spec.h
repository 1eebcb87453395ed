#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "native/kernels/arguments.h"
#include "native/model/slots.h"

namespace cohort {

/// `Adapted` is the biases of the adapted modules.
enum class TrainedBiases { None, Adapted, All };

/// A LoRA adapter, the same in every layer.
struct AdapterSpec {
  int64_t rank = 0;
  double scale = 1;
  double dropout = 0;
  TrainedBiases biases = TrainedBiases::None;
  /// For each projection, the outputs of each adapted module in it, in order.
  std::array<std::vector<Span>, kProjections.size()> outputs = {};

  const std::vector<Span>& outputsOf(Projection projection) const { return outputs[projection.index]; }
};

/// A vision tower. It joins two frames into a patch and two by two patches into a cell, and its norms' epsilon is 1e-6.
struct TowerSpec {
  int64_t width = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t mlpWidth = 0;
  /// A patch's side, in pixels.
  int64_t patch = 0;
  bool layerNorm = false;
  bool gatedMlp = true;
  bool patchBias = false;
  /// Above 0, all blocks but `fullLayers` attend within squares of so many cells a side.
  int64_t window = 0;
  std::vector<int32_t> fullLayers;
  /// Of the square of learned positions; 0 for none.
  int64_t positionSide = 0;
  /// Blocks whose outputs are added to those of the decoder's first layers, each through a merger of its own.
  std::vector<int32_t> deepstackLayers;
  /// A quarter of the head size of them. They turn by a patch's row, and then again by its column.
  std::vector<float> frequencies;
  /// For each channel, of pixels from 0 to 1.
  std::vector<float> mean, std;

  /// For each of the decoder's frequencies, what it turns by: 0 is time, 1 the row and 2 the column.
  std::vector<int32_t> axes;
  /// The tokens that stand for pictures or frame them, which are never sampled.
  std::vector<int32_t> placeholders;

  /// Under an adapter, whether it has one of its own. That is on the blocks, and has no dropout.
  bool trained = false;
  std::optional<AdapterSpec> adapter = {};
};

/// A decoder as sizes and features. A model family is one way of filling this in.
struct ModelSpec {
  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t keyHeads = 0;
  int64_t headSize = 0;
  int64_t mlpWidth = 0;
  /// The longest sequence, prompt included.
  int64_t context = 0;

  double normEpsilon = 1e-6;
  /// LayerNorm with a bias, in place of RMSNorm.
  bool layerNorm = false;
  /// SwiGLU, in place of tanh GELU.
  bool gatedMlp = true;
  bool queryKeyNorm = false;
  bool qkvBias = false;
  bool outputBias = false;
  bool mlpBias = false;
  bool tiedHead = false;
  /// Looking this token up sends no gradient to its embedding, as with transformers' `padding_idx`. -1 for none.
  int64_t paddingToken = -1;

  /// headSize / 2 rotary frequencies; none means learned positions.
  std::vector<float> frequencies;
  /// Multiplies the rotation's cos and sin.
  double rotaryScale = 1;

  /// With one, the model is its frozen base.
  std::optional<AdapterSpec> adapter = {};
  std::optional<TowerSpec> tower = {};
  /// It is trained, so under an adapter it is part of that and not of the base.
  bool valueHead = false;

  bool rotary() const { return !frequencies.empty(); }
  bool trainsTower() const { return tower && tower->trained; }
};

/// The part of a tower that has one bucket.
struct TowerStage {
  enum class Kind { Patches, Block, Merger } kind;
  /// A block's number; or a merger's level of the features, which is 0 for the last.
  int64_t index;
};

/// In the order in which they run, which is that of their buckets.
std::vector<TowerStage> stagesOf(const TowerSpec& tower);
/// What a `Layer` needs to know to be one of the tower's blocks.
ModelSpec blocksOf(const TowerSpec& tower);

}  // namespace cohort
