// The tensors that the kernels take and give. kernels.h explains the letters of the shapes.
#pragma once

#include "native/kernels/recurrence.h"

namespace cohort {

/// q is [T, H, d]; k and v are [keys, KV, d]. Only the last dimension has to be contiguous.
struct Qkv {
  Tensor q, k, v;

  void zero() const { q.zero_(), k.zero_(), v.zero_(); }
};

struct AttentionResult {
  Tensor output;     ///< [T, H, d]
  Tensor logSumExp;  ///< [T, H], float32
};

/// One layer's part of the KV cache, as a pass sees it.
struct CachePools {
  /// Each [slots, heads, size]. For attention, the keys and the values. For DeltaNet, which has a slot for each
  /// sequence, the convolution's history and the state.
  std::span<const Tensor> pools;
  /// For attention, where each of the pass's tokens is stored.
  Tensor slots;
  /// Each pool's address and head stride, as int64 on the device. A CUDA graph reads these when it is replayed, so it
  /// outlives the pools. May be undefined outside a graph.
  Tensor locations = {};
};

/// The values of `CachePools::locations`.
inline std::vector<int64_t> locationsOf(std::span<const Tensor> pools) {
  std::vector<int64_t> locations;
  for (const Tensor& pool : pools)
    locations.insert(locations.end(), {reinterpret_cast<int64_t>(pool.data_ptr()), pool.stride(1)});
  return locations;
}

/// What comes between the QKV projection and attention: an RMSNorm on each query and key, and then RoPE.
struct HeadTransform {
  int64_t queryHeads, keyHeads;
  /// [T, n], float32; undefined without RoPE. RoPE turns a head's first 2n channels.
  Tensor cos, sin;
  /// Undefined without the norms.
  Tensor queryNorm = {}, keyNorm = {};
  RmsNormSettings norm = {};
  /// Contiguous [T, heads, d]: the norms' inputs, which the forward pass saves here if they are defined.
  Tensor unnormedQueries = {}, unnormedKeys = {};
  /// Whether each query head is followed by the gate of its output.
  bool hasGates = false;

  /// `heads` is [T, H + 2 KV, d], or with gates [T, 2 H + 2 KV, d].
  Qkv split(const Tensor& heads) const {
    const std::vector<Tensor> parts = heads.split_with_sizes({(1 + hasGates) * queryHeads, keyHeads, keyHeads}, 1);
    return {hasGates ? heads.slice(1, 0, 2 * queryHeads, 2) : parts[0], parts[1], parts[2]};
  }
  /// The pairs of channels that RoPE turns.
  int64_t turned() const { return cos.defined() ? cos.size(1) : 0; }
  Tensor gates(const Tensor& heads) const { return heads.slice(1, 1, 2 * queryHeads, 2); }
};

/// A weight [rows, columns] that may be quantised. `values` then has its codes as bytes.
struct WeightMatrix {
  Tensor values;
  /// [rows, blocks], float32; undefined if it is not quantised.
  Tensor scales;
  int64_t columns;

  WeightFormat format() const {
    return !scales.defined() ? WeightFormat::Plain : values.size(1) == columns ? WeightFormat::Fp8 : WeightFormat::Nf4;
  }
  int64_t rows() const { return values.size(0); }
  WeightMatrix narrow(Span span) const {
    return {values.narrow(0, span.start, span.length),
            scales.defined() ? scales.narrow(0, span.start, span.length) : scales, columns};
  }
  WeightData data() const {
    const bool isPlain = !scales.defined();
    return {format(), values.const_data_ptr(), isPlain ? nullptr : scales.const_data_ptr<float>(),
            static_cast<int32_t>(columns), static_cast<int32_t>(isPlain ? columns : columns / scales.size(1))};
  }
};

/// What DeltaNet's projections give, and the parameters that turn it into the delta rule's inputs. With nk key heads of
/// size dk and nv value heads of size dv, there are C = 2 nk dk + nv dv channels.
struct ConvolutionInputs {
  DeltaNetSizes sizes;
  /// [T, C], some columns of a wider tensor.
  Tensor qkv;
  /// [kTaps, C]
  Tensor weight;
  /// [T, 2 nv]: the logits of beta, and then those of the time step.
  Tensor gates;
  /// Each with nv elements: `A_log` and `dt_bias` in transformers.
  Tensor logRate, timeBias;
};

struct DeltaRuleInputs {
  DeltaNetSizes sizes;
  /// [T, C]: all queries, all keys and all values.
  Tensor qkv;
  /// [T, nv], float32.
  Tensor beta, logDecay;

  /// Views of [T, C] as [T, heads, size].
  Qkv split(const Tensor& channels) const {
    const int64_t keys = sizes.keyHeads * sizes.keySize;
    const std::vector<Tensor> parts = channels.split_with_sizes({keys, keys, channels.size(1) - 2 * keys}, 1);
    return {parts[0].unflatten(1, {-1, sizes.keySize}), parts[1].unflatten(1, {-1, sizes.keySize}),
            parts[2].unflatten(1, {-1, sizes.valueSize})};
  }
};

/// Each [T, nv, dv].
struct DeltaRuleResult {
  Tensor output;
  /// Each value, less what the state already held for its key. With it the backward pass needs no saved state.
  Tensor residual;
};

struct DeltaRuleGradients {
  Tensor qkv, logBeta, logDecay;
};

/// The T × k pairs of a token and one of its experts, sorted by expert. The grouped products have a row for each.
struct ExpertGroups {
  /// [T k], int64: each row's pair, which is its token × k + its choice, and its token.
  Tensor pairs, tokens;
  /// [T, k], int64: each pair's row.
  Tensor rows;
  /// [experts], int32: where each expert's rows end.
  Tensor ends;
  /// If so, the host must not read `ends`.
  bool isInGraph = false;

  int64_t experts() const { return ends.size(0); }
  /// Each expert's rows. It waits for the device.
  std::vector<Span> spans() const {
    std::vector<Span> spans;
    for (int64_t start = 0; const int32_t end : toVector<int32_t>(ends))
      spans.push_back({start, end - start}), start = end;
    return spans;
  }
};

}  // namespace cohort
