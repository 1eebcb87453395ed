#include <map>

#include "test/native/oom.h"

namespace cohort::test {
namespace {

using Completions = std::map<std::pair<int64_t, int64_t>, Completion>;

std::vector<SampleRequest> someRequests() {
  at::manual_seed(9);
  std::vector<SampleRequest> requests;
  for (const auto& [promptLength, maxTokens] : {std::pair{17, 40}, {1, 1}, {60, 25}, {5, 70}}) {
    SampleRequest& request = requests.emplace_back();
    request.id = std::ssize(requests) - 1;
    request.prompt = randomTokens(promptLength);
    request.members = {0, 5};
    request.key = {42, request.id};
    request.maxTokens = maxTokens;
    request.filters.temperature = 1.5;
    request.stopTokens = {3, 4};
  }
  return requests;
}

Completions drain(Engine& engine, int* steps = nullptr) {
  Completions completions;
  while (engine.sampling()) {
    for (Completion& done : engine.advanceSampler()) completions[{done.request, done.member}] = done;
    if (steps && engine.sampling()) ++*steps;
  }
  return completions;
}

Completions sample(std::vector<SampleRequest> requests, SamplerLimits limits = {}, int* steps = nullptr) {
  EngineOptions options;
  options.sampler = limits;
  const auto engine = randomEngine(rotarySpec(), options);
  engine->submit(std::move(requests));
  return drain(*engine, steps);
}

DEVICE_TEST("sampled log-probs and entropies are those of the training pass") {
  for (const ModelSpec& spec :
       {rotarySpec(), learnedPositionSpec(), adapted(rotarySpec(), 0.5), adapted(hybridSpec())}) {
    const auto engine = randomEngine(spec);
    const auto requests = someRequests();
    engine->submit(requests);
    const Completions completions = drain(*engine);
    EXPECT(completions.size() == 20);
    EXPECT(engine->sampler().counts().promptTokens == 17 + 1 + 60 + 5);
    for (const auto& [key, completion] : completions) {
      Batch batch;
      addPrompt(batch, requests[key.first].prompt, {completion.tokens});
      const BatchScores scores = engine->score(batch, 1.5, false);
      checkClose(toTensor(completion.logprobs, at::kCPU), toTensor(scores.logprobs, at::kCPU));
      checkClose(toTensor(completion.entropies, at::kCPU), toTensor(scores.entropies, at::kCPU));
    }
  }
}

DEVICE_TEST("a recurrent model's samples and routes do not depend on pages, chunks, preemption or snapshots") {
  std::vector<SampleRequest> requests = someRequests();
  const std::vector<int32_t> system = randomTokens(35);
  for (SampleRequest& request : requests) {
    request.prompt.insert(request.prompt.begin(), system.begin(), system.end());
    request.members.length = 3, request.maxTokens = std::min<int64_t>(request.maxTokens, 9);
    request.sharesCache = request.recordsRoutes = true;
  }
  const auto scorer = randomEngine(hybridSpec());
  for (const SamplerLimits limits :
       {SamplerLimits{}, {.rows = 2, .cacheTokens = 130, .prefillTokens = 40, .pageSize = 4}}) {
    EngineOptions options;
    options.sampler = limits;
    const auto engine = randomEngine(hybridSpec(), options);
    for (int round = 0; round < 2; ++round) {
      const Context context(limits.rows, " rows, round ", round);
      engine->submit(requests);
      Batch batch;
      std::vector<float> logprobs;
      BatchRoutes routes;
      for (const auto& [key, completion] : drain(*engine)) {
        addPrompt(batch, requests[key.first].prompt, {completion.tokens});
        std::ranges::copy(completion.logprobs, std::back_inserter(logprobs));
        routes.ofRows.push_back(completion.routes), routes.ofPrompts.push_back(completion.promptRoutes);
      }
      checkClose(toTensor(logprobs, at::kCPU), toTensor(scorer->score(batch, 1.5, false).logprobs, at::kCPU), 1e-4);
      const BatchRoutes expected = scorer->route(batch);
      EXPECT(routes.ofRows == expected.ofRows);
      int prompts = 0;
      for (size_t row = 0; row < routes.ofPrompts.size(); ++row)
        prompts += routes.ofPrompts[row] == expected.ofPrompts[row];
      EXPECT(prompts == 4);
    }
  }
}

DEVICE_TEST("a row takes the routes that it is given, except under the reference") {
  const auto engine = randomEngine(adapted(hybridSpec()));
  Batch batch;
  addPrompt(batch, randomTokens(5), {randomTokens(6)});
  const BatchRoutes own = engine->route(batch);
  const std::vector<float> free = engine->score(batch, 1, false).logprobs,
                           reference = engine->score(batch, 1, true).logprobs;
  batch.promptRoutes = own.ofPrompts, batch.routes = own.ofRows;
  EXPECT(engine->score(batch, 1, false).logprobs == free);
  for (uint8_t& expert : batch.routes[0]) expert = (expert + 1) % 5;
  const std::vector<float> forced = engine->score(batch, 1, false).logprobs;
  EXPECT(forced[0] == free[0] && std::abs(forced[1] - free[1]) > 1e-3);
  EXPECT(engine->route(batch).ofRows == batch.routes && engine->score(batch, 1, true).logprobs == reference);
  batch.routes[0][1] = 5;
  checkRefused([&] { engine->score(batch, 1, false); }, "experts of the model");
  batch.routes[0].pop_back();
  checkRefused([&] { engine->score(batch, 1, false); }, "cover their tokens");
}

DEVICE_TEST("a completion ends at its first stop token, or keeps its tokens at the limit") {
  auto requests = someRequests();
  // Nearly uniform, so that both stop tokens come up.
  for (SampleRequest& request : requests) request.filters.temperature = 20;
  std::map<int32_t, int> endings;
  for (const auto& [key, completion] : sample(requests)) {
    const auto stops = std::ranges::count_if(completion.tokens, [](int32_t id) { return id == 3 || id == 4; });
    EXPECT(stops == (completion.stopped ? 1 : 0));
    EXPECT(completion.stopped || std::ssize(completion.tokens) == requests[key.first].maxTokens);
    ++endings[completion.stopped ? completion.tokens.back() : -1];
  }
  EXPECT(endings.size() == 3 && endings[3] > 0 && endings[4] > 0 && endings[-1] > 0);
}

DEVICE_TEST("batch size, cache size and order do not change the sampled tokens") {
  const Completions expected = sample(someRequests());
  for (const SamplerLimits limits :
       {SamplerLimits{1, 1 << 16, 2048}, {7, 1 << 16, 1}, {256, 150, 64}, {256, 1, 2048}}) {
    const Context context(limits.rows, " rows, ", limits.cacheTokens, " slots");
    auto requests = someRequests();
    std::ranges::reverse(requests);
    const Completions actual = sample(requests, limits);
    for (const auto& [key, completion] : expected) EXPECT(actual.at(key).tokens == completion.tokens);
  }
  auto lastTwo = someRequests();
  for (SampleRequest& request : lastTwo) request.members = {3, 2};
  for (const auto& [key, completion] : sample(lastTwo)) EXPECT(expected.at(key).tokens == completion.tokens);
}

/// Long rows behind one system prompt, at a temperature at which they fork late.
std::vector<SampleRequest> overlappingRequests(bool sharesCache) {
  std::vector<SampleRequest> requests = someRequests();
  const std::vector<int32_t> system = randomTokens(70);
  for (SampleRequest& request : requests) {
    request.prompt.insert(request.prompt.begin(), system.begin(), system.end());
    request.filters.temperature = 0.5, request.stopTokens = {}, request.sharesCache = sharesCache;
  }
  return requests;
}

DEVICE_TEST("page size, chunks, preemption and what was cached do not change the samples") {
  const Completions expected = sample(overlappingRequests(false));
  const auto checkSame = [&](const Completions& actual) {
    for (const auto& [key, completion] : expected) {
      EXPECT(actual.at(key).tokens == completion.tokens);
      checkClose(toTensor(actual.at(key).logprobs, at::kCPU), toTensor(completion.logprobs, at::kCPU), 1e-3);
    }
  };
  for (const SamplerLimits limits : {SamplerLimits{.prefillTokens = 40, .pageSize = 1},
                                     {.cacheTokens = 200, .pageSize = 4},
                                     {.rows = 3, .pageSize = 64}}) {
    const Context context("pages of ", limits.pageSize);
    EngineOptions options;
    options.sampler = limits;
    const auto engine = randomEngine(rotarySpec(), options);
    for (int round = 0; round < 2; ++round) {
      engine->submit(overlappingRequests(true));
      checkSame(drain(*engine));
    }
  }
}

DEVICE_TEST("prefixes outlive a call that shares the cache, but never a change of the weights or of the adapter") {
  for (const ModelSpec& spec : {rotarySpec(), adapted(rotarySpec())}) {
    const auto engine = randomEngine(spec);
    const auto prefilled = [&](bool sharesCache = true) {
      SampleRequest request = overlappingRequests(sharesCache)[1];
      const int64_t before = engine->sampler().counts().promptTokens;
      engine->submit({request});
      drain(*engine);
      return engine->sampler().counts().promptTokens - before;
    };
    EXPECT(prefilled() == 71);
    EXPECT(prefilled() == 7);
    EXPECT(prefilled(false) == 71);
    const std::function<void()> changes[] = {[&] { engine->step({}); }, [&] { engine->syncFromMasterWeights(); }};
    for (const auto& change : changes) {
      change();
      EXPECT(prefilled() == 71);
    }
  }
}

TEST("a call that is repeated from the cache is bit-identical, although large GEMMs round differently") {
  EngineOptions options;
  options.placement.dtype = at::kBFloat16;
  const auto engine = randomEngine(rotarySpec(), options);
  std::vector<SampleRequest> requests = overlappingRequests(true);
  for (SampleRequest& request : requests) request.prompt = randomTokens(150 + request.id);
  engine->submit(requests);
  const Completions cold = drain(*engine);
  engine->submit(requests);
  for (const auto& [key, completion] : drain(*engine)) EXPECT(cold.at(key).logprobs == completion.logprobs);
}

DEVICE_TEST("a waiting row takes a finished one's place at once") {
  int steps = 0;
  const Completions completions = sample(someRequests(), {.rows = 4}, &steps);
  const auto stepsWith = [&](int delay) {
    std::vector<int> busyUntil(4);
    for (const auto& [key, row] : completions) *std::ranges::min_element(busyUntil) += std::ssize(row.tokens) + delay;
    return std::ranges::max(busyUntil);
  };
  // On a GPU the next step is already queued when a stop token is seen.
  EXPECT(steps >= stepsWith(0) && steps <= stepsWith(testDevice().is_cuda()));
}

DEVICE_TEST("rows may join and be aborted in mid-flight") {
  const Completions expected = sample(someRequests());
  const auto engine = randomEngine(rotarySpec());
  const auto requests = someRequests();
  engine->submit({requests[0], requests[2]});
  Completions actual;
  for (int step = 0; step < 3; ++step) {
    for (Completion& done : engine->advanceSampler()) actual[{done.request, done.member}] = done;
  }
  engine->submit({requests[3], requests[1]});
  engine->sampler().abort({1, 2});
  for (const auto& [key, completion] : drain(*engine)) {
    EXPECT(key.first == 0 || key.first == 3);
    actual[key] = completion;
  }
  for (const auto& [key, completion] : expected) {
    if (key.first == 0 || key.first == 3) EXPECT(actual.at(key).tokens == completion.tokens);
  }
}

DEVICE_TEST("a stop string ends a row with the token that completes it") {
  SampleRequest request = someRequests()[3];
  request.stopTokens.clear();
  request.members = {0, 1};
  const std::vector<int32_t> free = sample({request}).begin()->second.tokens;
  // Token i reads "<c>", so the stop string begins inside one token and ends inside the next but one.
  TokenBytes table{{}, {0}};
  for (uint8_t id = 0; id < 53; ++id) {
    table.bytes.insert(table.bytes.end(), {'<', static_cast<uint8_t>(id + 64), '>'});
    table.offsets.push_back(table.bytes.size());
  }
  const auto letter = [&](int position) { return std::string(1, static_cast<char>(free[position] + 64)); };
  request.stopStrings = {"never", letter(8) + "><" + letter(9) + "><" + letter(10)};
  const auto engine = randomEngine(rotarySpec());
  engine->sampler().setTokenBytes(table);
  engine->submit({request});
  const Completion stopped = drain(*engine).begin()->second;
  EXPECT(stopped.stopped && stopped.tokens == std::vector(free.begin(), free.begin() + 11));
}

std::unique_ptr<Engine> engineOn(std::shared_ptr<OomKernels> kernels) {
  EngineOptions options;
  options.kernels = std::move(kernels);
  return randomEngine(rotarySpec(), options);
}

DEVICE_TEST("rows that are preempted after an OOM sample the same tokens") {
  const Completions expected = sample(someRequests());
  // In prefill, in the first LM head GEMM, and in decode steps.
  for (const int64_t failAt : {0, 8, 9, 40, 300}) {
    const Context context("GEMM ", failAt);
    const auto kernels = std::make_shared<OomKernels>();
    const auto engine = engineOn(kernels);
    kernels->failAt = failAt;
    engine->submit(someRequests());
    const Completions actual = drain(*engine);
    EXPECT(engine->limits().sampler.rows == 10);
    for (const auto& [key, completion] : expected) {
      EXPECT(actual.at(key).tokens == completion.tokens);
      checkClose(toTensor(actual.at(key).logprobs, at::kCPU), toTensor(completion.logprobs, at::kCPU), 1e-4);
    }
  }
}

DEVICE_TEST("a prompt that is too long for memory is prefilled in smaller chunks") {
  const auto kernels = std::make_shared<OomKernels>();
  const auto engine = engineOn(kernels);
  kernels->maxRows = 20;
  auto requests = someRequests();
  requests[2].prompt = randomTokens(200);
  engine->submit(requests);
  const Completions actual = drain(*engine);
  for (const auto& [key, completion] : sample(requests)) EXPECT(actual.at(key).tokens == completion.tokens);
}

DEVICE_TEST("a row that cannot fit is an error, which leaves the limits as they were") {
  const auto kernels = std::make_shared<OomKernels>();
  const auto engine = engineOn(kernels);
  kernels->maxRows = 0;
  std::string message;
  try {
    engine->submit(someRequests());
    drain(*engine);
  } catch (const c10::OutOfMemoryError& error) {
    message = error.what();
  }
  EXPECT(message.starts_with("out of memory while sampling, even with one row"));
  engine->abandonRollout();
  kernels->maxRows = 256;
  engine->submit({someRequests()[0]});
  EXPECT(drain(*engine).size() == 5 && engine->limits().sampler.rows == 256);
}

TEST("ranks that sample from shards stay in lockstep wherever one of them runs out of memory") {
  const std::vector<SampleRequest> requests = someRequests();
  const auto work = [&](Engine& engine, int rank) {
    SampleRequest request = requests[2 * rank];
    request.maxTokens = 6 - 2 * rank;
    engine.submit({request});
    std::vector<float> logprobs;
    for (const auto& [key, row] : drain(engine)) std::ranges::copy(row.logprobs, std::back_inserter(logprobs));
    return toTensor(logprobs, at::kCPU);
  };
  EngineOptions fromShards;
  fromShards.gatherForSampling = false;
  checkRanksSurvive(rotarySpec(), 5, work, fromShards);
}

TEST("one invalid request rejects the whole submission") {
  const auto engine = randomEngine(rotarySpec());
  const auto refuses = [&](const char* text, const std::function<void(SampleRequest&)>& spoil) {
    auto requests = someRequests();
    spoil(requests.back());
    checkRefused([&] { engine->submit(requests); }, text);
    EXPECT(engine->sampler().idle());
  };
  refuses("context", [](SampleRequest& r) { r.maxTokens = 252; });
  refuses("vocabulary", [](SampleRequest& r) { r.prompt[0] = 53; });
  refuses("at least one token", [](SampleRequest& r) { r.prompt.clear(); });
  refuses("out of range", [](SampleRequest& r) { r.filters.temperature = NAN; });
  refuses("bytes", [](SampleRequest& r) { r.stopStrings = {"x"}; });
}

}  // namespace
}  // namespace cohort::test
