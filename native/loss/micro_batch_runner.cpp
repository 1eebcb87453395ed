#include "native/loss/micro_batch_runner.h"

#include <deque>

#include "native/distributed/process_group.h"
#include "native/model/value_head.h"
#include "native/profile.h"

namespace cohort {
namespace {

/// Splits the outputs at row boundaries into blocks of at most `maxLength`. A longer row is a block of its own.
std::vector<Span> wholeRows(const std::vector<int64_t>& rowOfOutput, int64_t maxLength) {
  std::vector<Span> blocks;
  for (int64_t start = 0, end = 0; start < std::ssize(rowOfOutput); start = end) {
    while (end < std::ssize(rowOfOutput) && rowOfOutput[end] == rowOfOutput[start]) ++end;
    if (blocks.empty() || end - blocks.back().start > maxLength) blocks.push_back({start, 0});
    blocks.back().length += end - start;
  }
  return blocks;
}

/// Splits a micro-batch's outputs into blocks whose losses are independent of each other.
std::vector<Span> lossBlocks(const MicroBatch& microBatch, const LossSettings& settings, int64_t slice) {
  if (microBatch.groups.empty()) {
    return settings.couplesTokens() ? wholeRows(microBatch.scoredRows, slice)
                                    : evenSlices(std::ssize(microBatch.scoredRows), slice);
  }
  std::vector<Span> blocks;
  for (const GroupPositions& group : microBatch.groups) {
    blocks.push_back({blocks.empty() ? 0 : blocks.back().end(), group.tokensAt({0, group.count()}).length});
  }
  return blocks;
}

/// `values[index]` for each index, on the device; undefined for no values.
template <typename Out, typename In>
Tensor gather(const std::vector<In>& values, const std::vector<int64_t>& indexes, at::Device device) {
  if (values.empty()) return {};
  std::vector<Out> picked;
  for (const int64_t index : indexes) picked.push_back(values[index]);
  return toTensor(picked, device);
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

LossInputs narrowed(LossInputs inputs, Span span, const TokenScores& scores, const Tensor& tokenWeights) {
  for (Tensor* tensor :
       {&inputs.row, &inputs.advantage, &inputs.weight, &inputs.old, &inputs.reference, &inputs.sampler,
        &inputs.surrogateScale, &inputs.entropyWeight, &inputs.value, &inputs.oldValue, &inputs.valueTarget}) {
    *tensor = part(*tensor, span);
  }
  inputs.logprob = scores.logprob;
  inputs.entropy = scores.entropy;
  inputs.tokenWeight = tokenWeights;
  return inputs;
}

/// Copies one value per output of the micro-batch to that token's index in the batch.
void scatter(const Tensor& numbers, const MicroBatch& microBatch, std::vector<float>& perToken) {
  const std::vector<float> values = toVector<float>(numbers);
  for (size_t i = 0; i < values.size(); ++i) perToken[microBatch.scoredTokens[i]] = values[i];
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
    pictures.insert(pictures.end(), microBatch.tokens.pictures.begin(), microBatch.tokens.pictures.end());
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

HeadInputs MicroBatchRunner::headInputs(const Batch& batch, const MicroBatch& microBatch, Tape* tape) const {
  return {microBatch.tokens.kept ? decoder_.forwardFromKept(weights_, microBatch.tokens, *tape)
                                 : decoder_.forward(weights_, microBatch.tokens, tape),
          gather<int64_t>(batch.tokens, microBatch.scoredTokens, decoder_.device())};
}

void MicroBatchRunner::forwardAll(const Batch& batch,
                                  const std::function<void(const MicroBatch&, const HeadInputs&)>& visit) const {
  std::vector<MicroBatch> microBatches = planMicroBatches(batch, limits_.tokens);
  Features features;
  encodePictures(microBatches, features);
  int64_t left = std::ssize(microBatches) + dummyMicroBatches(std::ssize(microBatches), weights_.needsLockstep());
  for (const MicroBatch& microBatch : microBatches) {
    if (*limits_.interrupted) break;
    if (&microBatch != &microBatches.front()) limits_.betweenMicroBatches();
    --left;
    const Phase phase("scoring");
    visit(microBatch, headInputs(batch, microBatch, nullptr));
  }
  for (; left > 0 && weights_.needsLockstep(); --left) decoder_.forward(weights_, PackedTokens::dummy());
}

BatchScores MicroBatchRunner::score(const Batch& batch) const {
  const std::vector<float> zeros(batch.tokens.size());
  // When the reference is a LoRA base model, it has no value head.
  const bool hasValues = hasValueHead(weights_.root());
  BatchScores result{zeros, zeros, hasValues ? zeros : std::vector<float>()};
  forwardAll(batch, [&](const MicroBatch& microBatch, const HeadInputs& head) {
    const TokenScores scores = head_.score(head);
    scatter(scores.logprob, microBatch, result.logprobs);
    scatter(scores.entropy, microBatch, result.entropies);
    if (hasValues) scatter(valuesOf(weights_.root(), head.hidden), microBatch, result.values);
  });
  return result;
}

std::vector<float> MicroBatchRunner::divergences(const Batch& batch, const MicroBatchRunner& reference) const {
  // Both models use the same micro-batches. The reference's hidden states wait in host memory, which can hold the whole
  // batch.
  std::deque<Tensor> states;
  reference.forwardAll(batch, [&](const MicroBatch&, const HeadInputs& head) { states.push_back(head.hidden.cpu()); });
  std::vector<float> result(batch.tokens.size());
  forwardAll(batch, [&](const MicroBatch& microBatch, const HeadInputs& head) {
    scatter(head_.divergence(head.hidden, reference.head_, states.front().to(head.hidden.device())), microBatch,
            result);
    states.pop_front();
  });
  return result;
}

Tensor MicroBatchRunner::trainMicroBatch(const Batch& batch, const MicroBatch& microBatch, const LossTargets& targets,
                                         const LossSettings& settings, const Tensor& statistics, Gradients& gradients,
                                         PictureGradients& pictures) const {
  Tape tape;
  tape.recompute = limits_.recompute;
  const HeadInputs head = [&] {
    const Phase phase("forward");
    return headInputs(batch, microBatch, &tape);
  }();
  LossInputs inputs = lossInputsOf(microBatch, targets, decoder_.device());
  if (inputs.oldValue.defined()) inputs.value = valuesOf(weights_.root(), head.hidden);
  const Tensor gradHidden = at::empty_like(head.hidden);
  std::vector<Tensor> results, gradValues;
  const std::vector<Span> blocks = lossBlocks(microBatch, settings, limits_.headSlice);
  for (size_t block = 0; block < blocks.size(); ++block) {
    const Phase phase("head and loss");
    const Span span = blocks[block];
    const auto lossOf = [&](const TokenScores& scores, const Tensor& tokenWeights) {
      LossOutputs loss = policyLoss(settings, narrowed(inputs, span, scores, tokenWeights));
      statistics.index_add_(0, part(inputs.row, span), loss.statistics);
      results.push_back(scores.logprob);
      gradValues.push_back(loss.gradValue);
      return loss;
    };
    if (microBatch.groups.empty()) {
      head_.backward(head.slice(span), lossOf, part(gradHidden, span), gradients);
    } else {
      head_.backward(head.slice(span), microBatch.groups[block], settings.tokenWeightSpan, lossOf,
                     part(gradHidden, span), gradients);
    }
  }
  const Phase phase("backward");
  if (inputs.value.defined()) {
    valuesBackward(weights_.root(), head.hidden, at::cat(gradValues), gradients.root(), gradHidden);
    results.push_back(inputs.value);
  }
  const Tensor gradFeatures = decoder_.backward(weights_, tape, gradHidden, gradients);
  for (int64_t i = 0, firstToken = 0; gradFeatures.defined() && i < std::ssize(microBatch.tokens.pictures); ++i) {
    const Picture* picture = microBatch.tokens.pictures[i];
    const Tensor own = gradFeatures.narrow(1, firstToken, Grid(*picture, *decoder_.spec().tower).visionTokens());
    const auto [entry, isFirst] = pictures.try_emplace(picture->key, picture, own);
    if (!isFirst) entry->second.second.add_(own);
    firstToken += own.size(1);
  }
  return at::cat(results);
}

BatchLoss MicroBatchRunner::forwardBackward(const Batch& batch, const LossTargets& targets,
                                            const LossSettings& settings, Gradients& gradients, KeptActivations& kept,
                                            const std::function<void()>& release) const {
  const std::optional<AdapterSpec>& adapter = decoder_.spec().adapter;
  const auto dropoutSeed = adapter && adapter->dropout > 0 ? std::optional(targets.dropoutSeed) : std::nullopt;
  // With sharded weights every rank must take part in every forward pass, so kept activations cannot be used.
  std::vector<MicroBatch> microBatches = planMicroBatches(
      batch, limits_.tokens, weights_.needsLockstep() ? nullptr : &kept, dropoutSeed, settings.tokenWeightSpan > 0);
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
    results.push_back(trainMicroBatch(batch, microBatches[done], targets, settings, statistics, gradients, pictures));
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
