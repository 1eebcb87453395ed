#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <variant>
#include <vector>

#include "native/kernels/delta_rule_tasks.h"
#include "native/torch.h"

namespace cohort {

struct AttentionSpec {
  int64_t heads = 0;
  /// `num_key_value_heads` in transformers.
  int64_t keyHeads = 0;
  int64_t headSize = 0;
  bool queryKeyNorm = false;
  bool qkvBias = false;
  bool outputBias = false;
  /// The query projection also gives each head a gate, whose sigmoid multiplies the head's output.
  bool gated = false;
};

/// Gated DeltaNet, a linear attention with a recurrent state.
using DeltaNetSpec = DeltaNetSizes;

struct MlpSpec {
  /// `intermediate_size` in transformers.
  int64_t width = 0;
  /// SwiGLU, in place of tanh GELU.
  bool gated = true;
  bool bias = false;
};

/// A mixture of SwiGLU experts.
struct ExpertsSpec {
  int64_t experts = 0, perToken = 0;
  /// Of each expert.
  int64_t width = 0;
  /// Whether a token's weights are scaled to add up to 1.
  bool renormalizes = false;
  /// The width of one more expert, which every token uses; 0 for none.
  int64_t sharedWidth = 0;
};

/// Each alternative is a block in native/blocks.
struct LayerSpec {
  std::variant<AttentionSpec, DeltaNetSpec> mixer;
  std::variant<MlpSpec, ExpertsSpec> feedForward;
};

struct NormSpec {
  double epsilon = 1e-6;
  /// LayerNorm with a bias, in place of RMSNorm.
  bool layerNorm = false;
  /// See `RmsNormSettings`.
  bool zeroCentred = false;
};

/// How a frozen projection is held in memory.
struct Quantization {
  WeightFormat format = WeightFormat::Plain;
  /// The values of a row that share a scale.
  int64_t block = 0;
};

/// PEFT's `bias` option. `Adapted` is "lora_only": the biases of the target modules.
enum class TrainedBiases { None, Adapted, All };

/// A LoRA adapter, the same in every layer that has its projections.
struct AdapterSpec {
  int64_t rank = 0;
  double scale = 1;
  double dropout = 0;
  TrainedBiases biases = TrainedBiases::None;
  /// By a projection's slot, the output rows of each target module in it, in order.
  std::map<std::string, std::vector<Span>> outputs = {};
};

/// A vision tower. A patch spans two frames, and 2 x 2 patches merge into one vision token.
struct TowerSpec {
  int64_t width = 0;
  std::vector<LayerSpec> layers;
  NormSpec norm;
  /// A patch's side, in pixels.
  int64_t patch = 0;
  bool patchBias = false;
  /// Side of the attention window, in vision tokens; 0 for none. The blocks in `fullLayers` use full attention.
  int64_t window = 0;
  std::vector<int32_t> fullLayers;
  /// Side of the square grid of learned position embeddings; 0 for none.
  int64_t positionSide = 0;
  /// DeepStack: blocks whose outputs are added to those of the decoder's first layers, each through its own patch
  /// merger.
  std::vector<int32_t> deepstackLayers;
  /// 2-D RoPE frequencies, headSize/4 per axis: first for the patch's row, then for its column.
  std::vector<float> frequencies;
  /// Per-channel normalization of pixels scaled to [0, 1].
  std::vector<float> mean, std;

  /// M-RoPE: the position axis of each of the decoder's frequencies. 0 is time, 1 is height and 2 is width.
  std::vector<int32_t> axes;
  /// The image, video and vision delimiter tokens, which are never sampled.
  std::vector<int32_t> placeholders;

  /// Whether the tower is trained. With LoRA it then has its own adapter, on the blocks only and without dropout.
  bool trained = false;
  std::optional<AdapterSpec> adapter = {};
};

/// A decoder's sizes and blocks. Each model family fills this in from its config.json.
struct ModelSpec {
  int64_t vocabulary = 0;
  /// `hidden_size` in transformers.
  int64_t width = 0;
  std::vector<LayerSpec> layers;
  /// The longest sequence, prompt included.
  int64_t context = 0;

  NormSpec norm;
  bool tiedHead = false;
  /// This token's embedding gets no gradient from lookups, as with transformers' `padding_idx`. -1 for none.
  int64_t paddingToken = -1;

  /// RoPE inverse frequencies, one for each pair of a head's channels that it turns; empty for learned position
  /// embeddings.
  std::vector<float> frequencies;
  /// Multiplies RoPE's cos and sin.
  double rotaryScale = 1;

  /// With an adapter, the rest of the model is a frozen base.
  std::optional<AdapterSpec> adapter = {};
  std::optional<TowerSpec> tower = {};
  /// The value head is always trained, so with LoRA it is stored with the adapter and not with the base.
  bool valueHead = false;
  /// By bucket and slot. A model that has any cannot be trained, except through an adapter.
  std::map<std::pair<int64_t, std::string>, Quantization> quantized = {};

  int64_t depth() const { return std::ssize(layers); }
  bool rotary() const { return !frequencies.empty(); }
  bool trainsTower() const { return tower && tower->trained; }
};

/// A part of the vision tower with its own bucket: the patch embedding, a block or a patch merger.
struct TowerStage {
  enum class Kind { Patches, Block, Merger } kind;
  /// A block's index, or the feature level that a merger produces. The final merger is level 0.
  int64_t index;
};

/// In execution order, which is also bucket order.
std::vector<TowerStage> stagesOf(const TowerSpec& tower);

/// The heads of the layers that attend. They must all be alike, because a pass plans its attention once.
const AttentionSpec& attentionOf(std::span<const LayerSpec> layers);

/// Whether a sequence has recurrent state besides its keys and values.
bool isRecurrent(std::span<const LayerSpec> layers);

/// Which experts a token uses, in each layer that has experts. All zero for a dense model.
struct RouteShape {
  int64_t layers = 0, perToken = 0, experts = 0;

  /// Outside the engine a token's routes are [layers, perToken], in one byte each or in two, little-endian.
  int64_t bytesPerExpert() const { return experts > 256 ? 2 : 1; }
  int64_t bytesPerToken() const { return layers * perToken * bytesPerExpert(); }
};

RouteShape routeShapeOf(std::span<const LayerSpec> layers);

/// Throws if the parts of `spec` do not fit each other. Each block checks its own sizes.
void validate(const ModelSpec& spec);

inline void requireSizes(std::initializer_list<int64_t> sizes) {
  for (const int64_t size : sizes) require(size > 0 && size <= 1 << 24, "the model's sizes must be between 1 and 2^24");
}

/// Validates ids from outside the engine, before anything indexes with them.
inline void requireTokenIds(std::span<const int32_t> ids, const ModelSpec& spec) {
  require(std::ranges::all_of(ids, [&](int32_t id) { return id >= 0 && id < spec.vocabulary; }),
          "a token id is outside the model's vocabulary");
}

/// Checks that `offsets` splits an array of `total` elements into consecutive ranges.
inline void requireOffsets(std::span<const int32_t> offsets, size_t total) {
  require(!offsets.empty() && offsets.front() == 0 && std::ranges::is_sorted(offsets) &&
              static_cast<size_t>(offsets.back()) == total,
          "offsets do not match their array");
}

}  // namespace cohort
