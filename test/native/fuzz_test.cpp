// Damaged arguments are refused or carried out, and never read or write out of bounds. .ci/sanitize is what sees that.
#include <unistd.h>

#include <filesystem>
#include <random>

#include "test/native/check.h"
#include "test/native/models.h"

namespace cohort::test {
namespace {

class Damage {
 public:
  void to(auto& number) {
    using Limits = std::numeric_limits<std::remove_reference_t<decltype(number)>>;
    if (!isDue()) return;
    const std::array<int64_t, 6> choices{-1, 0, 53, below(300), Limits::max(), Limits::min()};
    number = choices[below(choices.size())];
  }

  template <typename Number>
  void to(std::vector<Number>& numbers) {
    if (!numbers.empty()) to(numbers[below(numbers.size())]);
    if (isDue()) numbers.resize(below(numbers.size() + 3));
  }

  int64_t below(size_t limit) { return random_() % limit; }

 private:
  bool isDue() { return below(10) == 0; }

  std::mt19937_64 random_{7};
};

/// Some cases have to be refused and some carried out, or the damage is too slight or too great to show anything.
void fuzz(const std::function<void(Damage&)>& attempt) {
  const char* given = std::getenv("COHORT_FUZZ_RUNS");
  const int runs = given ? std::atoi(given) : 300;
  Damage damage;
  int refused = 0;
  for (int run = 0; run < runs; ++run) {
    try {
      attempt(damage);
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
  fuzz([&](Damage& damage) {
    const std::array slots{Slot::Qkv, Slot::Down, Slot::MlpNorm, static_cast<Slot>(damage.below(kSlotNames.size()))};
    Region region{
        1, slots[damage.below(4)], {2, 20}, damage.below(2) == 0, damage.below(2) ? at::kFloat : at::kHalf, file, 16};
    for (int64_t* number : {&region.bucket, &region.rows.start, &region.rows.length, &region.offset})
      damage.to(*number);
    engine->read(Part::Weights, {&region, 1});
  });
  std::filesystem::remove(file);
}

TEST("fuzz: batches") {
  const auto engine = randomEngine(learnedPositionSpec());
  fuzz([&](Damage& damage) {
    Batch batch;
    addPrompt(batch, randomTokens(4), {randomTokens(3), randomTokens(5)});
    addPrompt(batch, randomTokens(2), {randomTokens(2)});
    batch.mask.assign(batch.tokens.size(), 1);
    LossTargets targets;
    targets.advantages = targets.weights = {1, -1, 0.5};
    for (auto* numbers : {&batch.promptTokens, &batch.promptOffsets, &batch.tokens, &batch.offsets, &batch.promptOfRow})
      damage.to(*numbers);
    damage.to(batch.mask);
    engine->forwardBackward(batch, targets, {}, 1);
    engine->discardGradient();
  });
}

TEST("fuzz: requests to sample, and the table of tokens' bytes") {
  const auto engine = randomEngine(learnedPositionSpec());
  fuzz([&](Damage& damage) {
    TokenBytes table{std::vector<uint8_t>(53, 'a'), std::vector<int32_t>(54)};
    std::iota(table.offsets.begin(), table.offsets.end(), 0);
    damage.to(table.offsets);
    SampleRequest request;
    request.prompt = randomTokens(3), request.members = {0, 2}, request.maxTokens = 4;
    request.stopTokens = {5}, request.stopStrings = {"aaa"};
    damage.to(request.prompt), damage.to(request.stopTokens);
    for (int64_t* number : {&request.members.start, &request.members.length, &request.maxTokens}) damage.to(*number);
    engine->sampler().setTokenBytes(table);
    engine->submit({request});
    while (engine->sampling()) engine->advanceSampler();
  });
}

}  // namespace
}  // namespace cohort::test
