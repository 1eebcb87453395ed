// One picture as the tower's tokens. Patches come in fours that make a cell, and cells window by window.
#pragma once

#include "native/model/layer.h"
#include "native/vision/picture.h"

namespace cohort {

class Patches {
 public:
  Patches(const Picture& picture, const TowerSpec& tower, const Kernels& kernels, at::TensorOptions activations);

  /// [patches, 3 * 2 * patch * patch], normalised.
  Tensor pixels() const;
  /// For a block that attends within windows, or within a whole pair of frames.
  const Positioned& positioned(bool inWindows) const { return inWindows ? windows_ : frames_; }

  /// Adds each patch's point of the learned square of positions, interpolated.
  void addLearnedPositions(const Tensor& x, const Tensor& table) const;
  void addLearnedPositionGradient(const Tensor& gradTable, const Tensor& gradX) const;

  /// From one row for each cell in this order to the prompt's order, and back.
  Tensor toPromptOrder(const Tensor& cells) const { return at::empty_like(cells).index_copy_(0, order_, cells); }
  Tensor fromPromptOrder(const Tensor& cells) const { return cells.index_select(0, order_); }

 private:
  /// The table's four rows around each patch, [patches] each, and their shares, [patches, 1].
  std::vector<std::pair<Tensor, Tensor>> corners() const;

  const Picture& picture_;
  const TowerSpec& tower_;
  Grid grid_;
  at::TensorOptions activations_;
  /// For each cell, its place in the prompt's order; for each patch, its row and column.
  Tensor order_, rows_, columns_;
  Positioned windows_, frames_;
};

}  // namespace cohort
