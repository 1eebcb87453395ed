#pragma once

#include "native/blocks/block.h"

namespace cohort {

/// RMSNorm or LayerNorm over the rows of [rows, width].
class Norm {
 public:
  Norm(const std::string& slot, int64_t width, NormSpec spec)
      : weight_(slot), bias_(slot + "Bias"), width_(width), spec_(spec) {}

  void declare(std::vector<Parameter>& parameters) const;
  const Tensor& weight(const Bucket& weights) const { return weights[weight_]; }
  /// Where the weight's gradient is added. The kernels always add one, so a frozen weight gets a scratch tensor.
  Tensor weightGradient(const Bucket& weights, const Bucket& gradients) const;
  RmsNormSettings settings() const { return {spec_.epsilon, spec_.zeroCentred}; }

  Tensor forward(const Kernels& kernels, const Bucket& weights, const Tensor& x) const;
  /// The gradient of x, plus `gradResidual` if that is defined.
  Tensor backward(const Kernels& kernels, const Bucket& weights, const Bucket& gradients, const Tensor& x,
                  const Tensor& gradOutput, const Tensor& gradResidual = {}) const;

 private:
  std::string weight_, bias_;
  int64_t width_;
  NormSpec spec_;
};

}  // namespace cohort
