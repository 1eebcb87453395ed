#include "native/engine.h"

#include <cmath>
#include <thread>

#include "native/io/shared_base.h"
#include "native/memory/host_arena.h"
#include "native/model/lockstep.h"
#include "native/model/value_head.h"
#include "native/profile.h"

namespace cohort {
namespace {

/// What a rank that samples in lockstep tells the others. They go by the busiest.
constexpr int64_t kDone = 0, kWaiting = 1, kForwarding = 2, kEncoding = 3;

constexpr size_t indexOf(Part part) { return static_cast<size_t>(part); }

EngineOptions prepared(EngineOptions options) {
  require(options.sampler.rows > 0 && options.passes.tokens > 0 && options.passes.headSlice > 0 &&
              options.pictureTokens >= 0,
          "the engine's limits must be above 0");
  require(options.placement.zeroStage >= 0 && options.placement.zeroStage <= 3, "the ZeRO stage must be 0 to 3");
  if (auto& group = options.placement.group) group = std::make_shared<ReplayGroup>(group);
  return options;
}

}  // namespace

Engine::Engine(const ModelSpec& spec, const EngineOptions& options)
    : options_(prepared(options)),
      trainedLayouts_(trainedLayoutOf(spec, ranks())),
      layouts_(spec.adapter ? trainedLayouts_ : layoutOf(spec, ranks())),
      kernels_(options.kernels ? options.kernels : kernelsFor(placement().device)),
      hostKernels_(kernelsFor(at::kCPU)),
      decoder_(spec, *kernels_, placement().device, placement().activationType()),
      tower_(spec.tower ? std::optional<Tower>(std::in_place, spec, *kernels_, placement().activations())
                        : std::nullopt),
      features_(tower_ ? &*tower_ : nullptr, options.pictureTokens),
      scheduler_(decoder_, features_, placement().activations(), options.sampler, options.passes.recompute),
      weights_(allocateWeights(offloadsWeights())) {
  std::optional<Buckets>& masters = parts_[indexOf(Part::Weights)];
  if (!options.trains) {
    masters = weights_;
  } else if (mastersAreTheWeights()) {
    masters.emplace(weights_, placement().zeroStage >= 1 ? placement().group.get() : nullptr);
  } else {
    masters = allocate(layouts_, at::kFloat, 1, placement().offload);
  }
}

Buckets Engine::allocate(Layouts layouts, at::ScalarType dtype, int64_t shardedFrom, bool offloaded) const {
  Group* shardedOver = placement().zeroStage >= shardedFrom ? placement().group.get() : nullptr;
  return {std::move(layouts), shardedOver, dtype, placement().device, offloaded};
}

Buckets Engine::allocateWeights(bool offloaded) const {
  if (!adapter()) return allocate(layouts_, placement().dtype, 3, offloaded);
  return {layouts_, nullptr, placement().activationType(), placement().device, false};
}

Buckets Engine::allocateBase() const {
  require(adapter(), "only an adapter has a base");
  return allocate(layoutOf(decoder_.spec(), ranks()), placement().dtype, 3, offloadsWeights());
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
  if (part == Part::Gradients)
    return buckets.emplace(allocate(trainedLayouts_, at::kFloat, 2, offload && placement().zeroStage >= 2));
  return buckets.emplace(allocate(trainedLayouts_, at::kFloat, 1, offload));
}

HeldBytes Engine::reserve() {
  HeldBytes held{.weights = weights_.bytes(), .base = adapter() ? part(Part::Base).bytes() : 0};
  if (!options_.trains) return held;
  held.masters = mastersAreTheWeights() ? 0 : part(Part::Weights).bytes();
  held.gradients = part(Part::Gradients).bytes();
  held.moments = part(Part::FirstMoments).bytes() + part(Part::SecondMoments).bytes();
  if (const auto& reference = parts_[indexOf(Part::Reference)]) held.reference = reference->bytes();
  return held;
}

void Engine::forgetResults(bool ofTowerToo) {
  scheduler_.forgetActivations();
  if (ofTowerToo || decoder_.spec().trainsTower()) features_.clear();
}

void Engine::publishWeights() {
  forgetResults(true);
  publishBuckets(weights_.count());
}

void Engine::publishBuckets(int64_t count) {
  const Buckets& masters = part(Part::Weights);
  Pending previous = [] {};
  for (int64_t bucket = 0; bucket < count; ++bucket) {
    const Tensor &master = masters.local(bucket), &weights = weights_.local(bucket);
    if (masters.shardedOver() != weights_.shardedOver()) {
      const Tensor shard = master.to(weights.options(), /*non_blocking=*/false, /*copy=*/true);
      std::exchange(previous, masters.shardedOver()->allGather(weights, shard))();
    } else if (!weights.is_same(master)) {
      weights.copy_(master);
    }
  }
  previous();
}

void Engine::startAdapter(uint64_t seed) {
  require(adapter(), "the model has no adapter");
  drawAdapter(part(Part::Weights), seed);
  publishWeights();
}

void Engine::startValueHead(uint64_t seed) {
  drawValueHead(part(Part::Weights), seed);
  publishWeights();
}

void Engine::read(Part which, std::span<const Region> regions) {
  if (which == Part::Base) {
    const auto readBase = [&] {
      const Buckets base = allocateBase();
      readRegions(regions, base);
      return base;
    };
    forgetResults(true);
    base_ = hasGroup() || offloadsWeights() ? std::make_shared<const Buckets>(readBase())
                                            : sharedBase(regions, placement(), readBase);
    return;
  }
  readRegions(regions, part(which));
  if (which == Part::Weights) publishWeights();
}

void Engine::write(Part which, std::span<const Region> regions) {
  const Phase phase("writing tensors");
  const bool writes = !hasGroup() || placement().group->rank() == 0;
  if (which == Part::Merged) {
    const Buckets& base = part(Part::Base);
    return writeRegions(regions, base, writes, [&](int64_t bucket) {
      return mergedBucket(decoder_.spec(), base, part(Part::Weights), bucket);
    });
  }
  const Buckets& stored = part(which);
  // At stage 1 only a rank's own shard of the gradient has been summed.
  Group* shardedOver = which == Part::Gradients ? part(Part::Weights).shardedOver() : stored.shardedOver();
  writeRegions(regions, Buckets(stored, shardedOver), writes);
}

void Engine::broadcastWeights(Group& everyone) {
  const Phase phase("sending weights");
  forgetResults(false);
  for (int64_t bucket = 0; bucket < std::ssize(*trainedLayouts_); ++bucket) {
    // Padding depends on the number of trainers. They receive too, but only what they already hold.
    const int64_t size = weights_.layout(bucket).unpaddedSize();
    if (size > 0) everyone.broadcast(weights_.gather(bucket)().flat().narrow(0, 0, size), 0)();
  }
}

int64_t Engine::announce(int64_t intent) {
  const int64_t busiest = largestOverRanks(*placement().group, intent, device());
  if (busiest == kEncoding && intent != kEncoding) tower_->encode(*rollout_, {});
  return busiest;
}

bool Engine::keepStep(bool waitsForReplies) {
  const int64_t busiest = announce(waitsForReplies ? kWaiting : kDone);
  if (busiest == kWaiting) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  if (busiest == kForwarding) {
    const std::function<void()> hook = std::exchange(rollout_->beforeForward, nullptr);
    decoder_.forward(*rollout_, PackedTokens::filler());
    rollout_->beforeForward = hook;
  }
  return busiest != kDone;
}

void Engine::submit(std::vector<SampleRequest> requests) {
  for (SampleRequest& request : requests) request.keepsActivations &= !options_.passes.hasShrunk;
  scheduler_.submit(std::move(requests));
  if (rollout_) return;
  try {
    rollout_.emplace(weightsOf(&weights_, options_.gatherForSampling));
  } catch (...) {
    scheduler_.abortAll();
    throw;
  }
  if (!rollout_->needsLockstep()) return;
  rollout_->beforeTower = [this] { announce(kEncoding); };
  rollout_->beforeForward = [this] {
    while (announce(kForwarding) == kEncoding) {
    }
  };
}

bool Engine::canAdvanceSampler() const {
  return sampling() && (scheduler_.idle() || scheduler_.canAdvance() || rollout_->needsLockstep());
}

std::vector<Completion> Engine::advanceSampler() {
  if (scheduler_.canAdvance()) return scheduler_.advance(*rollout_);
  if (!scheduler_.idle()) {
    // A slow reply must not hold up the ranks that wait for this one's shards.
    if (rollout_->needsLockstep()) keepStep(true);
    return {};
  }
  // The other ranks still need this one's shards for each of their forward passes.
  while (rollout_->needsLockstep() && keepStep(false)) {
  }
  rollout_.reset();
  return {};
}

void Engine::abandonRollout() {
  scheduler_.abortAll();
  rollout_.reset();
}

Weights Engine::referenceWeights() {
  const std::optional<Buckets>& reference = parts_[indexOf(Part::Reference)];
  require(reference || adapter(), "no reference model is loaded");
  return weightsOf(reference ? &*reference : nullptr);
}

Passes Engine::passesOver(Weights& weights, FeatureCache& features, double temperature) const {
  return {decoder_, features, weights, placement().group.get(), options_.passes, temperature};
}

Retries Engine::retries() { return {options_.passes, static_cast<ReplayGroup*>(placement().group.get()), device()}; }

void Engine::releaseMemory() {
  forgetResults(true);
  trimHostArena();
}

void Engine::runForward(const Batch& batch, const std::function<void(const Batch&)>& work) {
  batch.validate(decoder_.spec());
  for (Retries tries = retries(); !tries.attempt(batch, work, [this] { releaseMemory(); });) {
  }
}

BatchScores Engine::score(const Batch& batch, double temperature, bool byReference) {
  BatchScores scores;
  runForward(batch, [&](const Batch& rows) {
    Weights weights = byReference ? referenceWeights() : weightsOf(&weights_);
    FeatureCache unkept(features_.tower(), 0);
    scores = passesOver(weights, byReference ? referenceFeatures(unkept) : features_, temperature).score(rows);
  });
  return scores;
}

std::vector<float> Engine::divergences(const Batch& batch, double temperature) {
  std::vector<float> divergences;
  runForward(batch, [&](const Batch& rows) {
    Weights reference = referenceWeights(), weights = weightsOf(&weights_);
    FeatureCache unkept(features_.tower(), 0);
    divergences = passesOver(weights, features_, temperature)
                      .divergences(rows, passesOver(reference, referenceFeatures(unkept), temperature));
  });
  return divergences;
}

BatchLoss Engine::addGradient(const Batch& batch, const GradientCall& call) {
  Weights weights = weightsOf(&weights_);
  Gradients gradients(part(Part::Gradients), placement());
  return passesOver(weights, features_, call.temperature)
      .forwardBackward(batch, call.targets, call.settings, gradients, scheduler_.kept(),
                       [this] { scheduler_.forgetActivations(); });
}

BatchLoss Engine::forwardBackward(const Batch& batch, const LossTargets& targets, const LossSettings& settings,
                                  double temperature) {
  require(!gradientsAreSummed_, "the ranks have summed their gradients, so a step has to come next");
  batch.validate(decoder_.spec());
  targets.validate(batch, settings, decoder_.spec());
  part(Part::Gradients);
  gradientCalls_.push_back({batch, targets, settings, temperature});
  BatchLoss loss;
  try {
    Retries tries = retries();
    for (size_t next = gradientCalls_.size() - 1; next < gradientCalls_.size();) {
      const GradientCall& call = gradientCalls_[next++];
      const auto add = [&](const Batch& rows) { loss = addGradient(rows, call); };
      if (tries.attempt(call.batch, add, [this] { releaseMemory(); })) continue;
      zeroGradient();
      next = 0;
    }
  } catch (...) {
    // Half a pass's gradient must not reach the weights.
    discardGradient();
    throw;
  }
  gradientsAreSummed_ = hasGroup() && placement().zeroStage < 2;
  for (size_t row = 0; row < loss.statistics.size(); row += static_cast<size_t>(RowStatistic::Count)) {
    lossIsFinite_ &= std::isfinite(loss.statistics[row + static_cast<size_t>(RowStatistic::Loss)]);
  }
  return loss;
}

void Engine::zeroGradient() {
  const Buckets& gradients = part(Part::Gradients);
  for (int64_t bucket = 0; bucket < gradients.count(); ++bucket) gradients.local(bucket).zero_();
}

void Engine::discardGradient() {
  zeroGradient();
  gradientCalls_.clear();
  gradientsAreSummed_ = false;
  lossIsFinite_ = true;
}

StepResult Engine::step(const StepSettings& settings) {
  const Phase phase("optimizer");
  // Even if the step is not applied: a resumed run would not have them.
  forgetResults(false);
  const bool isSpoilt = hasGroup() ? largestOverRanks(*placement().group, !lossIsFinite_, device()) : !lossIsFinite_;
  if (isSpoilt) {
    discardGradient();
    return {std::numeric_limits<double>::quiet_NaN(), false};
  }
  const StepResult result = adamwStep(
      {*kernels_, *hostKernels_}, placement().device,
      {part(Part::Weights), part(Part::Gradients), part(Part::FirstMoments), part(Part::SecondMoments)}, settings);
  gradientCalls_.clear();
  gradientsAreSummed_ = false;
  if (result.applied) publishBuckets(std::ssize(*trainedLayouts_));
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
