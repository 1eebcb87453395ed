// A model with everything that samples from it and trains it. Use one from one thread only: see EngineThread.
#pragma once

#include "native/io/regions.h"
#include "native/loss/passes.h"
#include "native/optim/adamw.h"
#include "native/sampler/scheduler.h"

namespace cohort {

struct EngineOptions {
  at::Device device = at::kCPU;
  SamplerLimits sampler;
  PassLimits passes;
};

/// The sets of numbers that have the layout of the weights. All but the first are allocated when first used.
enum class Part { Weights, Reference, Gradients, FirstMoments, SecondMoments };

class Engine {
 public:
  Engine(const ModelSpec& spec, const EngineOptions& options);

  const Kernels& kernels() const { return *kernels_; }
  const Parameters& part(Part part);

  Scheduler& sampler() { return scheduler_; }
  std::vector<Completion> advanceSampler() { return scheduler_.advance(weights_); }

  BatchScores score(const Batch& batch, double temperature, bool byReference);
  std::vector<float> forwardBackward(const Batch& batch, const LossTargets& targets, const LossSettings& settings,
                                     double temperature);
  StepResult step(const StepSettings& settings);
  /// reference = (1 - share) * reference + share * weights
  void mixReference(double share);

 private:
  EngineOptions options_;
  std::vector<BucketLayout> layouts_;
  std::unique_ptr<Kernels> kernels_;
  Decoder decoder_;
  Scheduler scheduler_;
  Parameters weights_, reference_;
  OptimizerState optimizer_;
};

}  // namespace cohort
