// Parameters are stored in flat buckets, like FSDP's flat parameters. Weights, gradients and Adam moments share one
// layout, so a bucket can be updated, read or sent as one tensor.
#pragma once

#include <memory>
#include <string_view>

#include "native/model/spec.h"
#include "native/torch.h"

namespace cohort {

enum class ParameterKind {
  /// A matrix that LoRA can adapt.
  Projection,
  /// One such matrix for each expert, stacked.
  ExpertProjections,
  /// Any other matrix, such as an embedding.
  Matrix,
  LoraA,
  Vector,
  NormBias,
  ProjectionBias,
};

struct Parameter {
  /// Its name within its bucket.
  std::string slot;
  ParameterKind kind;
  std::vector<int64_t> shape;
  /// If it stacks the parameters of several modules, the rows of each.
  std::vector<int64_t> modules = {};
  /// How many times those repeat.
  int64_t experts = 1;
  Quantization quantization = {};

  bool isProjection() const { return kind == ParameterKind::Projection || kind == ParameterKind::ExpertProjections; }
  /// For a quantised matrix. Its codes are followed by its scales.
  int64_t codeBytesPerRow() const { return quantization.format == WeightFormat::Nf4 ? shape[1] / 2 : shape[1]; }
  int64_t scalesPerRow() const { return shape[1] / quantization.block; }
};

/// The slots of a projection. LoRA's A and B matrices are stacked like its weight, over the target modules or experts.
struct ProjectionSlots {
  std::string weight, scales, bias, a, b;

  explicit ProjectionSlots(const std::string& slot)
      : weight(slot), scales(slot + "Scales"), bias(slot + "Bias"), a(slot + "A"), b(slot + "B") {}
};

/// Views into one flat tensor.
class Bucket {
 public:
  /// Undefined if the bucket lacks the slot.
  const Tensor& operator[](std::string_view slot) const;
  const Tensor& flat() const { return flat_; }
  /// These views combined with the adapter's. The adapter's biases override the base's.
  Bucket with(const Bucket& adapter) const;

 private:
  friend class BucketLayout;
  using Views = std::vector<std::pair<std::string, Tensor>>;

  Tensor flat_;
  std::shared_ptr<const Views> views_ = std::make_shared<Views>();
};

class BucketLayout {
 public:
  struct Entry : Parameter {
    int64_t offset = 0;
  };

  /// Offsets count elements of `elementSize` bytes, in which a quantised matrix lies as bytes.
  explicit BucketLayout(std::vector<Parameter> parameters = {}, int64_t elementSize = sizeof(float));

  /// The layout of the adapter for this base bucket. It holds a full copy of any bias that it trains, even partly.
  BucketLayout adapted(const AdapterSpec& adapter) const;
  /// Appends a vector.
  void add(const Parameter& parameter);
  /// Adds zeros at the end, so that the bucket divides into aligned shards.
  void padFor(int64_t ranks);

  int64_t size() const { return size_ + padding_; }
  int64_t unpaddedSize() const { return size_; }
  /// Matrices come first and end at this offset. The norms and biases after them get no weight decay.
  int64_t matrixEnd() const { return matrixEnd_; }
  Bucket view(const Tensor& flat) const;

  const std::vector<Entry>& entries() const { return entries_; }
  /// Null if the bucket lacks the slot.
  const Entry* find(std::string_view slot) const;

 private:
  std::vector<Entry> entries_;
  int64_t elementSize_;
  int64_t size_ = 0;
  int64_t padding_ = 0;
  int64_t matrixEnd_ = 0;
};

/// One layout per bucket. Shared, because a base model can outlive the engine that read it.
using Layouts = std::shared_ptr<const std::vector<BucketLayout>>;

using Parameters = std::vector<Bucket>;

}  // namespace cohort
