// A model with its sampler, gradients and optimizer state. It is not thread-safe: see EngineThread.
//
// With a process group, every rank must make the same calls in the same order, each with its own share of the rows.
#pragma once

#include "native/io/regions.h"
#include "native/loss/oom_retry.h"
#include "native/memory/out_of_memory.h"
#include "native/optim/adamw.h"
#include "native/sampler/sampler.h"

namespace cohort {

struct EngineOptions {
  Placement placement;
  SamplerLimits sampler;
  MicroBatchLimits microBatch;
  /// If false, the engine only samples and scores, and has no master weights.
  bool trains = true;
  /// Gathers sharded or offloaded weights once per rollout instead of once per token.
  bool gatherForSampling = true;
  /// Several calls may add to one gradient. Below ZeRO stage 2, the ranks then sum it in `step`, and not during the
  /// backward pass of the only call.
  bool accumulates = false;
  /// Whether a GPU has room to keep the gradients and the allocator's cache during a rollout, until it runs out.
  bool keepsGradients = false;
  /// Capacity of the vision feature cache, in vision tokens.
  int64_t pictureTokens = 0;
  /// GPU memory that libtorch's caching allocator may reserve for this engine; 0 for no limit.
  int64_t allocatorBytes = 0;
  /// Overrides the fastest kernels for the device.
  std::shared_ptr<const Kernels> kernels;
};

/// A set of tensors that can be read or written. The first five have the layout of the trainable parameters: the LoRA
/// adapter if there is one, otherwise the model. A frozen vision tower has no gradients or moments. `Weights` means the
/// master weights, if there are any. `Base` and `Merged` need an adapter, and `Merged` can only be written.
enum class Part { Weights, Reference, Gradients, FirstMoments, SecondMoments, Base, Merged };

/// Bytes that this rank holds, on its device and on the host together.
struct HeldBytes {
  int64_t weights = 0, masters = 0, gradients = 0, moments = 0, reference = 0, base = 0;
};

/// The current limits. They shrink after an OOM.
struct EngineLimits {
  MicroBatchLimits microBatch;
  SamplerLimits sampler;
  bool gatherForSampling;
};

class Engine {
 public:
  Engine(const ModelSpec& spec, const EngineOptions& options);

  const Kernels& kernels() const { return *kernels_; }
  at::Device device() const { return placement().device; }
  bool hasGroup() const { return placement().group != nullptr; }
  /// If so, starting a rollout is a collective.
  bool shardsWeights() const { return hasGroup() && placement().zeroStage == 3; }

  /// Every part but the weights is allocated on first use. After changing the weights, call `syncFromMasterWeights`.
  const Buckets& part(Part part);
  /// Copies the float32 master weights to the compute weights, casting and all-gathering as needed.
  void syncFromMasterWeights();
  /// Initializes the LoRA weights. Trainable biases must be read from the base model's files afterwards.
  void initAdapter(uint64_t seed);
  void initValueHead(uint64_t seed);
  /// Allocates the gradients and the optimizer state, and returns the size of every part.
  HeldBytes reserve();

  /// Regions of the bucket `kCarried` may be among those of any part.
  void read(Part part, std::span<const Region> regions);
  /// Rank 0 writes; the others only supply their shards.
  void write(Part part, std::span<const Region> regions);
  /// Broadcasts rank 0's weights to the ranks that only sample. Every rank of `world` must make this call.
  void broadcastWeights(ProcessGroup& world);

  Sampler& sampler() { return sampler_; }
  const FeatureCache& features() const { return features_; }
  /// Starts a rollout, or adds to the one in progress.
  void submit(std::vector<SampleRequest> requests);
  bool sampling() const { return rollout_.has_value(); }
  /// False while a rollout only waits for replies.
  bool canAdvanceSampler() const;
  /// Runs one sampler step. After an OOM, the rows are preempted and continue under smaller limits.
  std::vector<Completion> advanceSampler();
  /// Drops every request and ends the rollout, after a failure.
  void abandonRollout();

  EngineLimits limits() const { return {options_.microBatch, sampler_.limits(), options_.gatherForSampling}; }

  // After an OOM, the next four calls start over with smaller micro-batches. See `OomRetry`.
  /// With LoRA and no separate reference model, the reference is the base model.
  BatchScores score(const Batch& batch, double temperature, bool byReference);
  /// Per-token KL(policy || reference). See `MicroBatchRunner::divergences`.
  std::vector<float> divergences(const Batch& batch, double temperature);
  BatchRoutes route(const Batch& batch);
  /// Accumulates the batch's gradient. See `EngineOptions::accumulates`.
  BatchLoss forwardBackward(const Batch& batch, const LossTargets& targets, const LossSettings& settings,
                            double temperature);
  /// Discards the gradient accumulated since the last step.
  void discardGradient();
  /// Changes nothing if the gradient, or any rank's loss, is not finite.
  StepResult step(const StepSettings& settings);
  /// reference = (1 - share) * reference + share * weights
  void mixReference(double share);

 private:
  struct GradientCall {
    Batch batch;
    LossTargets targets;
    LossSettings settings;
    double temperature;
  };

  const Placement& placement() const { return options_.placement; }
  /// Allocates zeros, sharded if the ZeRO stage is at least `shardedFrom`.
  Buckets allocate(Layouts layouts, at::ScalarType dtype, int64_t shardedFrom, bool offloaded) const;
  /// Allocates the model's or the adapter's weights in the compute dtype. An adapter is too small to shard or offload.
  Buckets allocateWeights(bool offloaded) const;
  Buckets allocateBase() const;
  /// Null without an adapter.
  const AdapterSpec* adapter() const { return decoder_.spec().adapter ? &*decoder_.spec().adapter : nullptr; }
  /// `trained` is the policy's or the reference's weights, or null for the base model without its adapter.
  Weights weightsOf(const Buckets* trained, bool gatherAll = false);
  Weights referenceWeights();
  /// When the vision tower is trained, the cached features belong to the policy, so the reference uses `uncached`.
  FeatureCache& referenceFeatures(FeatureCache& uncached) {
    return decoder_.spec().trainsTower() ? uncached : features_;
  }
  MicroBatchRunner runnerFor(Weights& weights, FeatureCache& features, double temperature) const;
  /// Null on a single rank.
  ReplayGroup* group() const { return static_cast<ReplayGroup*>(placement().group.get()); }
  void startRollout();
  std::vector<Completion> advanceRollout();
  void endRollout();
  void runForward(const Batch& batch, const std::function<void(const Batch&)>& work);
  BatchLoss addGradient(const Batch& batch, const GradientCall& call);
  void writeMerged(std::span<const Region> regions, bool writes);
  void zeroGradient();
  /// Sums unsharded gradients over the ranks, if the backward pass has not.
  void sumGradient();
  /// Frees caches after an OOM.
  void releaseMemory();
  bool offloadsWeights() const { return placement().offload && placement().zeroStage == 3; }
  bool weightsAreMasterWeights() const { return weights_.local(0).scalar_type() == at::kFloat && !placement().offload; }
  int64_t ranks() const { return hasGroup() ? placement().group->size() : 1; }
  /// Joins the all-gathers of one forward pass of the other ranks, if any has one. Returns false once all are done.
  bool joinOtherRanks(bool waitsForReplies);
  /// All-reduces what each rank is about to do in a rollout, and returns the maximum. If another rank is about to run
  /// the vision tower, this rank joins its all-gathers before returning.
  int64_t exchangeIntent(int64_t intent);
  /// Issues the collectives of the forward pass that `exchangeIntent` last agreed on, with no real rows.
  void runDummyForward();
  /// Gives the room of the prefix cache to a pass over a batch, unless rows are being sampled.
  void freeIdleCache();
  /// Drops the cached prefixes, kept activations and vision features computed from the weights. A frozen vision tower's
  /// features stay, unless `includingFrozenTower`.
  void invalidateCaches(bool includingFrozenTower);
  void syncBuckets(int64_t count);

  EngineOptions options_;
  /// Declared before all tensors, so that it outlives them.
  AllocatorLimit allocatorLimit_;
  Layouts trainedLayouts_, layouts_;
  std::shared_ptr<const Kernels> kernels_, hostKernels_;
  Decoder decoder_;
  std::optional<VisionTower> tower_;
  FeatureCache features_;
  Sampler sampler_;
  Buckets weights_;
  std::array<std::optional<Buckets>, 5> parts_;
  std::shared_ptr<const Buckets> base_;
  /// The base model as stored in its files, which may have a higher precision than `base_`.
  std::optional<StoredTensors> storedBase_;
  std::optional<StoredTensors> carried_;
  std::optional<Weights> rollout_;
  int64_t worldIntent_ = 0;
  /// The calls since the last step. An OOM corrupts the accumulated gradient, which is then recomputed from these.
  std::vector<GradientCall> gradientCalls_;
  bool gradientsAreSummed_ = false, lossIsFinite_ = true;
};

}  // namespace cohort
