#include "native/optim/adamw.h"

#include <cmath>

namespace cohort {

StepResult adamwStep(const Kernels& kernels, const std::vector<BucketLayout>& layouts, const Parameters& weights,
                     const OptimizerState& state, const StepSettings& settings) {
  require(settings.update.step >= 1, "Adam counts its steps from 1");
  std::vector<Tensor> squares;
  for (const Bucket& gradient : state.gradients) squares.push_back(kernels.sumOfSquares(gradient.flat()));
  const double norm = std::sqrt(at::stack(squares).sum().item<double>());
  if (!std::isfinite(norm)) {
    for (const Bucket& gradient : state.gradients) gradient.flat().zero_();
    return {norm, false};
  }

  AdamwUpdate decayed = settings.update;
  if (settings.maxGradientNorm > 0) decayed.gradientScale = std::min(1.0, settings.maxGradientNorm / (norm + 1e-6));
  AdamwUpdate undecayed = decayed;
  undecayed.weightDecay = 0;
  for (size_t bucket = 0; bucket < layouts.size(); ++bucket) {
    const auto update = [&](int64_t start, int64_t end, const AdamwUpdate& how) {
      const auto range = [&](const Parameters& all) { return all[bucket].flat().slice(0, start, end); };
      kernels.adamw({range(weights), range(state.gradients), range(state.firstMoments), range(state.secondMoments)},
                    how);
    };
    update(0, layouts[bucket].matrixEnd(), decayed);
    update(layouts[bucket].matrixEnd(), layouts[bucket].size(), undecayed);
  }
  return {norm, true};
}

}  // namespace cohort
