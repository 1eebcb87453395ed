#include "native/loss/passes.h"

#include "native/model/lockstep.h"
#include "native/profile.h"

namespace cohort {
namespace {

Tensor part(const Tensor& tensor, Span span) {
  return tensor.defined() ? tensor.narrow(0, span.start, span.length) : tensor;
}

/// As few slices as `most` allows, of nearly equal length: a short last one would run slowly.
std::vector<Span> evenSlices(int64_t count, int64_t most) {
  const int64_t pieces = (count + most - 1) / most;
  std::vector<Span> slices;
  for (int64_t i = 0; i < pieces; ++i) {
    slices.push_back({count * i / pieces, count * (i + 1) / pieces - count * i / pieces});
  }
  return slices;
}

/// Runs of whole rows, each no longer than `most` unless it is a single row.
std::vector<Span> wholeRows(const std::vector<int64_t>& rowOfOutput, int64_t most) {
  std::vector<Span> blocks;
  for (int64_t start = 0, end = 0; start < std::ssize(rowOfOutput); start = end) {
    while (end < std::ssize(rowOfOutput) && rowOfOutput[end] == rowOfOutput[start]) ++end;
    if (blocks.empty() || end - blocks.back().start > most) blocks.push_back({start, 0});
    blocks.back().length += end - start;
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

LossInputs lossInputsOf(const Pass& pass, const LossTargets& targets, at::Device device) {
  LossInputs inputs;
  inputs.row = toTensor(pass.scoredRows, device);
  inputs.rows = std::ssize(targets.weights);
  inputs.advantage = gather<float>(targets.advantages, pass.scoredRows, device);
  inputs.weight = gather<float>(targets.weights, pass.scoredRows, device);
  inputs.old = gather<float>(targets.old, pass.scoredTokens, device);
  inputs.reference = gather<float>(targets.reference, pass.scoredTokens, device);
  inputs.sampler = gather<float>(targets.sampler, pass.scoredTokens, device);
  inputs.surrogateScale = gather<float>(targets.surrogateScales, pass.scoredTokens, device);
  inputs.entropyWeight = gather<float>(targets.entropyWeights, pass.scoredTokens, device);
  return inputs;
}

LossInputs narrowed(LossInputs inputs, Span span, const TokenScores& scores) {
  for (Tensor* tensor : {&inputs.row, &inputs.advantage, &inputs.weight, &inputs.old, &inputs.reference,
                         &inputs.sampler, &inputs.surrogateScale, &inputs.entropyWeight}) {
    *tensor = part(*tensor, span);
  }
  inputs.logprob = scores.logprob;
  inputs.entropy = scores.entropy;
  return inputs;
}

}  // namespace

void LossTargets::validate(const Batch& batch, const LossSettings& settings) const {
  require(std::ssize(advantages) == batch.rows() && std::ssize(weights) == batch.rows(),
          "each row needs an advantage and a weight");
  for (const auto* perToken : {&old, &reference, &sampler, &surrogateScales, &entropyWeights}) {
    require(perToken->empty() || perToken->size() == batch.tokens.size(), "a per-token array has the wrong length");
  }
  require(settings.beta == 0 || reference.size() == batch.tokens.size(), "a KL term needs reference log-probs");
  require(settings.correction == Correction::None || sampler.size() == batch.tokens.size(),
          "the correction needs the sampler's log-probs");
}

Passes::Passes(const Decoder& decoder, Weights& weights, Group* group, PassLimits limits, double temperature)
    : decoder_(decoder), weights_(weights), group_(group), limits_(limits), temperature_(temperature) {
  require(std::isfinite(temperature) && temperature > 0, "the temperature must be above 0");
}

int64_t Passes::fillerPasses(int64_t own, bool inLockstep) const {
  return inLockstep ? largestOverRanks(*group_, own, decoder_.device()) - own : 0;
}

Passes::HeadInputs Passes::HeadInputs::slice(Span span) const { return {part(hidden, span), part(targets, span)}; }

Passes::HeadInputs Passes::headInputs(const Batch& batch, const Pass& pass, Tape* tape) const {
  return {
      pass.tokens.kept ? decoder_.recall(weights_, pass.tokens, *tape) : decoder_.forward(weights_, pass.tokens, tape),
      gather<int64_t>(batch.tokens, pass.scoredTokens, decoder_.device())};
}

TokenScores Passes::scoreSlices(const HeadInputs& head) const {
  std::vector<Tensor> logprobs, entropies, logSumExps;
  for (const Span span : evenSlices(head.targets.size(0), limits_.headSlice)) {
    const auto [hidden, targets] = head.slice(span);
    const TokenScores scores = decoder_.kernels().scoreTokens(decoder_.logits(weights_, hidden), targets, temperature_);
    logprobs.push_back(scores.logprob);
    entropies.push_back(scores.entropy);
    logSumExps.push_back(scores.logSumExp);
  }
  return {at::cat(logprobs), at::cat(entropies), at::cat(logSumExps)};
}

BatchScores Passes::score(const Batch& batch) const {
  BatchScores result{std::vector<float>(batch.tokens.size()), std::vector<float>(batch.tokens.size())};
  const std::vector<Pass> passes = planPasses(batch, limits_.tokens);
  int64_t left = std::ssize(passes) + fillerPasses(std::ssize(passes), weights_.needsLockstep());
  for (const Pass& pass : passes) {
    if (*limits_.interrupted) break;
    --left;
    const Phase phase("scoring");
    const TokenScores scores = scoreSlices(headInputs(batch, pass, nullptr));
    const std::vector<float> values = toVector<float>(at::stack({scores.logprob, scores.entropy}, 1));
    for (size_t i = 0; i < pass.scoredTokens.size(); ++i) {
      result.logprobs[pass.scoredTokens[i]] = values[2 * i];
      result.entropies[pass.scoredTokens[i]] = values[2 * i + 1];
    }
  }
  for (; left > 0 && weights_.needsLockstep(); --left) decoder_.forward(weights_, PackedTokens::filler());
  return result;
}

void Passes::backwardBlock(const HeadInputs& block, const std::function<LossOutputs(const TokenScores&)>& lossOf,
                           const Tensor& gradHidden, Gradients& gradients) const {
  const Kernels& kernels = decoder_.kernels();
  // A block of one slice keeps its logits. A longer one has to compute them again once the loss is known.
  const std::vector<Span> slices = evenSlices(block.targets.size(0), limits_.headSlice);
  const Tensor kept = slices.size() == 1 ? decoder_.logits(weights_, block.hidden) : Tensor();
  const TokenScores scores =
      kept.defined() ? kernels.scoreTokens(kept, block.targets, temperature_) : scoreSlices(block);
  const LossOutputs loss = lossOf(scores);
  for (const Span span : slices) {
    const auto [hidden, targets] = block.slice(span);
    const Tensor gradLogits = kernels.scoreTokensBackward(
        kept.defined() ? kept : decoder_.logits(weights_, hidden), targets, temperature_,
        {part(scores.logprob, span), part(scores.entropy, span), part(scores.logSumExp, span)},
        part(loss.gradLogprob, span), part(loss.gradEntropy, span));
    part(gradHidden, span).copy_(decoder_.logitsBackward(weights_, hidden, gradLogits, gradients));
  }
}

Tensor Passes::backwardPass(const Batch& batch, const Pass& pass, const LossTargets& targets,
                            const LossSettings& settings, const Tensor& statistics, Gradients& gradients) const {
  Tape tape;
  tape.recompute = limits_.recompute;
  const HeadInputs head = [&] {
    const Phase phase("forward");
    return headInputs(batch, pass, &tape);
  }();
  const LossInputs inputs = lossInputsOf(pass, targets, decoder_.device());
  const Tensor gradHidden = at::empty_like(head.hidden);
  std::vector<Tensor> logprobs;
  for (const Span span : settings.couplesTokens() ? wholeRows(pass.scoredRows, limits_.headSlice)
                                                  : evenSlices(head.targets.size(0), limits_.headSlice)) {
    const Phase phase("head and loss");
    const auto lossOf = [&](const TokenScores& scores) {
      LossOutputs loss = policyLoss(settings, narrowed(inputs, span, scores));
      statistics.index_add_(0, part(inputs.row, span), loss.statistics);
      logprobs.push_back(scores.logprob);
      return loss;
    };
    backwardBlock(head.slice(span), lossOf, part(gradHidden, span), gradients);
  }
  const Phase phase("backward");
  decoder_.backward(weights_, tape, gradHidden, gradients);
  return at::cat(logprobs);
}

BatchLoss Passes::forwardBackward(const Batch& batch, const LossTargets& targets, const LossSettings& settings,
                                  Gradients& gradients, KeptActivations& kept,
                                  const std::function<void()>& release) const {
  const std::optional<AdapterSpec>& adapter = decoder_.spec().adapter;
  const auto dropoutSeed = adapter && adapter->dropout > 0 ? std::optional(targets.dropoutSeed) : std::nullopt;
  // With sharded weights every rank has to take part in every forward pass.
  std::vector<Pass> passes = planPasses(batch, limits_.tokens, weights_.needsLockstep() ? nullptr : &kept, dropoutSeed);
  // Even a rank with no rows needs one pass in which to add its zeros to the sum.
  const int64_t fillers =
      std::max<int64_t>(fillerPasses(std::ssize(passes), gradients.needsLockstep()), group_ && passes.empty());
  const int64_t width = static_cast<int64_t>(RowStatistic::Count);
  const Tensor statistics = at::zeros({batch.rows(), width}, at::dtype(at::kFloat).device(decoder_.device()));
  std::vector<Tensor> results{statistics.flatten()};
  int64_t left = std::ssize(passes) + fillers;
  size_t done = 0;
  for (; done < passes.size() && !*limits_.interrupted; ++done) {
    if (!passes[done].tokens.kept) release();
    gradients.beginPass(--left == 0);
    results.push_back(backwardPass(batch, passes[done], targets, settings, statistics, gradients));
  }
  passes.resize(done);
  if (!gradients.needsLockstep()) left = std::min<int64_t>(left, group_ != nullptr);
  while (left > 0) {
    gradients.beginPass(--left == 0);
    Tape tape;
    const Tensor hidden = decoder_.forward(weights_, PackedTokens::filler(), &tape);
    decoder_.backward(weights_, tape, at::zeros_like(hidden), gradients);
  }
  gradients.finish();

  const std::vector<float> values = toVector<float>(at::cat(results));
  auto next = values.begin() + statistics.numel();
  BatchLoss loss{{values.begin(), next}, std::vector<float>(batch.tokens.size())};
  for (const Pass& pass : passes) {
    for (const int64_t token : pass.scoredTokens) loss.logprobs[token] = *next++;
    loss.tokens += std::ssize(pass.tokens.ids);
    loss.reusedTokens += std::ssize(pass.tokens.keptSlots);
  }
  return loss;
}

}  // namespace cohort
