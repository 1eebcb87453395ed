#pragma once

#include "native/kernels/kernels.h"
#include "native/model/parameters.h"

namespace cohort {

struct StepSettings {
  AdamwUpdate update;
  /// 0 turns clipping off.
  double maxGradientNorm = 1;
};

struct StepResult {
  /// Before clipping.
  double gradientNorm = 0;
  /// False if the gradient was not finite. It is then dropped, and weights and moments stay as they were.
  bool applied = false;
};

/// Gradients and moments, in the layout of the weights.
struct OptimizerState {
  Parameters gradients, firstMoments, secondMoments;
};

/// Clips by the global norm, applies AdamW, and zeroes the gradients.
StepResult adamwStep(const Kernels& kernels, const std::vector<BucketLayout>& layouts, const Parameters& weights,
                     const OptimizerState& state, const StepSettings& settings);

}  // namespace cohort
