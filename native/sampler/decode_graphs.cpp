#include "native/sampler/decode_graphs.h"

#include <bit>

namespace cohort {
namespace {

/// Batch sizes are bucketed, because each size costs a capture. Padding is cheap in a small batch, which is bound by
/// reading the weights.
int64_t paddedSize(int64_t rows) {
  constexpr int64_t kSmallest = 8, kStep = 64;
  return rows > kStep ? (rows + kStep - 1) / kStep * kStep : std::bit_ceil<uint64_t>(std::max(rows, kSmallest));
}

/// Padding rows attend to one key, and store theirs in a slot that no page has.
void pad(PackedTokens& tokens, std::vector<int64_t>& slots, int64_t size, int64_t scratchSlot) {
  AttentionLayout& layout = tokens.layout;
  for (int64_t row = std::ssize(slots); row < size; ++row) {
    layout.segments.push_back({{row, 1}, {std::ssize(layout.pages) * layout.pageSize, 1}, true});
    layout.pages.push_back(layout.pages.front());
    tokens.outputs.push_back(row);
    for (auto* values : {&tokens.ids, &tokens.positions}) values->push_back(values->back());
    slots.push_back(scratchSlot);
  }
}

}  // namespace

bool DecodeGraphs::prepare(Weights& weights, int64_t keys) {
  if (!weights.holdsAllLayers()) return false;
  std::vector<const void*> addresses{weights.root().flat().const_data_ptr()};
  for (int64_t layer = 0; layer < decoder_.spec().depth(); ++layer) {
    addresses.push_back(weights.layer(layer, -1).flat().const_data_ptr());
  }
  for (const std::vector<Tensor>& pools : cache_.pools()) {
    for (const Tensor& pool : pools) addresses.push_back(pool.const_data_ptr());
  }
  if (addresses != addresses_ || cache_.pages() != pages_ || keys > keys_) {
    clear();
    capturer_ = decoder_.kernels().graphCapturer(decoder_.headFormat());
    addresses_ = std::move(addresses);
    pages_ = cache_.pages();
    keys_ = std::bit_ceil<uint64_t>(keys);
  }
  return capturer_ != nullptr;
}

void DecodeGraphs::clear() {
  graphs_.clear();
  capturer_.reset();
  addresses_.clear();
}

Tensor DecodeGraphs::decode(Weights& weights, PackedTokens tokens, std::vector<int64_t> slots) {
  const int64_t rows = std::ssize(slots), size = paddedSize(rows);
  pad(tokens, slots, size, cache_.scratchSlot());
  std::vector<int64_t> inputs;
  for (const auto* values : {&tokens.ids, &tokens.positions, &tokens.outputs, &slots}) {
    inputs.insert(inputs.end(), values->begin(), values->end());
  }
  Graph& graph = graphFor(size);
  graph.inputs.copy_(toTensor(inputs, at::kCPU).view({4, size}));
  graph.attention->update(tokens.layout);
  if (!graph.replay) graph.replay = capture(weights, graph);
  graph.replay();
  return graph.hidden.narrow(0, 0, rows);
}

DecodeGraphs::Graph& DecodeGraphs::graphFor(int64_t rows) {
  if (const auto known = graphs_.find(rows); known != graphs_.end()) return known->second;
  const at::TensorOptions onDevice(decoder_.device());
  return graphs_[rows] = {at::empty({4, rows}, onDevice.dtype(at::kLong)),
                          capturer_->planDecode({rows, keys_, cache_.pageSize()}),
                          at::empty({rows, decoder_.spec().width}, onDevice.dtype(decoder_.headFormat().dtype)),
                          {}};
}

GraphReplay DecodeGraphs::capture(Weights& weights, const Graph& graph) {
  // Captures the cache by value, just as the graph captures its addresses.
  const auto updateCache = [cache = cache_, slots = graph.inputs[3]](int64_t layer, size_t index, const Tensor& rows) {
    return cache.store(layer, index, slots, rows);
  };
  const DeviceTokens tokens{graph.inputs[0], graph.inputs[1], graph.inputs[2], {graph.attention, {}, {}, updateCache}};
  return capturer_->capture(
      [this, &weights, tokens, hidden = graph.hidden] { hidden.copy_(decoder_.forward(weights, tokens)); });
}

}  // namespace cohort
