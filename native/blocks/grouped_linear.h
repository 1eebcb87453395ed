// A linear projection for each expert, with its LoRA term if the adapter targets it.
#pragma once

#include "native/blocks/block.h"

namespace cohort {

/// Its inputs and outputs have a row for each row of the `ExpertGroups`.
class GroupedLinear {
 public:
  /// `modules` gives the outputs of each fused module of one expert.
  GroupedLinear(const std::string& slot, int64_t experts, std::vector<int64_t> modules, int64_t inputs)
      : slots_(slot), experts_(experts), modules_(std::move(modules)), inputs_(inputs) {}

  void declare(std::vector<Parameter>& parameters) const;
  Tensor forward(const BlockPass& pass, const Tensor& x, const ExpertGroups& groups) const;
  /// Adds to those of `gradients` that are defined, and returns the input's gradient.
  Tensor backward(const BlockPass& pass, const LazyInput& x, const Tensor& gradOutput, const ExpertGroups& groups,
                  const Bucket& gradients) const;

 private:
  WeightMatrix weightOf(const BlockPass& pass) const {
    return {pass.weights[slots_.weight], pass.weights[slots_.scales], inputs_};
  }
  WeightMatrix aOf(const BlockPass& pass) const { return {pass.weights[slots_.a], {}, inputs_}; }
  WeightMatrix bOf(const BlockPass& pass) const {
    return {pass.weights[slots_.b].view({-1, pass.adapter->rank}), {}, pass.adapter->rank};
  }

  ProjectionSlots slots_;
  int64_t experts_;
  std::vector<int64_t> modules_;
  int64_t inputs_;
};

}  // namespace cohort
