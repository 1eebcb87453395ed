// Mutated arguments are either rejected or executed, and never cause an out-of-bounds access, which .ci/sanitize
// detects.
#include <unistd.h>

#include <filesystem>
#include <random>

#include "test/native/check.h"
#include "test/native/models.h"

namespace cohort::test {
namespace {

class Mutator {
 public:
  void mutate(auto& number) {
    using Limits = std::numeric_limits<std::remove_reference_t<decltype(number)>>;
    if (!isDue()) return;
    const std::array<int64_t, 6> choices{-1, 0, 53, below(300), Limits::max(), Limits::min()};
    number = choices[below(choices.size())];
  }

  template <typename Number>
  void mutate(std::vector<Number>& numbers) {
    if (!numbers.empty()) mutate(numbers[below(numbers.size())]);
    if (isDue()) numbers.resize(below(numbers.size() + 3));
  }

  int64_t below(size_t limit) { return random_() % limit; }

 private:
  bool isDue() { return below(10) == 0; }

  std::mt19937_64 random_{7};
};

/// Some cases must be rejected and some executed, or the mutation rate is too low or too high to test anything.
void fuzz(const std::function<void(Mutator&)>& attempt) {
  const char* given = std::getenv("COHORT_FUZZ_RUNS");
  const int runs = given ? std::atoi(given) : 300;
  Mutator mutator;
  int refused = 0;
  for (int run = 0; run < runs; ++run) {
    try {
      attempt(mutator);
    } catch (const std::invalid_argument&) {
      ++refused;
    } catch (const std::runtime_error&) {
      ++refused;
    }
  }
  EXPECT(refused > runs / 20 && refused < runs - runs / 20);
}

TEST("fuzz: regions of a tensor file") {
  const auto file = std::filesystem::temp_directory_path() / c10::str("cohort-fuzz-", getpid());
  std::fclose(std::fopen(file.c_str(), "w"));
  std::filesystem::resize_file(file, 4096);
  const auto engine = randomEngine(rotarySpec());
  fuzz([&](Mutator& mutator) {
    const std::array slots{"qkv", "down", "feedForwardNorm", mutator.below(2) ? "keyNorm" : "embedding"};
    Region region{{{mutator.below(2) ? at::kFloat : at::kHalf, file, 16}, mutator.below(2) == 0},
                  1,
                  slots[mutator.below(4)],
                  {2, 20}};
    for (int64_t* number : {&region.bucket, &region.rows.start, &region.rows.length, &region.offset, &region.matrices})
      mutator.mutate(*number);
    engine->read(Part::Weights, {&region, 1});
  });
  std::filesystem::remove(file);
}

TEST("fuzz: batches") {
  const auto engine = randomEngine(learnedPositionSpec());
  fuzz([&](Mutator& mutator) {
    Batch batch;
    addPrompt(batch, randomTokens(4), {randomTokens(3), randomTokens(5)});
    addPrompt(batch, randomTokens(2), {randomTokens(2)});
    batch.mask.assign(batch.tokens.size(), 1);
    LossTargets targets;
    targets.advantages = targets.weights = {1, -1, 0.5};
    for (auto* numbers : {&batch.promptTokens, &batch.promptOffsets, &batch.tokens, &batch.offsets, &batch.promptOfRow})
      mutator.mutate(*numbers);
    mutator.mutate(batch.mask);
    engine->forwardBackward(batch, targets, {}, 1);
    engine->discardGradient();
  });
}

TEST("fuzz: requests to sample, and the table of tokens' bytes") {
  const auto engine = randomEngine(learnedPositionSpec());
  fuzz([&](Mutator& mutator) {
    TokenBytes table{std::vector<uint8_t>(53, 'a'), std::vector<int32_t>(54)};
    std::iota(table.offsets.begin(), table.offsets.end(), 0);
    mutator.mutate(table.offsets);
    SampleRequest request;
    request.prompt = randomTokens(3), request.members = {0, 2}, request.maxTokens = 4;
    request.stopTokens = {5}, request.stopStrings = {"aaa"};
    mutator.mutate(request.prompt), mutator.mutate(request.stopTokens);
    for (int64_t* number : {&request.members.start, &request.members.length, &request.maxTokens})
      mutator.mutate(*number);
    engine->sampler().setTokenBytes(table);
    engine->submit({request});
    while (engine->sampling()) engine->advanceSampler();
  });
}

}  // namespace
}  // namespace cohort::test
