// Training on prefix trees: sharing changes the work, and nothing else.
#include <random>
#include <set>

#include "test/native/models.h"

namespace cohort::test {
namespace {

using Tokens = std::vector<int32_t>;

/// Each row continues some prefix of an earlier one, so rows repeat, branch at any depth and end inside each other. A
/// row's prompt is any prefix of it.
Batch randomForest(std::mt19937& random) {
  std::vector<Tokens> rows{{}};
  Batch batch;
  for (int groups = 2 + random() % 4; groups > 0; --groups) {
    const auto grow = [&](Tokens tokens, size_t least) {
      tokens.resize(least + random() % (tokens.size() - least + 1));
      for (int added = random() % 3 * (random() % 14); added > 0 || tokens.empty(); --added)
        tokens.push_back(random() % 3);
      return tokens;
    };
    const Tokens& model = rows[random() % rows.size()];
    const Tokens prompt = grow(model, random() % 2 * model.size() / 2);
    std::vector<Tokens> completions;
    for (int count = 1 + random() % 5; count > 0; --count) {
      const Tokens earlier = completions.empty() ? Tokens() : completions[random() % completions.size()];
      completions.push_back(random() % 4 == 0 ? earlier : grow(earlier, 0));
      rows.push_back(prompt);
      rows.back().insert(rows.back().end(), completions.back().begin(), completions.back().end());
    }
    addPrompt(batch, prompt, completions);
  }
  for (size_t token = 0; token < batch.tokens.size(); ++token) batch.mask.push_back(random() % 8 > 0);
  return batch;
}

LossTargets randomTargets(const Batch& batch) {
  const auto perToken = [&](double scale, double shift = 0) {
    return toVector<float>(at::randn({std::ssize(batch.tokens)}) * scale + shift);
  };
  LossTargets targets;
  targets.advantages = toVector<float>(at::randn({batch.rows()})),
  targets.weights = toVector<float>(at::rand({batch.rows()}));
  targets.reference = perToken(0.3, -5), targets.entropyWeights = perToken(0.1);
  targets.oldValues = perToken(1), targets.valueTargets = perToken(1);
  return targets;
}

/// One row of the batch as a batch of its own.
std::pair<Batch, LossTargets> rowOf(const Batch& batch, LossTargets targets, int64_t row) {
  const auto own = [span = batch.rowSpan(row)](const auto& all) {
    return std::vector(all.begin() + span.start, all.begin() + span.end());
  };
  Batch single;
  const auto prompt = batch.prompt(batch.promptOfRow[row], {}).tokens;
  addPrompt(single, {prompt.begin(), prompt.end()}, {own(batch.tokens)});
  single.mask = own(batch.mask);
  targets.advantages = {targets.advantages[row]}, targets.weights = {targets.weights[row]};
  for (auto* values : {&targets.reference, &targets.entropyWeights, &targets.oldValues, &targets.valueTargets}) {
    *values = own(*values);
  }
  return {single, targets};
}

DEVICE_TEST("a tree's gradient is that of its rows taken one by one, on random trees") {
  std::mt19937 random(2);
  for (int trial = 0; trial < (testDevice().is_cpu() ? 60 : 8); ++trial) {
    const Context context("trial ", trial);
    ModelSpec spec = std::array{rotarySpec(), learnedPositionSpec(), adapted(rotarySpec(), 0.3), hybridSpec(),
                                adapted(hybridSpec())}[trial % 5];
    spec.valueHead = true;
    const LossSettings settings{
        .ratioLevel = trial % 2 ? RatioLevel::RowMean : RatioLevel::Token, .beta = 0.2, .valueWeight = 0.5};
    EngineOptions options;
    options.microBatch.tokens = trial % 4 < 2 ? 4096 : 70, options.microBatch.headSlice = trial % 3 < 1 ? 512 : 20;
    const auto tree = randomEngine(spec, options), rows = randomEngine(spec);
    const Batch batch = randomForest(random);
    const LossTargets targets = randomTargets(batch);
    const BatchLoss actual = tree->forwardBackward(batch, targets, settings, 1);
    BatchLoss expected;
    std::vector<float> scores;
    for (int64_t row = 0; row < batch.rows(); ++row) {
      const auto [single, own] = rowOf(batch, targets, row);
      const BatchLoss loss = rows->forwardBackward(single, own, settings, 1);
      for (const auto part : {&BatchLoss::statistics, &BatchLoss::logprobs, &BatchLoss::values}) {
        std::ranges::copy(loss.*part, std::back_inserter(expected.*part));
      }
      std::ranges::copy(rows->score(single, 1, false).logprobs, std::back_inserter(scores));
    }
    for (const auto part : {&BatchLoss::statistics, &BatchLoss::logprobs, &BatchLoss::values}) {
      checkClose(toTensor(actual.*part, at::kCPU), toTensor(expected.*part, at::kCPU), 1e-4);
    }
    checkClose(toTensor(tree->score(batch, 1, false).logprobs, at::kCPU), toTensor(scores, at::kCPU), 1e-4);
    checkClose(flatten(tree->part(Part::Gradients)), flatten(rows->part(Part::Gradients)), 1e-4);
  }
}

TEST("each distinct prefix is one token and each distinct prediction one output, within the floor and the budget") {
  std::mt19937 random(4);
  for (int trial = 0; trial < 300; ++trial) {
    const Context context("trial ", trial);
    Batch batch = randomForest(random);
    batch.mask.clear();
    std::set<Tokens> inputs, predictions;
    int64_t longest = 0;
    for (int64_t row = 0; row < batch.rows(); ++row) {
      const auto prompt = batch.prompt(batch.promptOfRow[row], {}).tokens;
      Tokens all(prompt.begin(), prompt.end());
      for (const int32_t token : batch.rowTokens(row)) all.push_back(token), predictions.insert(all);
      for (size_t end = 1; end < all.size() && all.size() > prompt.size(); ++end)
        inputs.emplace(all.begin(), all.begin() + end);
      longest = std::max(longest, std::ssize(all) - 1);
    }
    if (inputs.empty()) continue;
    const MicroBatch whole = planMicroBatches(batch, {}, {}).at(0);
    EXPECT(whole.tokens.ids.size() == inputs.size() && whole.targets.size() == predictions.size());

    const MicroBatch floored = planMicroBatches(batch, {}, {.minSharedTokens = 9}).at(0);
    EXPECT(std::ssize(floored.tokens.ids) <= std::ssize(inputs) + 8 * (batch.rows() - 1));
    for (const auto& [queries, keys, causal] : floored.tokens.layout.segments) {
      EXPECT(causal || keys.length * (batch.rows() - 1) >= 9);
    }

    size_t scored = 0;
    for (const MicroBatch& part : planMicroBatches(batch, {}, {.tokens = 40, .headSlice = 7, .minSharedTokens = 4})) {
      EXPECT(std::ssize(part.tokens.ids) <= std::max<int64_t>(40, longest));
      for (const HeadBlock& block : part.blocks) EXPECT(block.outputs.length <= 7);
      scored += part.scoredTokens.size();
    }
    EXPECT(scored == batch.tokens.size());
  }
}

TEST("with merging off, equal completions are computed apart, and their prompt still once") {
  Batch batch;
  const Tokens zeros(10);
  addPrompt(batch, randomTokens(20), {zeros, zeros, zeros});
  const MicroBatch merged = planMicroBatches(batch, {}, {}).at(0);
  const MicroBatch apart = planMicroBatches(batch, {}, {.mergesRows = false}).at(0);
  EXPECT(merged.tokens.ids.size() == 20 + 9 && merged.targets.size() == 10);
  EXPECT(apart.tokens.ids.size() == 20 + 27 && apart.targets.size() == 30);
}

}  // namespace
}  // namespace cohort::test
