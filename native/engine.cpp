#include "native/engine.h"

namespace cohort {

Engine::Engine(const ModelSpec& spec, const EngineOptions& options)
    : options_(options),
      layouts_(layoutOf(spec)),
      kernels_(kernelsFor(options.device)),
      decoder_(spec, *kernels_, options.device),
      scheduler_(decoder_, at::dtype(at::kFloat).device(options.device), options.sampler) {
  require(options.sampler.rows > 0 && options.passes.tokens > 0 && options.passes.headSlice > 0,
          "the engine's limits must be above 0");
  part(Part::Weights);
}

const Parameters& Engine::part(Part part) {
  const std::array parts{&weights_, &reference_, &optimizer_.gradients, &optimizer_.firstMoments,
                         &optimizer_.secondMoments};
  Parameters& parameters = *parts.at(static_cast<size_t>(part));
  if (parameters.empty()) parameters = zeroParameters(layouts_, at::dtype(at::kFloat).device(options_.device));
  return parameters;
}

BatchScores Engine::score(const Batch& batch, double temperature, bool byReference) {
  require(!byReference || !reference_.empty(), "no reference model is loaded");
  return Passes(decoder_, byReference ? reference_ : weights_, options_.passes, temperature).score(batch);
}

std::vector<float> Engine::forwardBackward(const Batch& batch, const LossTargets& targets, const LossSettings& settings,
                                           double temperature) {
  return Passes(decoder_, weights_, options_.passes, temperature)
      .forwardBackward(batch, targets, settings, part(Part::Gradients));
}

StepResult Engine::step(const StepSettings& settings) {
  for (const Part needed : {Part::Gradients, Part::FirstMoments, Part::SecondMoments}) part(needed);
  return adamwStep(*kernels_, layouts_, weights_, optimizer_, settings);
}

void Engine::mixReference(double share) {
  require(!reference_.empty(), "no reference model is loaded");
  for (size_t i = 0; i < weights_.size(); ++i) reference_[i].flat().lerp_(weights_[i].flat(), share);
}

}  // namespace cohort
