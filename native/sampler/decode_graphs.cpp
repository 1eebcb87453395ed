#include "native/sampler/decode_graphs.h"

#include <bit>

namespace cohort {
namespace {

/// A bound this high costs only a larger block table, and spares most runs a second round of captures.
constexpr int64_t kFewestKeys = 4096;

/// Batch sizes are bucketed, because each size costs a capture. Padding is cheap in a small batch, which is bound by
/// reading the weights.
int64_t paddedSize(int64_t rows) {
  constexpr int64_t kSmallest = 8, kStep = 64;
  return rows > kStep ? divideUp(rows, kStep) * kStep : std::bit_ceil<uint64_t>(std::max(rows, kSmallest));
}

/// A run that reads and writes no state.
CachedRun statelessRun(int64_t row) { return {{row, 1}, 0, -1, -1}; }

/// Padding rows attend to one key, and store theirs in a slot that no page has.
void pad(PackedTokens& tokens, std::vector<int64_t>& slots, int64_t size, int64_t scratchSlot) {
  AttentionLayout& layout = tokens.layout;
  for (int64_t row = std::ssize(slots); row < size; ++row) {
    layout.segments.push_back({{row, 1}, {std::ssize(layout.pages) * layout.pageSize, 1}, true});
    layout.pages.push_back(layout.pages.front());
    tokens.outputs.push_back(row);
    for (auto* values : {&tokens.ids, &tokens.positions}) values->push_back(values->back());
    slots.push_back(scratchSlot);
    tokens.runs.push_back(statelessRun(row));
  }
}

}  // namespace

bool DecodeGraphs::prepare(Weights& weights, int64_t keys) {
  if (!weights.holdsAllLayers()) return false;
  std::vector<const void*> addresses{weights.root().flat().const_data_ptr()};
  for (int64_t layer = 0; layer < decoder_.spec().depth(); ++layer) {
    addresses.push_back(weights.layer(layer, -1).flat().const_data_ptr());
  }
  if (addresses != addresses_ || keys > keys_) {
    clear();
    capturer_ = decoder_.graphCapturer();
    addresses_ = std::move(addresses);
    keys_ = std::bit_ceil<uint64_t>(std::max({keys, keys_, kFewestKeys}));
  }
  return capturer_ != nullptr;
}

void DecodeGraphs::clear() {
  graphs_.clear();
  capturer_.reset();
  addresses_.clear();
}

PassResult DecodeGraphs::decode(Weights& weights, PackedTokens tokens, std::vector<int64_t> slots,
                                const Tensor& drawn) {
  const int64_t rows = std::ssize(slots), size = paddedSize(rows);
  pad(tokens, slots, size, cache_.scratchSlot());
  std::vector<int64_t> inputs;
  for (const auto* values : {&tokens.ids, &tokens.positions, &tokens.outputs, &slots, &tokens.ids}) {
    inputs.insert(inputs.end(), values->begin(), values->end());
  }
  Graph& graph = graphFor(size);
  upload(inputs, graph.inputs.view(-1));
  if (Tensor ids = graph.inputs[0]; drawn.defined()) at::index_select_out(ids, drawn, 0, graph.inputs[4]);
  graph.attention->update(tokens.layout);
  if (!graph.replay) graph.replay = capture(weights, graph);
  // Only now, because capturing runs the step, which must not advance the states a second time.
  if (graph.recurrence) graph.recurrence->assign(Recurrence::ofCached(tokens.runs, at::kCPU));
  graph.replay();
  return {graph.result.hidden.narrow(0, 0, rows), graph.result.routes};
}

DecodeGraphs::Graph& DecodeGraphs::graphFor(int64_t rows) {
  if (const auto known = graphs_.find(rows); known != graphs_.end()) return known->second;
  const at::TensorOptions onDevice(decoder_.device());
  std::vector<CachedRun> runs;
  for (int64_t row = 0; row < rows; ++row) runs.push_back(statelessRun(row));
  const bool hasState = isRecurrent(decoder_.spec().layers);
  return graphs_[rows] = {
             at::empty({5, rows}, onDevice.dtype(at::kLong)),
             capturer_->planDecode({rows, keys_, cache_.pageSize()}),
             hasState ? std::make_shared<Recurrence>(Recurrence::ofCached(runs, decoder_.device())) : nullptr,
             {at::empty({rows, decoder_.spec().width}, onDevice.dtype(decoder_.headFormat().dtype)),
              decoder_.openRoutes(rows)},
             {}};
}

GraphReplay DecodeGraphs::capture(Weights& weights, const Graph& graph) {
  const auto cache = [this, slots = graph.inputs[3]](int64_t layer) { return cache_.poolsOf(layer, slots); };
  DeviceTokens tokens{graph.inputs[0], graph.inputs[1], graph.inputs[2], {graph.attention, {}, {}, cache}};
  tokens.layerContext.isInGraph = true, tokens.layerContext.recurrence = graph.recurrence;
  tokens.layerContext.state = [this](int64_t layer) { return cache_.stateOf(layer); };
  tokens.routes = graph.result.routes;
  return capturer_->capture([this, &weights, tokens, hidden = graph.result.hidden] {
    if (tokens.routes.defined()) tokens.routes.fill_(-1);
    hidden.copy_(decoder_.forward(weights, tokens));
  });
}

}  // namespace cohort
