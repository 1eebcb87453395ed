// Multi-turn episodes: the KV cache is kept between turns, and the timing of replies changes nothing.
#include <map>
#include <random>

#include "test/native/oom.h"

namespace cohort::test {
namespace {

constexpr int64_t kMaxTokens = 120;

struct Episode {
  std::vector<int32_t> tokens;
  std::vector<uint8_t> mask;
  std::vector<float> logprobs;
  int turns = 0;

  bool operator==(const Episode&) const = default;
};
using Episodes = std::map<std::pair<int64_t, int64_t>, Episode>;

std::vector<SampleRequest> someRequests(int64_t longerBy = 0) {
  at::manual_seed(9);
  std::vector<SampleRequest> requests;
  for (const int64_t promptLength : {17, 1, 60}) {
    SampleRequest& request = requests.emplace_back();
    request.id = std::ssize(requests) - 1, request.key = {request.id}, request.members = {0, 5};
    request.prompt = randomTokens(promptLength + longerBy);
    request.maxTokens = kMaxTokens, request.turnTokens = 9, request.stopTokens = {3, 4, 5};
    request.filters.temperature = 1.5, request.keepsActivations = true;
  }
  return requests;
}

/// Records the turn, and derives a reply from it. The reply is empty after four turns.
Reply answer(Episode& episode, const Completion& turn) {
  const auto add = [&](const std::vector<int32_t>& tokens, bool isSampled) {
    episode.tokens.insert(episode.tokens.end(), tokens.begin(), tokens.end());
    episode.mask.resize(episode.tokens.size(), isSampled);
  };
  episode.logprobs.resize(episode.tokens.size());
  episode.logprobs.insert(episode.logprobs.end(), turn.logprobs.begin(), turn.logprobs.end());
  add(turn.tokens, true);
  Reply reply{turn.request, turn.member, {}};
  const int64_t length = ++episode.turns < 4 ? 1 + turn.tokens.front() % 27 : 0;
  for (int64_t i = 0; i < length; ++i) reply.tokens.push_back((turn.tokens.back() + 7 * i) % 53);
  add(reply.tokens, false);
  return reply;
}

/// In each step, a pending reply arrives with the given chance.
Episodes play(Engine& engine, double chance = 1, int64_t longerBy = 0) {
  Episodes episodes;
  std::vector<Reply> pending;
  std::mt19937 random(1);
  for (engine.submit(someRequests(longerBy)); engine.sampling();) {
    EXPECT(engine.canAdvanceSampler() || !pending.empty());
    for (const Completion& turn : engine.advanceSampler()) {
      EXPECT(turn.stopped || turn.tokens.size() == 9);
      pending.push_back(answer(episodes[{turn.request, turn.member}], turn));
    }
    std::erase_if(pending, [&](const Reply& reply) {
      if (!std::bernoulli_distribution(chance)(random)) return false;
      engine.sampler().reply(reply);
      return true;
    });
  }
  return episodes;
}

std::unique_ptr<Engine> engineWith(const ModelSpec& spec, SamplerLimits limits, int64_t passTokens = 4096) {
  EngineOptions options;
  options.sampler = limits;
  options.microBatch.tokens = passTokens;
  return randomEngine(spec, options);
}

DEVICE_TEST(
    "an episode has the log-probs and the gradient of a plain pass over its tokens, and its prompt is computed once") {
  for (const ModelSpec& spec : {rotarySpec(), learnedPositionSpec(), adapted(rotarySpec()), hybridSpec()}) {
    // A budget of 1 gives every row its own micro-batch and copy of the prompt.
    const auto engine = engineWith(spec, {.rows = 16, .keptTokens = 2000}), plain = engineWith(spec, {}, 1);
    const Episodes episodes = play(*engine, 0.3);
    EXPECT(episodes.size() == 15 && engine->sampler().counts().promptTokens == 17 + 1 + 60);
    Batch batch;
    std::vector<float> sampled;
    for (const SampleRequest& request : someRequests()) {
      std::vector<std::vector<int32_t>> rows;
      for (int64_t member = 0; member < 5; ++member) {
        const Episode& episode = episodes.at({request.id, member});
        rows.push_back(episode.tokens);
        std::ranges::copy(episode.mask, std::back_inserter(batch.mask));
        std::ranges::copy(episode.logprobs, std::back_inserter(sampled));
      }
      addPrompt(batch, request.prompt, rows);
    }
    LossTargets targets;
    targets.advantages = toVector<float>(at::randn({15}));
    targets.weights.assign(15, 0.1f);
    const BatchLoss actual = engine->forwardBackward(batch, targets, {}, 1.5);
    EXPECT(actual.reusedTokens == actual.tokens);
    checkClose(toTensor(sampled, at::kCPU),
               toTensor(plain->forwardBackward(batch, targets, {}, 1.5).logprobs, at::kCPU));
    checkClose(flatten(engine->part(Part::Gradients)), flatten(plain->part(Part::Gradients)), 1e-4);
  }
}

TEST("late replies, a small batch and a full cache change no episode, bit for bit") {
  for (const ModelSpec& spec : {adapted(rotarySpec()), adapted(hybridSpec())}) {
    const Episodes expected = play(*randomEngine(spec));
    for (const SamplerLimits limits : {SamplerLimits{}, {.rows = 3}, {.cacheTokens = 400}, {.cacheTokens = 1}}) {
      const Context context(limits.rows, " rows, ", limits.cacheTokens, " slots");
      EXPECT(play(*engineWith(spec, limits), 0.1) == expected);
    }
  }
}

TEST("the timing of replies changes no bit in bf16, where large GEMMs round differently, even under preemption") {
  for (const SamplerLimits limits : {SamplerLimits{}, {.rows = 7}, {.cacheTokens = 900}}) {
    const Context context(limits.rows, " rows, ", limits.cacheTokens, " slots");
    EngineOptions options;
    options.placement.dtype = at::kBFloat16, options.sampler = limits;
    ModelSpec spec = rotarySpec();
    spec.context = 512;
    EXPECT(play(*randomEngine(spec, options), 1, 260) == play(*randomEngine(spec, options), 0.03, 260));
  }
}

DEVICE_TEST("episodes go on after a preemption, whether they were decoding, paused or answered") {
  const Episodes expected = play(*randomEngine(rotarySpec()));
  for (const int64_t failAt : {70, 100, 250}) {
    const auto kernels = std::make_shared<OomKernels>();
    kernels->failAt = failAt;
    EngineOptions options;
    options.kernels = kernels, options.sampler.rows = 6;
    const auto engine = randomEngine(rotarySpec(), options);
    for (const auto& [key, episode] : play(*engine, 0.2)) EXPECT(episode.tokens == expected.at(key).tokens);
    EXPECT(engine->limits().sampler.hasShrunk);
  }
}

DEVICE_TEST("a row that waits for its reply holds up no other, and can be aborted") {
  const auto engine = randomEngine(rotarySpec());
  Episodes episodes;
  for (engine->submit(someRequests()); engine->canAdvanceSampler();) {
    for (const Completion& turn : engine->advanceSampler()) {
      const Reply reply = answer(episodes[{turn.request, turn.member}], turn);
      if (turn.request != 1 || turn.member != 2) engine->sampler().reply(reply);
    }
  }
  for (const auto& [key, episode] : episodes)
    EXPECT(episode.turns == (key == std::pair<int64_t, int64_t>(1, 2) ? 1 : 4));
  checkRefused([&] { engine->sampler().reply({1, 2, {53}}); }, "vocabulary");
  checkRefused([&] { engine->sampler().reply({1, 2, std::vector<int32_t>(kMaxTokens - 1)}); }, "no room");
  EXPECT(!engine->sampler().idle());
  engine->sampler().abort({1});
  engine->sampler().reply({1, 2, {7}});
  EXPECT(engine->sampler().idle());
}

}  // namespace
}  // namespace cohort::test
