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

  bool rotary() const { return !frequencies.empty(); }
};

}  // namespace cohort
