// The slots of recurrent state: who holds each, and which are snapshots that a prefix can be continued from. It knows
// nothing of tensors.
//
// State cannot be truncated, so a cached prefix is of use only up to its last snapshot. Nothing is copied to fork a
// state or to take a snapshot: the next token reads the shared slot, and writes a new one.
#pragma once

#include "native/sampler/block_manager.h"

namespace cohort {

/// The slots for decoding so many rows. The extra ones are for states that are being forked, and for snapshots.
constexpr int64_t statesFor(int64_t rows) { return rows + rows / 4 + 2; }

/// A state is a table of one slot, or an empty one before the first token.
class StateManager {
 public:
  /// Every slot is below this.
  int64_t size() const { return slots_.size(); }
  int64_t used() const { return slots_.used(); }

  BlockTable share(const BlockTable& state) { return slots_.share(state); }
  void release(BlockTable& state) { slots_.release(state); }
  /// Whether `advance` would allocate a slot.
  bool needsSlot(const BlockTable& state) const {
    return state.empty() || slots_.isShared(state[0]) || slots_.prefixOf(state[0]) != 0;
  }
  /// Gives `state` a slot that it may write, and returns the one to read, or -1. See `BlockManager::allocate`.
  int32_t advance(BlockTable& state, int64_t evictFrom) {
    const int32_t from = state.empty() ? -1 : state[0];
    if (!needsSlot(state)) return from;
    if (from >= 0) sources_.push_back(from);
    state = {slots_.allocate(evictFrom)};
    return from;
  }
  /// A slot that a step reads is held until the next is scheduled, so that nothing in the same step overwrites it.
  void releaseSources() { slots_.release(sources_); }

  /// `prefix` is a `BlockManager::prefixOf`.
  void publish(const BlockTable& state, Symbol prefix) { slots_.publish(state, {&prefix, 1}, 0); }
  /// The snapshot after that prefix, which the caller then holds, or an empty table.
  BlockTable find(Symbol prefix) {
    BlockTable state;
    slots_.match(state, {&prefix, 1}, 0);
    return state;
  }

 private:
  BlockManager slots_{1};
  BlockTable sources_;
};

}  // namespace cohort
