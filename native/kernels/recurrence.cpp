#include "native/kernels/recurrence.h"

#include <numeric>
#include <unordered_map>

namespace cohort {
namespace {

/// A run, and the run of the same pass that it continues, or -1.
struct Node {
  Span tokens;
  int64_t parent = -1;
};

/// The nodes' indexes, breadth first, so that siblings are adjacent. Fills in `levels`.
std::vector<int64_t> breadthFirst(std::span<const Node> nodes, std::vector<Span>& levels) {
  std::vector<std::vector<int64_t>> children(nodes.size());
  std::vector<int64_t> order;
  for (int64_t i = 0; i < std::ssize(nodes); ++i)
    (nodes[i].parent < 0 ? order : children[nodes[i].parent]).push_back(i);
  for (int64_t start = 0; start < std::ssize(order); start = levels.back().end()) {
    levels.push_back({start, std::ssize(order) - start});
    for (int64_t i = start; i < levels.back().end(); ++i)
      std::ranges::copy(children[order[i]], std::back_inserter(order));
  }
  TORCH_INTERNAL_ASSERT(order.size() == nodes.size());
  return order;
}

/// The entry of `history` for the token at `offset` from a node's first. `beforeRoot(root, offset)` gives it for a
/// token that is not in the pass.
int32_t entryAt(std::span<const Node> nodes, int64_t node, int64_t offset, const auto& beforeRoot) {
  while (offset < 0 && nodes[node].parent >= 0) offset += nodes[node = nodes[node].parent].tokens.length;
  return offset >= 0 ? nodes[node].tokens.start + offset : beforeRoot(node, offset);
}

std::vector<int32_t> historyOf(std::span<const Node> nodes, const auto& beforeRoot) {
  std::vector<int32_t> history;
  for (int64_t node = 0; node < std::ssize(nodes); ++node) {
    const Span tokens = nodes[node].tokens;
    history.resize(std::max<size_t>(history.size(), tokens.end() * kHistory));
    for (int64_t i = 0; i < tokens.length * kHistory; ++i) {
      history[tokens.start * kHistory + i] = entryAt(nodes, node, i / kHistory + i % kHistory - kHistory, beforeRoot);
    }
  }
  return history;
}

StateRun runOf(Span tokens, int32_t from, int32_t sources, int32_t to) {
  return {static_cast<int32_t>(tokens.start), static_cast<int32_t>(tokens.length), from, sources, to};
}

std::vector<Node> nodesOf(const AttentionLayout& layout) {
  std::vector<Node> nodes;
  // The nodes that have children, each with the end of its descendants.
  std::vector<std::pair<int64_t, int64_t>> open;
  for (const auto& [queries, keys, causal] : layout.segments) {
    while (!open.empty() && open.back().second <= queries.start) open.pop_back();
    if (causal) {
      nodes.push_back({queries, open.empty() ? -1 : open.back().first});
    } else {
      open.emplace_back(std::ssize(nodes) - 1, queries.end());
    }
  }
  return nodes;
}

void addReaders(Recurrence& plan, const std::vector<int32_t>& history, at::Device device) {
  std::vector<int32_t> offsets(history.size() + 1);
  const auto listOf = [&](size_t i) { return history[i] * kHistory + i % kHistory; };
  for (size_t i = 0; i < history.size(); ++i) {
    if (history[i] >= 0) ++offsets[listOf(i) + 1];
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  std::vector<int32_t> readers(offsets.back()), next = offsets;
  for (size_t i = 0; i < history.size(); ++i) {
    if (history[i] >= 0) readers[next[listOf(i)]++] = i / kHistory;
  }
  plan.readerOffsets = toTensor(offsets, device), plan.readers = toTensor(readers, device);
}

std::vector<int64_t> subtreeEndsOf(std::span<const Node> nodes, int64_t tokens) {
  std::vector<int64_t> ofNode(nodes.size()), ends(tokens);
  for (int64_t i = std::ssize(nodes) - 1; i >= 0; --i) {
    const auto [own, parent] = nodes[i];
    ofNode[i] = std::max(ofNode[i], own.end());
    std::fill_n(ends.begin() + own.start, own.length, ofNode[i]);
    if (parent >= 0) ofNode[parent] = std::max(ofNode[parent], ofNode[i]);
  }
  return ends;
}

}  // namespace

Recurrence Recurrence::ofTrees(const AttentionLayout& layout, at::Device device) {
  const std::vector<Node> nodes = nodesOf(layout);
  Recurrence plan;
  RunLevels &forward = plan.forward, &backward = plan.backward;
  const std::vector<int64_t> order = breadthFirst(nodes, forward.levels);
  // Going forward a parent has a slot, and going backward a child has.
  std::vector<int32_t> slotOf(nodes.size(), -1), placeOf(nodes.size());
  for (const int64_t index : order) {
    const auto [tokens, parent] = nodes[index];
    placeOf[index] = std::ssize(forward.runs);
    if (parent >= 0 && slotOf[parent] < 0) {
      forward.runs[placeOf[parent]].to = slotOf[parent] = forward.slots++;
      backward.runs[placeOf[parent]].from = backward.slots;
    }
    if (parent >= 0) ++backward.runs[placeOf[parent]].sources;
    forward.runs.push_back(runOf(tokens, parent < 0 ? -1 : slotOf[parent], parent >= 0, -1));
    backward.runs.push_back(runOf(tokens, -1, 0, parent < 0 ? -1 : backward.slots++));
  }
  backward.levels.assign(forward.levels.rbegin(), forward.levels.rend());
  for (RunLevels* way : {&forward, &backward}) way->onDevice = toTensor(way->runs, device);
  const std::vector<int32_t> history = historyOf(nodes, [](int64_t, int64_t) { return kNoToken; });
  plan.history = toTensor(history, device).view({-1, kHistory});
  addReaders(plan, history, device);
  plan.subtreeEnds = toTensor(subtreeEndsOf(nodes, layout.queries()), device);
  return plan;
}

Recurrence Recurrence::ofCached(std::span<const CachedRun> runs, at::Device device) {
  std::unordered_map<int32_t, int64_t> writerOf;
  for (int64_t i = 0; i < std::ssize(runs); ++i) {
    if (runs[i].to >= 0) TORCH_INTERNAL_ASSERT(writerOf.emplace(runs[i].to, i).second);
  }
  std::vector<Node> nodes;
  for (const auto& [tokens, position, from, to] : runs) {
    const auto writer = from == to ? writerOf.end() : writerOf.find(from);
    nodes.push_back({tokens, writer == writerOf.end() ? -1 : writer->second});
  }
  const auto rowOf = [](int32_t slot, int64_t position) -> int32_t { return slot * kHistory + position % kHistory; };
  const auto beforeRoot = [&](int64_t root, int64_t offset) {
    const int64_t position = runs[root].position + offset;
    return position < 0 ? kNoToken : COHORT_CACHED_ROW(rowOf(runs[root].from, position));
  };

  Recurrence plan;
  std::vector<int32_t> stores;
  for (const int64_t index : breadthFirst(nodes, plan.forward.levels)) {
    const auto& [tokens, position, from, to] = runs[index];
    plan.forward.runs.push_back(runOf(tokens, from, from >= 0, to));
    for (int64_t offset = tokens.length - kHistory; offset < tokens.length; ++offset) {
      const bool isStored = to >= 0 && position + offset >= 0 && (offset >= 0 || from != to);
      stores.insert(stores.end(),
                    {isStored ? rowOf(to, position + offset) : -1, entryAt(nodes, index, offset, beforeRoot)});
    }
  }
  plan.forward.onDevice = toTensor(plan.forward.runs, device);
  plan.history = toTensor(historyOf(nodes, beforeRoot), device).view({-1, kHistory});
  plan.stores = toTensor(stores, device).view({-1, 2});
  return plan;
}

void Recurrence::assign(const Recurrence& other) {
  TORCH_INTERNAL_ASSERT(other.forward.levels.size() == 1 && other.history.sizes() == history.sizes());
  forward.runs = other.forward.runs;
  upload(forward.runs, forward.onDevice);
  upload(toVector<int32_t>(other.history), history.view(-1));
  upload(toVector<int32_t>(other.stores), stores.view(-1));
}

}  // namespace cohort
