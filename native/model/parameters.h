// Parameters lie in flat buckets: bucket 0 holds what is outside the layers, and bucket n + 1 holds layer n.
// The stages of a vision tower follow as further layers.
// Weights, gradients and Adam's moments all have this one layout, so a bucket can be updated, read or sent whole.
#pragma once

#include <array>
#include <memory>

#include "native/model/spec.h"
#include "native/torch.h"

namespace cohort {

/// Views into one flat tensor. A slot that the model lacks is undefined; a tied head is the embedding.
class Bucket {
 public:
  const Tensor& operator[](Slot slot) const { return views_[static_cast<size_t>(slot)]; }
  const Tensor& flat() const { return flat_; }
  /// These views, with the adapter's added. Its biases hide the base's.
  Bucket with(const Bucket& adapter) const;

 private:
  friend class BucketLayout;
  Tensor flat_;
  std::array<Tensor, kSlotNames.size()> views_;
};

class BucketLayout {
 public:
  static BucketLayout outer(const ModelSpec& spec);
  static BucketLayout layer(const ModelSpec& spec);
  static BucketLayout towerStage(const ModelSpec& spec, TowerStage stage);
  /// What an adapter adds to this bucket of its base. A bias that it trains, even in part, it holds whole.
  BucketLayout adapted(const AdapterSpec& adapter) const;
  /// Its weight lies as a vector, after all else.
  void addValueHead(int64_t width);

  /// Adds zeros at the end, so that the bucket divides into aligned shards.
  void padFor(int64_t ranks);

  int64_t size() const { return size_ + padding_; }
  int64_t unpaddedSize() const { return size_; }
  /// Matrices come first and end here; weight decay spares the norms and biases after them.
  int64_t matrixEnd() const { return matrixEnd_; }
  Bucket view(const Tensor& flat) const;

  struct Entry {
    Slot slot;
    int64_t offset;
    std::vector<int64_t> shape;
  };
  /// Null if the model lacks the slot.
  const Entry* find(Slot slot) const;

 private:
  void add(Slot slot, std::vector<int64_t> shape, bool present = true);

  std::vector<Entry> entries_;
  int64_t size_ = 0;
  int64_t padding_ = 0;
  int64_t matrixEnd_ = 0;
};

/// One for each bucket. Shared, because a base can outlive the engine that read it.
using Layouts = std::shared_ptr<const std::vector<BucketLayout>>;

/// Without any adapter. Throws if `spec` is not a possible model.
Layouts layoutOf(const ModelSpec& spec, int64_t ranks = 1);
/// Of the adapter if there is one, and otherwise of the model. A frozen tower has no buckets here.
Layouts trainedLayoutOf(const ModelSpec& spec, int64_t ranks = 1);
/// Null if the bucket has none.
const AdapterSpec* adapterOf(const ModelSpec& spec, int64_t bucket);

using Parameters = std::vector<Bucket>;

}  // namespace cohort
