// LoRA: y = W x + scale * B A dropout(x). The update is never folded into W, so the base weights stay unchanged.
#pragma once

#include "native/blocks/block.h"
#include "native/model/buckets.h"

namespace cohort {

/// The LoRA term of one projection in one layer.
class LoraUpdate {
 public:
  LoraUpdate(const BlockPass& pass, const ProjectionSlots& slots, int salt);

  void addTo(const Tensor& output, const Tensor& x) const;
  /// Adds to the gradients of A and B, and to `gradX`.
  void backward(const Tensor& x, const Tensor& gradOutput, const Bucket& gradients, const Tensor& gradX) const;

 private:
  /// Runs of modules that get the same input, so that their A matrices form one GEMM: all modules, or with dropout each
  /// one alone.
  std::vector<Span> runsOfModules() const;
  Tensor dropped(const Tensor& x, int64_t module) const;

  const AdapterSpec& spec_;
  const Kernels& kernels_;
  const Bucket& weights_;
  const ProjectionSlots& slots_;
  const std::vector<Span>& outputs_;
  /// The RNG key of this projection in this layer.
  uint64_t key_;
  const Tensor& dropoutKeys_;
};

/// PEFT's initialization: A is uniform in ±1 / sqrt(inputs), and everything else is 0. It does not depend on the
/// sharding.
void initAdapterWeights(const Buckets& adapter, uint64_t seed);

/// Merges one bucket of an adapter into `values`, which holds `rows` of a base parameter in float32. `spec` is null for
/// a bucket without an adapter.
void mergeInto(const Tensor& values, const Parameter& parameter, Span rows, const AdapterSpec* spec,
               const Bucket& adapter);

}  // namespace cohort
