#include "native/engine.h"

#include <c10/util/ScopeExit.h>

#include <cmath>
#include <thread>

#include "native/blocks/lora.h"
#include "native/distributed/process_group.h"
#include "native/io/regions.h"
#include "native/model/layouts.h"
#include "native/model/value_head.h"
#include "native/profile.h"

namespace cohort {
namespace {

/// What a rank is about to do when sampling from sharded weights. All ranks follow the largest value.
constexpr int64_t kDone = 0, kWaiting = 1, kForwarding = 2, kEncoding = 3;

constexpr size_t indexOf(Part part) { return static_cast<size_t>(part); }

EngineOptions prepared(EngineOptions options) {
  require(options.sampler.rows > 0 && options.sampler.prefillTokens > 0 && options.sampler.pageSize > 0 &&
              options.microBatch.tokens > 0 && options.microBatch.headSlice > 0 && options.pictureTokens >= 0,
          "the engine's limits must be above 0");
  require(options.placement.zeroStage >= 0 && options.placement.zeroStage <= 3, "the ZeRO stage must be 0 to 3");
  if (auto& group = options.placement.group) group = std::make_shared<ReplayGroup>(group);
  return options;
}

/// The regions of the model, and those of the carried tensors.
std::pair<std::vector<Region>, std::vector<Region>> splitOffCarried(std::span<const Region> regions) {
  std::pair<std::vector<Region>, std::vector<Region>> both;
  for (const Region& region : regions) (region.bucket == kCarried ? both.second : both.first).push_back(region);
  return both;
}

}  // namespace

Engine::Engine(const ModelSpec& spec, const EngineOptions& options)
    : options_(prepared(options)),
      allocatorLimit_(placement().device, options.allocatorBytes),
      trainedLayouts_(trainedLayoutOf(spec, ranks())),
      layouts_(spec.adapter ? trainedLayouts_ : layoutOf(spec, ranks(), placement().dtype)),
      kernels_(options.kernels ? options.kernels : kernelsFor(placement().device)),
      hostKernels_(kernelsFor(at::kCPU)),
      decoder_(spec, *kernels_, placement().device, placement().dtype),
      tower_(spec.tower ? std::optional<VisionTower>(std::in_place, spec, *kernels_, placement().activations())
                        : std::nullopt),
      features_(tower_ ? &*tower_ : nullptr, options.pictureTokens),
      sampler_(decoder_, features_, options.sampler, options.microBatch.recompute, options.microBatch.mergesRows),
      weights_(allocateWeights(offloadsWeights())) {
  require(spec.quantized.empty() || spec.adapter || !options.trains,
          "a quantised model is trained only through an adapter");
  std::optional<Buckets>& masterWeights = parts_[indexOf(Part::Weights)];
  if (!options.trains) {
    masterWeights = weights_;
  } else if (weightsAreMasterWeights()) {
    masterWeights.emplace(weights_, placement().zeroStage >= 1 ? placement().group.get() : nullptr);
  } else {
    masterWeights = allocate(layouts_, at::kFloat, 1, placement().offload);
  }
}

Buckets Engine::allocate(Layouts layouts, at::ScalarType dtype, int64_t shardedFrom, bool offloaded) const {
  ProcessGroup* shardedOver = placement().zeroStage >= shardedFrom ? placement().group.get() : nullptr;
  return {std::move(layouts), shardedOver, dtype, placement().device, offloaded};
}

Buckets Engine::allocateWeights(bool offloaded) const {
  if (!adapter()) return allocate(layouts_, placement().dtype, 3, offloaded);
  return {layouts_, nullptr, placement().dtype, placement().device, false};
}

Buckets Engine::allocateBase() const {
  require(adapter(), "only an adapter has a base");
  return allocate(layoutOf(decoder_.spec(), ranks(), placement().dtype), placement().dtype, 3, offloadsWeights());
}

Weights Engine::weightsOf(const Buckets* trained, bool gatherAll) {
  if (!adapter()) return {*trained, nullptr, placement().float32Head, gatherAll};
  return {part(Part::Base), trained, placement().float32Head, gatherAll};
}

const Buckets& Engine::part(Part part) {
  require(part != Part::Merged, "a merged model can only be written");
  if (part == Part::Base) return *(base_ ? base_ : base_ = std::make_shared<const Buckets>(allocateBase()));
  std::optional<Buckets>& buckets = parts_.at(indexOf(part));
  if (buckets) return *buckets;
  require(options_.trains, "this engine was opened only to sample and score");
  const bool offload = placement().offload;
  if (part == Part::Reference) return buckets.emplace(allocateWeights(offload));
  if (part == Part::Gradients) {
    // Gradients allocated inside cached blocks left by a rollout would keep all of those blocks from being freed.
    if (device().is_cuda()) releaseCachedMemory(device());
    return buckets.emplace(allocate(trainedLayouts_, at::kFloat, 2, offload && placement().zeroStage >= 2));
  }
  return buckets.emplace(allocate(trainedLayouts_, at::kFloat, 1, offload));
}

HeldBytes Engine::reserve() {
  HeldBytes held{.weights = weights_.bytes(), .base = adapter() ? part(Part::Base).bytes() : 0};
  if (!options_.trains) return held;
  held.masters = weightsAreMasterWeights() ? 0 : part(Part::Weights).bytes();
  held.gradients = part(Part::Gradients).bytes();
  held.moments = part(Part::FirstMoments).bytes() + part(Part::SecondMoments).bytes();
  if (const auto& reference = parts_[indexOf(Part::Reference)]) held.reference = reference->bytes();
  return held;
}

void Engine::freeIdleCache() {
  if (sampler_.idle()) sampler_.freeCache();
}

void Engine::invalidateCaches(bool includingFrozenTower) {
  sampler_.freeCache();
  sampler_.kept().clear();
  if (includingFrozenTower || decoder_.spec().trainsTower()) features_.clear();
}

void Engine::syncFromMasterWeights() {
  invalidateCaches(true);
  syncBuckets(weights_.count());
}

void Engine::syncBuckets(int64_t count) {
  const Buckets& masterWeights = part(Part::Weights);
  WaitHandle previous = [] {};
  for (int64_t bucket = 0; bucket < count; ++bucket) {
    const Tensor &master = masterWeights.local(bucket), &weights = weights_.local(bucket);
    if (masterWeights.shardedOver() != weights_.shardedOver()) {
      const Tensor shard = master.to(weights.options(), /*non_blocking=*/false, /*copy=*/true);
      std::exchange(previous, masterWeights.shardedOver()->allGather(weights, shard))();
    } else if (!weights.is_same(master)) {
      weights.copy_(master);
    }
  }
  previous();
}

void Engine::initAdapter(uint64_t seed) {
  require(adapter(), "the model has no adapter");
  initAdapterWeights(part(Part::Weights), seed);
  syncFromMasterWeights();
}

void Engine::initValueHead(uint64_t seed) {
  initValueHeadWeights(part(Part::Weights), seed);
  syncFromMasterWeights();
}

void Engine::read(Part which, std::span<const Region> all) {
  const auto both = splitOffCarried(all);
  const std::vector<Region>& regions = both.first;
  if (!both.second.empty()) carried_.emplace(both.second, *hostKernels_, placement().dtype);
  if (which == Part::Base) {
    const auto readBase = [&] {
      const Buckets base = allocateBase();
      readRegions(regions, base, *hostKernels_);
      return base;
    };
    invalidateCaches(true);
    base_ = hasGroup() || offloadsWeights() ? std::make_shared<const Buckets>(readBase())
                                            : sharedBase(regions, placement(), readBase);
    storedBase_.emplace(regions, *hostKernels_, placement().dtype);
    return;
  }
  readRegions(regions, part(which), *hostKernels_);
  if (which == Part::Weights) syncFromMasterWeights();
}

void Engine::writeMerged(std::span<const Region> regions, bool writes) {
  require(storedBase_.has_value(), "merging needs a base that was read from files");
  const Buckets &adapter = part(Part::Weights), &base = part(Part::Base);
  writeRegions(regions, base, writes, [&](int64_t bucket) -> RowsOf {
    const Bucket update =
        bucket < adapter.count() ? adapter.layout(bucket).view(adapter.gather(bucket)().flat().cpu()) : Bucket();
    return [this, update, bucket, &base](const Region& region, Span span) {
      const Tensor rows = storedBase_->read(region, span.length / region.rows.length);
      mergeInto(rows, *base.layout(bucket).find(region.slot), region.rows, adapterOf(decoder_.spec(), bucket), update);
      return rows;
    };
  });
}

void Engine::write(Part which, std::span<const Region> all) {
  const Phase phase("writing tensors");
  const bool writes = !hasGroup() || placement().group->rank() == 0;
  const auto [regions, carried] = splitOffCarried(all);
  require(carried.empty() || carried_, "a tensor is not among those that were read");
  if (which == Part::Merged) {
    writeMerged(regions, writes);
  } else {
    if (which == Part::Gradients && options_.accumulates) sumGradient();
    const Buckets& stored = part(which);
    // At ZeRO stage 1, only this rank's shard of the gradient has been reduced.
    ProcessGroup* shardedOver = which == Part::Gradients ? part(Part::Weights).shardedOver() : stored.shardedOver();
    writeRegions(regions, Buckets(stored, shardedOver), writes);
  }
  if (writes && !carried.empty()) carried_->copyTo(carried);
}

void Engine::broadcastWeights(ProcessGroup& world) {
  const Phase phase("sending weights");
  invalidateCaches(false);
  for (int64_t bucket = 0; bucket < std::ssize(*trainedLayouts_); ++bucket) {
    // Padding depends on the number of training ranks, so it is not sent. Those ranks receive values that they already
    // hold.
    const int64_t size = weights_.layout(bucket).unpaddedSize();
    if (size > 0) world.broadcast(weights_.gather(bucket)().flat().narrow(0, 0, size), 0)();
  }
}

int64_t Engine::exchangeIntent(int64_t intent) {
  group()->stop();
  worldIntent_ = allReduceMax(*group(), intent);
  // Recording lets this rank finish the pass's collectives if it runs out of memory.
  group()->record();
  if (worldIntent_ == kEncoding && intent != kEncoding) runDummyForward();
  return worldIntent_;
}

void Engine::runDummyForward() {
  if (worldIntent_ == kEncoding) tower_->encode(*rollout_, {});
  if (worldIntent_ != kForwarding) return;
  const auto restore = c10::make_scope_exit(
      [this, hook = std::exchange(rollout_->beforeForward, nullptr)] { rollout_->beforeForward = hook; });
  decoder_.forward(*rollout_, PackedTokens::dummy());
}

bool Engine::joinOtherRanks(bool waitsForReplies) {
  const int64_t intent = exchangeIntent(waitsForReplies ? kWaiting : kDone);
  if (intent == kWaiting) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  if (intent == kForwarding) runDummyForward();
  return intent != kDone;
}

void Engine::submit(std::vector<SampleRequest> requests) {
  for (SampleRequest& request : requests) request.keepsActivations &= !options_.microBatch.hasShrunk;
  sampler_.submit(std::move(requests));
  if (rollout_) return;
  try {
    startRollout();
  } catch (...) {
    abandonRollout();
    throw;
  }
  if (!rollout_->needsLockstep()) return;
  worldIntent_ = kDone;
  rollout_->beforeTower = [this] { exchangeIntent(kEncoding); };
  rollout_->beforeForward = [this] {
    while (exchangeIntent(kForwarding) == kEncoding) {
    }
  };
}

void Engine::startRollout() {
  // Between steps the gradients are all zero, so on a GPU their memory can be freed for sampling.
  std::optional<Buckets>& gradients = parts_[indexOf(Part::Gradients)];
  if (gradients && gradients->local(0).is_cuda() && gradientCalls_.empty() && !options_.keepsGradients) {
    gradients.reset();
    releaseCachedMemory(device());
  }
  const Buckets& model = adapter() ? part(Part::Base) : weights_;
  if (options_.gatherForSampling && !model.resident()) {
    ReplayGroup* ranks = model.shardedOver() ? group() : nullptr;
    const auto gatherEach = [&] {
      for (int64_t bucket = 0; bucket < model.count(); ++bucket) model.gather(bucket)();
    };
    const bool failed = !tryInLockstep(
        ranks, options_.microBatch.hostBytes, [&] { rollout_.emplace(weightsOf(&weights_, true)); },
        [this] { releaseMemory(); }, gatherEach);
    if (!(ranks ? allReduceMax(*ranks, failed) : failed)) return;
    rollout_.reset();
    options_.gatherForSampling = false;
  }
  rollout_.emplace(weightsOf(&weights_));
}

void Engine::endRollout() {
  if (hasGroup()) group()->stop();
  rollout_.reset();
  // Offloaded gradients are never reallocated, so nothing else would free the blocks that sampling has left cached.
  if (device().is_cuda() && placement().offload) releaseCachedMemory(device());
}

bool Engine::canAdvanceSampler() const {
  return sampling() && (sampler_.idle() || sampler_.canAdvance() || rollout_->needsLockstep());
}

std::vector<Completion> Engine::advanceSampler() {
  std::vector<Completion> finished;
  if (runsWithoutOom(options_.microBatch.hostBytes, [&] { finished = advanceRollout(); })) return finished;
  releaseMemory();
  if (rollout_->needsLockstep()) {
    group()->replay();
    runDummyForward();
  }
  TORCH_CHECK_WITH(OutOfMemoryError, sampler_.idle() || sampler_.shrink(),
                   "out of memory while sampling, even with one row at a time. Use shorter rows, LoRA, or a device "
                   "with more memory free");
  return {};
}

std::vector<Completion> Engine::advanceRollout() {
  if (sampler_.canAdvance()) return sampler_.advance(*rollout_);
  if (!sampler_.idle()) {
    // Waiting for a reply must not block the ranks that need to all-gather this rank's shards.
    if (rollout_->needsLockstep()) joinOtherRanks(true);
    return {};
  }
  // The other ranks still all-gather this rank's shards in each of their forward passes.
  while (rollout_->needsLockstep() && joinOtherRanks(false)) {
  }
  endRollout();
  return {};
}

void Engine::abandonRollout() {
  sampler_.abortAll();
  endRollout();
}

Weights Engine::referenceWeights() {
  const std::optional<Buckets>& reference = parts_[indexOf(Part::Reference)];
  require(reference || adapter(), "no reference model is loaded");
  return weightsOf(reference ? &*reference : nullptr);
}

MicroBatchRunner Engine::runnerFor(Weights& weights, FeatureCache& features, double temperature) const {
  return {decoder_, features, weights, placement().group.get(), options_.microBatch, temperature};
}

void Engine::releaseMemory() {
  invalidateCaches(true);
  sampler_.freeGraphs();
  options_.keepsGradients = false;
  releaseCachedMemory(device());
}

void Engine::runForward(const Batch& batch, const std::function<void(const Batch&)>& work) {
  batch.validate(decoder_.spec());
  freeIdleCache();
  for (OomRetry retry(options_.microBatch, group()); !retry.attempt(batch, work, [this] { releaseMemory(); });) {
  }
}

BatchScores Engine::score(const Batch& batch, double temperature, bool byReference) {
  BatchScores scores;
  runForward(batch, [&](const Batch& rows) {
    Weights weights = byReference ? referenceWeights() : weightsOf(&weights_);
    FeatureCache uncached(features_.tower(), 0);
    scores = runnerFor(weights, byReference ? referenceFeatures(uncached) : features_, temperature)
                 .score(rows, !byReference);
  });
  return scores;
}

std::vector<float> Engine::divergences(const Batch& batch, double temperature) {
  std::vector<float> divergences;
  runForward(batch, [&](const Batch& rows) {
    Weights reference = referenceWeights(), weights = weightsOf(&weights_);
    FeatureCache uncached(features_.tower(), 0);
    divergences = runnerFor(weights, features_, temperature)
                      .divergences(rows, runnerFor(reference, referenceFeatures(uncached), temperature));
  });
  return divergences;
}

BatchRoutes Engine::route(const Batch& batch) {
  BatchRoutes routes;
  runForward(batch, [&](const Batch& rows) {
    Weights weights = weightsOf(&weights_);
    routes = runnerFor(weights, features_, 1).route(rows);
  });
  return routes;
}

BatchLoss Engine::addGradient(const Batch& batch, const GradientCall& call) {
  Weights weights = weightsOf(&weights_);
  Gradients gradients(part(Part::Gradients), placement(), /*sumsLater=*/options_.accumulates);
  return runnerFor(weights, features_, call.temperature)
      .forwardBackward(batch, call.targets, call.settings, gradients, sampler_.kept(),
                       [this] { sampler_.kept().clear(); });
}

BatchLoss Engine::forwardBackward(const Batch& batch, const LossTargets& targets, const LossSettings& settings,
                                  double temperature) {
  require(!gradientsAreSummed_, "the ranks have summed their gradients, so a step has to come next");
  batch.validate(decoder_.spec());
  targets.validate(batch, settings, decoder_.spec());
  freeIdleCache();
  part(Part::Gradients);
  gradientCalls_.push_back({batch, targets, settings, temperature});
  BatchLoss loss;
  try {
    OomRetry retry(options_.microBatch, group());
    for (size_t next = gradientCalls_.size() - 1; next < gradientCalls_.size();) {
      const GradientCall& call = gradientCalls_[next++];
      const auto add = [&](const Batch& rows) { loss = addGradient(rows, call); };
      if (retry.attempt(call.batch, add, [this] { releaseMemory(); })) continue;
      zeroGradient();
      next = 0;
    }
  } catch (...) {
    // A partial gradient must not reach the weights.
    discardGradient();
    throw;
  }
  gradientsAreSummed_ = hasGroup() && placement().zeroStage < 2 && !options_.accumulates;
  for (size_t row = 0; row < loss.statistics.size(); row += static_cast<size_t>(RowStatistic::Count)) {
    lossIsFinite_ &= std::isfinite(loss.statistics[row + static_cast<size_t>(RowStatistic::Loss)]);
  }
  return loss;
}

void Engine::zeroGradient() {
  const Buckets& gradients = part(Part::Gradients);
  for (int64_t bucket = 0; bucket < gradients.count(); ++bucket) gradients.local(bucket).zero_();
}

void Engine::sumGradient() {
  if (!hasGroup() || placement().zeroStage >= 2 || std::exchange(gradientsAreSummed_, true)) return;
  Gradients(part(Part::Gradients), placement()).sumAll();
}

void Engine::discardGradient() {
  zeroGradient();
  gradientCalls_.clear();
  gradientsAreSummed_ = false;
  lossIsFinite_ = true;
}

StepResult Engine::step(const StepSettings& settings) {
  const Phase phase("optimizer");
  // Also when the step is skipped, because a resumed run would not have these caches.
  invalidateCaches(false);
  const bool hasNonFiniteLoss = hasGroup() ? allReduceMax(*group(), !lossIsFinite_) : !lossIsFinite_;
  if (hasNonFiniteLoss) {
    discardGradient();
    return {std::numeric_limits<double>::quiet_NaN(), false};
  }
  sumGradient();
  const StepResult result = adamwStep(
      {*kernels_, *hostKernels_}, placement().device,
      {part(Part::Weights), part(Part::Gradients), part(Part::FirstMoments), part(Part::SecondMoments)}, settings);
  gradientCalls_.clear();
  gradientsAreSummed_ = false;
  if (result.applied) syncBuckets(std::ssize(*trainedLayouts_));
  return result;
}

void Engine::mixReference(double share) {
  require(parts_[indexOf(Part::Reference)].has_value(), "no reference model is loaded");
  for (int64_t bucket = 0; bucket < weights_.count(); ++bucket) {
    const Tensor& reference = part(Part::Reference).local(bucket);
    reference.lerp_(weights_.local(bucket).to(reference.device()), share);
  }
}

}  // namespace cohort
