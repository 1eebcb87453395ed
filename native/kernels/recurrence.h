// The order in which a pass's tokens go through recurrent state. One form describes prefill, decode and prefix trees.
#pragma once

#include "native/kernels/attention_layout.h"
#include "native/kernels/delta_rule_tasks.h"
#include "native/torch.h"

namespace cohort {

/// A run of a sequence that is being sampled, whose first token is number `position`. Slots of -1 are none.
struct CachedRun {
  Span tokens;
  int64_t position;
  int32_t from, to;
};

/// Runs, sorted so that those of one level need only the states that earlier levels leave.
struct RunLevels {
  std::vector<StateRun> runs;
  std::vector<Span> levels;
  /// The slots that they need, if the states are not cached.
  int64_t slots = 0;
  /// `runs` on the device.
  Tensor onDevice;
};

/// Planned once for all the layers of a pass. The tensors are int32.
struct Recurrence {
  /// For a forest of prefix trees. A branch starts from its parent's state, and going backward their gradients are
  /// summed.
  static Recurrence ofTrees(const AttentionLayout& layout, at::Device device);
  /// For sampling. The runs cover the pass's tokens. One that reads a slot comes after another that writes it.
  static Recurrence ofCached(std::span<const CachedRun> runs, at::Device device);

  /// Copies in a plan with as many runs of one token each, so that a CUDA graph finds it.
  void assign(const Recurrence& other);

  RunLevels forward;
  /// [T, kHistory]: each token's predecessors, oldest first. See `kNoToken`.
  Tensor history;
  /// For sampling, [runs × kHistory, 2]: a row of the cached history, or -1, and the entry of `history` that it gets. A
  /// slot's rows are a ring, so that no row is both read and overwritten.
  Tensor stores;

  /// For trees only.
  RunLevels backward;
  /// The tokens that have token t at place j of their history are `readers` from `readerOffsets[t × kHistory + j]` on.
  Tensor readerOffsets, readers;
  /// [T], int64: a token's descendants end before this token.
  Tensor subtreeEnds;
};

}  // namespace cohort
