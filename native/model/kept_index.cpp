#include "native/model/kept_index.h"

#include "native/kernels/counter_rng.h"

namespace cohort {

size_t KeptIndex::KeyHash::operator()(const Key& key) const { return foldIn(foldIn(0, key.first), key.second); }

bool KeptIndex::has(Node node) const {
  return node.id == 0 || (node.slot < slots() && entries_[node.slot].id == node.id);
}

std::optional<KeptIndex::Node> KeptIndex::follow(Node parent, Symbol symbol, int64_t row) {
  const auto found = slots_.find({parent.id, symbol});
  if (found == slots_.end()) return std::nullopt;
  Entry& entry = entries_[found->second];
  entry.row = std::min(entry.row, row);
  return Node{found->second, entry.id};
}

std::optional<KeptIndex::Node> KeptIndex::add(Node parent, Symbol symbol, int64_t row) {
  if (row < firstEvicted_ && free_.empty() && slots() == capacity_) evictLast(row);
  if (row >= firstEvicted_ || !has(parent)) return std::nullopt;
  if (free_.empty()) free_.push_back(slots()), entries_.emplace_back();
  const Node node{free_.back(), ++lastId_};
  free_.pop_back();
  entries_[node.slot] = {{parent.id, symbol}, node.id, row};
  slots_.emplace(entries_[node.slot].key, node.slot);
  return node;
}

void KeptIndex::evictLast(int64_t row) {
  firstEvicted_ = row;
  for (const Entry& entry : entries_) firstEvicted_ = std::max(firstEvicted_, entry.row);
  for (int64_t slot = 0; slot < slots(); ++slot) {
    if (entries_[slot].row < firstEvicted_) continue;
    slots_.erase(entries_[slot].key);
    entries_[slot].id = 0;
    free_.push_back(slot);
  }
}

std::optional<std::vector<int64_t>> KeptIndex::find(std::span<const Symbol> symbols) const {
  std::vector<int64_t> path;
  for (const Symbol symbol : symbols) {
    const auto found = slots_.find({path.empty() ? 0 : entries_[path.back()].id, symbol});
    if (found == slots_.end()) return std::nullopt;
    path.push_back(found->second);
  }
  return path;
}

void KeptIndex::clear() {
  entries_.clear(), free_.clear(), slots_.clear();
  firstEvicted_ = INT64_MAX;
}

}  // namespace cohort
