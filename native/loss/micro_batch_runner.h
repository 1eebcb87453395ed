// Scores a batch or accumulates its gradient, one micro-batch at a time.
#pragma once

#include <atomic>

#include "native/loss/lm_head.h"
#include "native/loss/micro_batch.h"
#include "native/vision/feature_cache.h"

namespace cohort {

struct MicroBatchLimits {
  /// Token budget of one micro-batch (`passTokens` in the plan).
  int64_t tokens = 4096;
  /// Logit chunk size: the number of positions whose logits exist at once.
  int64_t headSlice = 512;
  /// Activation checkpointing: saves only each layer's input, and recomputes the layer in the backward pass.
  bool recompute = false;
  /// Once another thread sets this, the remaining micro-batches are skipped and the results are invalid.
  std::shared_ptr<std::atomic<bool>> interrupted = std::make_shared<std::atomic<bool>>();
  /// Called between the micro-batches of a call, when no activations are held.
  std::function<void()> betweenMicroBatches = [] {};
  /// An allocation is an OOM if the process's CPU tensors would then exceed this many bytes; 0 for no limit.
  int64_t hostBytes = 0;
  /// Whether an OOM has reduced these from the planned limits.
  bool hasShrunk = false;
  /// Off, equal completions are computed apart, in sampling too.
  bool mergesRows = true;
};

/// The per-row and per-token inputs of the loss.
struct LossTargets {
  /// Per row. `weights` multiplies each of the row's token losses.
  std::vector<float> advantages, weights;
  /// Per token, or empty. See `LossInputs`.
  std::vector<float> old, reference, sampler, surrogateScales, entropyWeights;

  /// Seeds the LoRA dropout masks.
  uint64_t dropoutSeed = 0;

  /// Per token for PPO, or all empty. These advantages replace the per-row ones.
  std::vector<float> tokenAdvantages = {}, oldValues = {}, valueTargets = {};

  /// [rows, experts], or empty. The loss has these times the router probabilities of the row's tokens and its prompt's.
  std::vector<float> balancing = {};

  void validate(const Batch& batch, const LossSettings& settings, const ModelSpec& spec) const;
};

/// Per token, and 0 at masked tokens.
struct BatchScores {
  std::vector<float> logprobs, entropies;
  /// Empty without a value head.
  std::vector<float> values = {};
};

/// See `Batch::routes`.
struct BatchRoutes {
  std::vector<RouteBytes> ofPrompts, ofRows;
};

struct BatchLoss {
  /// [rows, RowStatistic::Count] sums.
  std::vector<float> statistics;
  /// Per token, and 0 at masked tokens.
  std::vector<float> logprobs;
  /// Tokens in the backward pass, and how many of them reused activations kept from sampling.
  int64_t tokens = 0, reusedTokens = 0;
  /// Per-token values, if there is a value loss.
  std::vector<float> values = {};
};

/// Batches and targets must have been validated.
class MicroBatchRunner {
 public:
  MicroBatchRunner(const Decoder& decoder, FeatureCache& features, Weights& weights, ProcessGroup* group,
                   MicroBatchLimits limits, double temperature);

  /// Another model than the one that sampled the rows takes its own routes.
  BatchScores score(const Batch& batch, bool replaysRoutes = true) const;
  /// The experts that all the batch's tokens use.
  BatchRoutes route(const Batch& batch) const;
  /// Per token, KL(this model || `reference`) over the whole vocabulary.
  std::vector<float> divergences(const Batch& batch, const MicroBatchRunner& reference) const;
  /// Adds the batch's gradient to `gradients`. Rows in `kept` skip the forward pass. `release` is called before any
  /// micro-batch that must allocate its own activations.
  BatchLoss forwardBackward(const Batch& batch, const LossTargets& targets, const LossSettings& settings,
                            Gradients& gradients, KeptActivations& kept, const std::function<void()>& release) const;

 private:
  /// Maps a picture's key to the picture and the gradient of its features, for the vision tower's backward pass.
  using PictureGradients = std::map<std::string, std::pair<const Picture*, Tensor>>;

  /// The number of dummy micro-batches that this rank must add to its `own`, to issue as many collectives as the
  /// others.
  int64_t dummyMicroBatches(int64_t own, bool inLockstep) const;
  Packing packing(bool replaysRoutes = true) const;
  /// Runs the forward pass of each micro-batch, and calls `visit` with the result.
  void forwardAll(const Batch& batch, const Packing& packing,
                  const std::function<void(const MicroBatch&, const HeadInputs&, const Tensor& routes)>& visit) const;
  /// Runs forward and backward. Returns the scored tokens' log-probs, followed by their values if there is a value
  /// loss.
  Tensor trainMicroBatch(const MicroBatch& microBatch, const LossTargets& targets, const LossSettings& settings,
                         const Tensor& statistics, Gradients& gradients, PictureGradients& pictures) const;
  /// Computes the vision features for the micro-batches that need a forward pass, and stores them in `features`.
  void encodePictures(std::vector<MicroBatch>& microBatches, Features& features) const;
  void backwardTower(const PictureGradients& pictures, Gradients& gradients) const;

  const Decoder& decoder_;
  FeatureCache& features_;
  Weights& weights_;
  ProcessGroup* group_;
  MicroBatchLimits limits_;
  LmHead head_;
};

}  // namespace cohort
