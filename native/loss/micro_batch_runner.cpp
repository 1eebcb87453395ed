#include "native/loss/micro_batch_runner.h"

#include <deque>

#include "native/distributed/process_group.h"
#include "native/model/value_head.h"
#include "native/profile.h"

namespace cohort {
namespace {

/// `values[index]` for each index, on the device; undefined for no values.
template <typename Out, typename In>
Tensor gather(const std::vector<In>& values, const std::vector<int64_t>& indexes, at::Device device) {
  if (values.empty()) return {};
  std::vector<Out> picked;
  for (const int64_t index : indexes) picked.push_back(values[index]);
  return toTensor(picked, device);
}

/// A value for each scored token, from one for each output. `outputs` is undefined if they correspond one to one.
Tensor spread(const Tensor& values, const Tensor& outputs) {
  return outputs.defined() ? values.index_select(0, outputs) : values;
}

/// The gradient of `spread`, for `count` outputs. It passes an undefined gradient on.
Tensor summed(const Tensor& gradient, const Tensor& outputs, int64_t count) {
  if (!gradient.defined() || !outputs.defined()) return gradient;
  return at::zeros({count}, gradient.options()).index_add_(0, outputs, gradient);
}

LossInputs lossInputsOf(const MicroBatch& microBatch, const LossTargets& targets, at::Device device) {
  LossInputs inputs;
  inputs.row = toTensor(microBatch.scoredRows, device);
  inputs.rows = std::ssize(targets.weights);
  inputs.advantage = targets.tokenAdvantages.empty()
                         ? gather<float>(targets.advantages, microBatch.scoredRows, device)
                         : gather<float>(targets.tokenAdvantages, microBatch.scoredTokens, device);
  inputs.oldValue = gather<float>(targets.oldValues, microBatch.scoredTokens, device);
  inputs.valueTarget = gather<float>(targets.valueTargets, microBatch.scoredTokens, device);
  inputs.weight = gather<float>(targets.weights, microBatch.scoredRows, device);
  inputs.old = gather<float>(targets.old, microBatch.scoredTokens, device);
  inputs.reference = gather<float>(targets.reference, microBatch.scoredTokens, device);
  inputs.sampler = gather<float>(targets.sampler, microBatch.scoredTokens, device);
  inputs.surrogateScale = gather<float>(targets.surrogateScales, microBatch.scoredTokens, device);
  inputs.entropyWeight = gather<float>(targets.entropyWeights, microBatch.scoredTokens, device);
  return inputs;
}

/// The inputs of one block. `scores` has the block's outputs, and `outputs` says which each scored token has.
LossInputs narrowed(LossInputs inputs, Span span, const TokenScores& scores, const Tensor& outputs,
                    const Tensor& tokenWeights) {
  for (Tensor* tensor :
       {&inputs.row, &inputs.advantage, &inputs.weight, &inputs.old, &inputs.reference, &inputs.sampler,
        &inputs.surrogateScale, &inputs.entropyWeight, &inputs.oldValue, &inputs.valueTarget}) {
    *tensor = part(*tensor, span);
  }
  inputs.logprob = spread(scores.logprob, outputs);
  inputs.entropy = spread(scores.entropy, outputs);
  inputs.tokenWeight = tokenWeights;
  return inputs;
}

/// Copies one value per output of the micro-batch to the batch's tokens that it predicts.
void scatter(const Tensor& numbers, const MicroBatch& microBatch, std::vector<float>& perToken) {
  const std::vector<float> values = toVector<float>(numbers);
  for (const auto& [outputs, scored] : microBatch.blocks) {
    for (int64_t i = scored.start; i < scored.end(); ++i) {
      perToken[microBatch.scoredTokens[i]] = values[outputs.start + microBatch.scoredOutputs[i]];
    }
  }
}

/// For each token, the sum of `ofRows` [rows, experts] over the rows that have it.
std::vector<float> balancingOf(const MicroBatch& microBatch, std::span<const float> ofRows, int64_t experts) {
  std::vector<float> sums(microBatch.parents.size() * experts);
  const auto add = [&](const float* from, int64_t token) {
    std::transform(from, from + experts, &sums[token * experts], &sums[token * experts], std::plus());
  };
  for (const auto& [row, last] : microBatch.rowEnds) add(&ofRows[row * experts], last);
  for (int64_t token = std::ssize(microBatch.parents) - 1; token > 0; --token) {
    if (microBatch.parents[token] >= 0) add(&sums[token * experts], microBatch.parents[token]);
  }
  return sums;
}

}  // namespace

void LossTargets::validate(const Batch& batch, const LossSettings& settings, const ModelSpec& spec) const {
  require(std::ssize(advantages) == batch.rows() && std::ssize(weights) == batch.rows(),
          "each row needs an advantage and a weight");
  for (const auto* perToken :
       {&old, &reference, &sampler, &surrogateScales, &entropyWeights, &tokenAdvantages, &oldValues, &valueTargets}) {
    require(perToken->empty() || perToken->size() == batch.tokens.size(), "a per-token array has the wrong length");
  }
  require(oldValues.size() == valueTargets.size() && (oldValues.empty() || spec.valueHead),
          "a value loss needs a value head, old values and targets");
  require(balancing.empty() || std::ssize(balancing) == batch.rows() * routeShapeOf(spec.layers).experts,
          "a balancing loss needs a weight for each row and expert");
  require(settings.beta == 0 || reference.size() == batch.tokens.size(), "a KL term needs reference log-probs");
  require(settings.correction == Correction::None || sampler.size() == batch.tokens.size(),
          "the correction needs the sampler's log-probs");
}

MicroBatchRunner::MicroBatchRunner(const Decoder& decoder, FeatureCache& features, Weights& weights,
                                   ProcessGroup* group, MicroBatchLimits limits, double temperature)
    : decoder_(decoder),
      features_(features),
      weights_(weights),
      group_(group),
      limits_(limits),
      head_(decoder, weights, limits.headSlice, temperature) {}

int64_t MicroBatchRunner::dummyMicroBatches(int64_t own, bool inLockstep) const {
  return inLockstep ? allReduceMax(*group_, own) - own : 0;
}

void MicroBatchRunner::encodePictures(std::vector<MicroBatch>& microBatches, Features& features) const {
  std::vector<const Picture*> pictures;
  for (MicroBatch& microBatch : microBatches) {
    if (microBatch.tokens.kept) continue;
    for (const PicturePart& part : microBatch.tokens.pictures) pictures.push_back(part.picture);
    microBatch.tokens.features = &features;
  }
  features = features_.featuresOf(weights_, pictures, weights_.needsLockstep() ? group_ : nullptr);
}

void MicroBatchRunner::backwardTower(const PictureGradients& pictures, Gradients& gradients) const {
  int64_t left = std::ssize(pictures) + dummyMicroBatches(std::ssize(pictures), group_ != nullptr);
  for (auto next = pictures.begin(); left > 0;) {
    const bool isDummy = next == pictures.end() || *limits_.interrupted;
    const auto [picture, gradFeatures] = isDummy ? PictureGradients::mapped_type() : (next++)->second;
    gradients.beginMicroBatch(--left == 0);
    features_.tower()->backward(weights_, picture, gradFeatures, limits_.recompute, gradients);
  }
}

Packing MicroBatchRunner::packing(bool replaysRoutes) const {
  Packing packing{limits_.tokens, limits_.headSlice, decoder_.kernels().minSharedTokens(), limits_.mergesRows};
  packing.replaysRoutes = replaysRoutes;
  return packing;
}

void MicroBatchRunner::forwardAll(
    const Batch& batch, const Packing& packing,
    const std::function<void(const MicroBatch&, const HeadInputs&, const Tensor& routes)>& visit) const {
  std::vector<MicroBatch> microBatches = planMicroBatches(batch, decoder_.spec(), packing);
  Features features;
  encodePictures(microBatches, features);
  int64_t left = std::ssize(microBatches) + dummyMicroBatches(std::ssize(microBatches), weights_.needsLockstep());
  for (const MicroBatch& microBatch : microBatches) {
    if (*limits_.interrupted) break;
    if (&microBatch != &microBatches.front()) limits_.betweenMicroBatches();
    --left;
    const Phase phase("scoring");
    const DeviceTokens tokens = decoder_.toDevice(microBatch.tokens);
    visit(microBatch, {decoder_.forward(weights_, tokens), toTensor(microBatch.targets, decoder_.device())},
          tokens.routes);
  }
  for (; left > 0 && weights_.needsLockstep(); --left) decoder_.forward(weights_, PackedTokens::dummy());
}

BatchScores MicroBatchRunner::score(const Batch& batch, bool replaysRoutes) const {
  const std::vector<float> zeros(batch.tokens.size());
  // When the reference is a LoRA base model, it has no value head.
  const bool hasValues = hasValueHead(weights_.root());
  BatchScores result{zeros, zeros, hasValues ? zeros : std::vector<float>()};
  forwardAll(batch, packing(replaysRoutes), [&](const MicroBatch& microBatch, const HeadInputs& head, const Tensor&) {
    const TokenScores scores = head_.score(head);
    scatter(scores.logprob, microBatch, result.logprobs);
    scatter(scores.entropy, microBatch, result.entropies);
    if (hasValues) scatter(valuesOf(weights_.root(), head.hidden), microBatch, result.values);
  });
  return result;
}

BatchRoutes MicroBatchRunner::route(const Batch& batch) const {
  const RouteShape& shape = decoder_.routeShape();
  require(shape.layers > 0, "the model has no experts");
  BatchRoutes result{std::vector<RouteBytes>(batch.promptOffsets.size() - 1), std::vector<RouteBytes>(batch.rows())};
  Packing all = packing();
  all.feedsAll = true;
  forwardAll(batch, all, [&](const MicroBatch& microBatch, const HeadInputs&, const Tensor& onDevice) {
    const std::vector<int32_t> routes = toVector<int32_t>(onDevice);
    for (auto [row, token] : microBatch.rowEnds) {
      const auto readBack = [&, &token = token](RouteBytes& bytes, int64_t tokens) {
        bytes.resize(tokens * shape.bytesPerToken());
        for (; tokens > 0; token = microBatch.parents[token])
          encodeRoutes(routes, token, shape, &bytes[--tokens * shape.bytesPerToken()]);
      };
      const int64_t prompt = batch.promptOfRow[row];
      readBack(result.ofRows[row], batch.rowSpan(row).length);
      if (result.ofPrompts[prompt].empty()) readBack(result.ofPrompts[prompt], batch.promptSpan(prompt).length);
    }
  });
  return result;
}

std::vector<float> MicroBatchRunner::divergences(const Batch& batch, const MicroBatchRunner& reference) const {
  // Both models use the same micro-batches. The reference's hidden states wait in host memory, which can hold the whole
  // batch.
  std::deque<Tensor> states;
  reference.forwardAll(batch, packing(false), [&](const MicroBatch&, const HeadInputs& head, const Tensor&) {
    states.push_back(head.hidden.cpu());
  });
  std::vector<float> result(batch.tokens.size());
  forwardAll(batch, packing(), [&](const MicroBatch& microBatch, const HeadInputs& head, const Tensor&) {
    scatter(head_.divergence(head.hidden, reference.head_, states.front().to(head.hidden.device())), microBatch,
            result);
    states.pop_front();
  });
  return result;
}

Tensor MicroBatchRunner::trainMicroBatch(const MicroBatch& microBatch, const LossTargets& targets,
                                         const LossSettings& settings, const Tensor& statistics, Gradients& gradients,
                                         PictureGradients& pictures) const {
  Tape tape;
  tape.recompute = limits_.recompute;
  const HeadInputs head = [&] {
    const Phase phase("forward");
    return HeadInputs{microBatch.tokens.kept ? decoder_.forwardFromKept(weights_, microBatch.tokens, tape)
                                             : decoder_.forward(weights_, microBatch.tokens, &tape),
                      toTensor(microBatch.targets, decoder_.device())};
  }();
  LossInputs inputs = lossInputsOf(microBatch, targets, decoder_.device());
  const bool sharesOutputs = microBatch.targets.size() < microBatch.scoredOutputs.size();
  const Tensor scoredOutputs = sharesOutputs ? toTensor(microBatch.scoredOutputs, decoder_.device()) : Tensor();
  const bool isScored = !microBatch.blocks.empty();
  const Tensor values = isScored && inputs.oldValue.defined() ? valuesOf(weights_.root(), head.hidden) : Tensor();
  const Tensor gradHidden = isScored ? at::empty_like(head.hidden) : at::zeros_like(head.hidden);
  std::vector<Tensor> results, scoredValues, gradValues;
  for (size_t index = 0; index < microBatch.blocks.size(); ++index) {
    const Phase phase("head and loss");
    const HeadBlock& block = microBatch.blocks[index];
    const Tensor outputs = block.outputs.length < block.scored.length ? part(scoredOutputs, block.scored) : Tensor();
    const auto lossOf = [&](const TokenScores& scores, const Tensor& tokenWeights) {
      LossInputs own = narrowed(inputs, block.scored, scores, outputs, tokenWeights);
      if (values.defined()) own.value = scoredValues.emplace_back(spread(part(values, block.outputs), outputs));
      LossOutputs loss = policyLoss(settings, own);
      statistics.index_add_(0, own.row, loss.statistics);
      results.push_back(own.logprob);
      for (Tensor* gradient : {&loss.gradLogprob, &loss.gradEntropy, &loss.gradValue}) {
        *gradient = summed(*gradient, outputs, block.outputs.length);
      }
      gradValues.push_back(loss.gradValue);
      return loss;
    };
    if (microBatch.groups.empty()) {
      head_.backward(head.slice(block.outputs), lossOf, part(gradHidden, block.outputs), gradients);
    } else {
      head_.backward(head.slice(block.outputs), microBatch.groups[index], settings.tokenWeightSpan, lossOf,
                     part(gradHidden, block.outputs), gradients);
    }
  }
  const Phase phase("backward");
  if (values.defined()) valuesBackward(weights_.root(), head.hidden, at::cat(gradValues), gradients.root(), gradHidden);
  results.insert(results.end(), scoredValues.begin(), scoredValues.end());
  const Tensor gradFeatures = decoder_.backward(weights_, tape, gradHidden, gradients);
  if (const Tensor& loss = tape.layerContext.balancingLoss; loss.defined()) {
    statistics[microBatch.rowEnds.front().first][static_cast<int>(RowStatistic::Balancing)].add_(loss);
  }
  for (int64_t first = 0; const auto& [picture, span] : microBatch.tokens.pictures) {
    if (!gradFeatures.defined()) break;
    Tensor& sum = pictures.try_emplace(picture->key, picture, Tensor()).first->second.second;
    if (!sum.defined()) {
      const int64_t tokens = Grid(*picture, *decoder_.spec().tower).visionTokens();
      sum = gradFeatures.new_zeros({gradFeatures.size(0), tokens, gradFeatures.size(2)});
    }
    sum.narrow(1, span.start, span.length).add_(gradFeatures.narrow(1, first, span.length));
    first += span.length;
  }
  return isScored ? at::cat(results) : statistics.new_empty({0});
}

BatchLoss MicroBatchRunner::forwardBackward(const Batch& batch, const LossTargets& targets,
                                            const LossSettings& settings, Gradients& gradients, KeptActivations& kept,
                                            const std::function<void()>& release) const {
  const std::optional<AdapterSpec>& adapter = decoder_.spec().adapter;
  Packing packing = this->packing();
  packing.coupling = settings.tokenWeightSpan > 0 ? Coupling::Groups
                     : settings.couplesTokens()   ? Coupling::Rows
                                                  : Coupling::None;
  // With sharded weights every rank must take part in every forward pass, so kept activations cannot be used.
  packing.kept = weights_.needsLockstep() ? nullptr : &kept;
  if (adapter && adapter->dropout > 0) packing.dropoutSeed = targets.dropoutSeed;
  packing.feedsAll = !targets.balancing.empty();
  std::vector<MicroBatch> microBatches = planMicroBatches(batch, decoder_.spec(), packing);
  Features features;
  encodePictures(microBatches, features);
  PictureGradients pictures;
  // A rank with no rows still needs one micro-batch, to contribute zeros to the gradient reduction.
  const int64_t dummies = std::max<int64_t>(dummyMicroBatches(std::ssize(microBatches), gradients.needsLockstep()),
                                            group_ && microBatches.empty());
  const int64_t width = static_cast<int64_t>(RowStatistic::Count);
  const Tensor statistics = at::zeros({batch.rows(), width}, at::dtype(at::kFloat).device(decoder_.device()));
  std::vector<Tensor> results{statistics.flatten()};
  int64_t left = std::ssize(microBatches) + dummies;
  size_t done = 0;
  for (; done < microBatches.size() && !*limits_.interrupted; ++done) {
    if (done > 0) limits_.betweenMicroBatches();
    if (!microBatches[done].tokens.kept) release();
    gradients.beginMicroBatch(--left == 0);
    std::vector<float>& balancing = microBatches[done].tokens.balancing;
    if (packing.feedsAll) balancing = balancingOf(microBatches[done], targets.balancing, decoder_.routeShape().experts);
    results.push_back(trainMicroBatch(microBatches[done], targets, settings, statistics, gradients, pictures));
    balancing = std::vector<float>();
  }
  microBatches.resize(done);
  if (!gradients.needsLockstep()) left = std::min<int64_t>(left, group_ != nullptr);
  while (left > 0) {
    gradients.beginMicroBatch(--left == 0);
    Tape tape;
    const Tensor hidden = decoder_.forward(weights_, PackedTokens::dummy(), &tape);
    decoder_.backward(weights_, tape, at::zeros_like(hidden), gradients);
  }
  if (decoder_.spec().trainsTower()) {
    release();
    backwardTower(pictures, gradients);
  }
  gradients.finish();

  const std::vector<float> values = toVector<float>(at::cat(results));
  auto next = values.begin() + statistics.numel();
  BatchLoss loss{{values.begin(), next}, std::vector<float>(batch.tokens.size())};
  loss.values.resize(targets.oldValues.size());
  for (const MicroBatch& microBatch : microBatches) {
    for (const int64_t token : microBatch.scoredTokens) loss.logprobs[token] = *next++;
    if (!loss.values.empty()) {
      for (const int64_t token : microBatch.scoredTokens) loss.values[token] = *next++;
    }
    loss.tokens += std::ssize(microBatch.tokens.ids);
    loss.reusedTokens += std::ssize(microBatch.tokens.keptSlots);
  }
  return loss;
}

}  // namespace cohort
