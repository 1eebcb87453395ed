// A linear projection, with its LoRA term if the adapter targets it. Modules that read the same input are fused into
// one.
#pragma once

#include "native/blocks/block.h"

namespace cohort {

class Linear {
 public:
  /// `modules` gives the outputs of each fused module. `salt` tells a layer's projections apart in LoRA dropout.
  Linear(const std::string& slot, std::vector<int64_t> modules, int64_t inputs, bool hasBias, int salt = 0);

  int64_t outputs() const;
  void declare(std::vector<Parameter>& parameters) const;

  Tensor forward(const BlockPass& pass, const Tensor& x, const Tensor& residual = {}) const;
  /// Adds to the gradients of the weight and the bias, unless they are frozen.
  void addGradients(const BlockPass& pass, const LazyInput& x, const Tensor& gradOutput, const Bucket& gradients) const;
  /// The same with the adapter's gradients too. Returns the input's gradient.
  Tensor backward(const BlockPass& pass, const LazyInput& x, const Tensor& gradOutput, const Bucket& gradients) const;

 private:
  WeightMatrix weightOf(const BlockPass& pass) const {
    return {pass.weights[slots_.weight], pass.weights[slots_.scales], inputs_};
  }

  ProjectionSlots slots_;
  std::vector<int64_t> modules_;
  int64_t inputs_;
  bool hasBias_;
  int salt_;
};

}  // namespace cohort
