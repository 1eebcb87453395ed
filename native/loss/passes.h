// Scoring a batch and taking its gradient, pass by pass.
#pragma once

#include <atomic>

#include "native/loss/batch.h"
#include "native/loss/head.h"
#include "native/vision/feature_cache.h"

namespace cohort {

struct PassLimits {
  int64_t tokens = 4096;
  /// Positions whose logits exist at once.
  int64_t headSlice = 512;
  bool recompute = false;
  /// Once another thread sets this, the remaining passes are skipped and the results mean nothing.
  std::shared_ptr<std::atomic<bool>> interrupted = std::make_shared<std::atomic<bool>>();
  /// Called before each pass but a call's first, when no activations are held.
  std::function<void()> betweenPasses = [] {};
  /// A pass is out of memory once the process's tensors on the host would take more than this; 0 for no limit.
  int64_t hostBytes = 0;
  /// Memory has run out, so these are no longer the planned limits.
  bool hasShrunk = false;
};

/// The numbers that go with a batch in training.
struct LossTargets {
  /// Per row. `weights` multiplies each of the row's token losses.
  std::vector<float> advantages, weights;
  /// Per token, or empty. See `LossInputs`.
  std::vector<float> old, reference, sampler, surrogateScales, entropyWeights;

  /// Decides the masks of an adapter that has dropout.
  uint64_t dropoutSeed = 0;

  /// Per token for PPO, or all empty. These advantages take the place of the rows'.
  std::vector<float> tokenAdvantages = {}, oldValues = {}, valueTargets = {};

  void validate(const Batch& batch, const LossSettings& settings, const ModelSpec& spec) const;
};

/// Per token, and 0 where the mask is.
struct BatchScores {
  std::vector<float> logprobs, entropies;
  /// Empty without a value head.
  std::vector<float> values = {};
};

struct BatchLoss {
  /// [rows, RowStatistic::Count] sums.
  std::vector<float> statistics;
  /// Per token, and 0 where the mask is.
  std::vector<float> logprobs;
  /// Tokens that went backward, and how many of them sampling had already taken forward.
  int64_t tokens = 0, reusedTokens = 0;
  /// Like `logprobs`, under a value loss.
  std::vector<float> values = {};
};

/// Batches and targets must have been validated.
class Passes {
 public:
  Passes(const Decoder& decoder, FeatureCache& features, Weights& weights, Group* group, PassLimits limits,
         double temperature);

  BatchScores score(const Batch& batch) const;
  /// Per token, the KL divergence over the whole vocabulary of this model's prediction from that of `reference`.
  std::vector<float> divergences(const Batch& batch, const Passes& reference) const;
  /// Adds the batch's gradient to `gradients`. Rows in `kept` skip the forward pass; `release` is called before
  /// any pass that needs memory for activations of its own.
  BatchLoss forwardBackward(const Batch& batch, const LossTargets& targets, const LossSettings& settings,
                            Gradients& gradients, KeptActivations& kept, const std::function<void()>& release) const;

 private:
  /// By their keys, the pictures that a trained tower is to take backward, with the gradients of their features.
  using PictureGradients = std::map<std::string, std::pair<const Picture*, Tensor>>;

  /// Empty passes that this rank must add to its `own`, to make the same collective calls as the others.
  int64_t fillerPasses(int64_t own, bool inLockstep) const;
  /// Takes the batch forward, and shows `visit` each pass.
  void forwardAll(const Batch& batch, const std::function<void(const Pass&, const HeadInputs&)>& visit) const;
  /// Returns the log-probs of the pass's scored tokens, and then under a value loss their values.
  Tensor backwardPass(const Batch& batch, const Pass& pass, const LossTargets& targets, const LossSettings& settings,
                      const Tensor& statistics, Gradients& gradients, PictureGradients& pictures) const;
  /// Gives the passes that go forward the features of their pictures, which `features` holds for them.
  void encodePictures(std::vector<Pass>& passes, Features& features) const;
  void backwardTower(const PictureGradients& pictures, Gradients& gradients) const;
  HeadInputs headInputs(const Batch& batch, const Pass& pass, Tape* tape) const;

  const Decoder& decoder_;
  FeatureCache& features_;
  Weights& weights_;
  Group* group_;
  PassLimits limits_;
  Head head_;
};

}  // namespace cohort
