// The scheduler over a model that only hashes: a token's "keys" are a hash of its whole prefix, and so are its
// routes and the recurrent state after it. Any wrong page, missed copy or stale slot shows at once.
#include <map>
#include <random>
#include <set>

#include "native/kernels/counter_rng.h"
#include "test/native/models.h"

namespace cohort::test {
namespace {

using Tokens = std::vector<int32_t>;
using RowId = std::pair<int64_t, int64_t>;

uint64_t hashOf(const auto& tokens) { return std::accumulate(tokens.begin(), tokens.end(), uint64_t{1}, foldIn); }

/// Mostly the same for all rows, so that they fork at every depth. Token 0 stops a turn.
int32_t drawFrom(uint64_t prefix, uint64_t key) { return (key % 6 == 0 ? foldIn(prefix, key) : prefix) % 23; }

/// Empty, and so the end of the episode, one time in three.
Tokens replyTo(const Tokens& own, const SampleRequest& request) {
  const uint64_t hash = hashOf(own);
  const Tokens reply(hash % 3 == 0 ? 0 : 1 + hash / 3 % 40, 1 + hash % 5);
  return std::ssize(own) + std::ssize(reply) < request.maxTokens ? reply : Tokens();
}

/// One row by itself, with no cache.
Tokens sampleAlone(const SampleRequest& request, int64_t member) {
  for (SampledRow row(request, member);;) {
    Tokens all = request.prompt;
    all.insert(all.end(), row.tokens().begin(), row.tokens().end());
    if (!row.append({drawFrom(hashOf(all), row.nextTokenRequest().key)}, {}, {})) continue;
    row.takeTurn();
    const Tokens reply = request.turnTokens > 0 ? replyTo(row.tokens(), request) : Tokens();
    if (reply.empty()) return row.tokens();
    row.insert(reply);
  }
}

/// One expert of 256, in one layer.
constexpr RouteShape kRoutes{1, 1, 256};

class Rig {
 public:
  explicit Rig(SamplerLimits given, int64_t invariantTokens = 0, bool mergesRows = true, ModelSpec spec = rotarySpec())
      : spec_(std::move(spec)),
        routes_(kRoutes, given.pageSize),
        limits(given),
        kept(limits.keptTokens),
        scheduler(spec_, limits, kept, invariantTokens, mergesRows) {}

  void submit(std::vector<SampleRequest> call) {
    for (SampleRequest& request : call) {
      request.keepsActivations &= limits.keptTokens > 0;
      requests.emplace(request.id, request);
    }
    scheduler.submit(call);
  }

  Step advance(bool defers = false) {
    Step step = scheduler.takeAhead();
    std::vector<Draw> draws = std::exchange(drawnAhead_, {});
    const bool isAhead = !step.empty();
    stepsAhead += isAhead;
    if (step.empty()) draws = run(step = scheduler.schedule(defers), {});
    const int64_t number = number_;
    if (runsAhead) {
      Step next = scheduler.scheduleAhead(step);
      drawnAhead_ = run(next, draws);
    }
    routes_.settle(number);
    EXPECT(std::ssize(draws) <= limits.rows);
    mostPages = std::max(mostPages, scheduler.blocks().size());
    mostStates = std::max(mostStates, scheduler.states().size());
    for (const Completion& turn : scheduler.commit(step, draws, {}, std::bind_front(&RouteLog::read, &routes_))) {
      std::ranges::copy(turn.promptRoutes, std::back_inserter(promptRoutes[turn.request]));
      std::ranges::copy(turn.routes, std::back_inserter(routes[{turn.request, turn.member}]));
      Tokens& own = rows[{turn.request, turn.member}];
      own.insert(own.end(), turn.tokens.begin(), turn.tokens.end());
      if (requests.at(turn.request).turnTokens == 0) continue;
      const Tokens& reply =
          replies.emplace_back(turn.request, turn.member, replyTo(own, requests.at(turn.request))).tokens;
      own.insert(own.end(), reply.begin(), reply.end());
    }
    return step;
  }

  /// A pending reply arrives in a step with the given chance.
  void drain(double chance = 1, int steps = INT32_MAX) {
    for (int step = 0; step < steps && !scheduler.idle(); ++step) {
      EXPECT(step < 100'000 && (scheduler.canAdvance() || !replies.empty()));
      if (scheduler.canAdvance()) advance(random_() % 2);
      std::erase_if(replies, [&](const Reply& reply) {
        return std::bernoulli_distribution(chance)(random_) && (scheduler.reply(reply), true);
      });
    }
  }

  /// The rows whose activations are all kept. Each slot must hold its own token's.
  std::set<RowId> keptRows() const {
    std::set<RowId> found;
    for (const auto& [id, own] : rows) {
      const Tokens& prompt = requests.at(id.first).prompt;
      std::vector<Symbol> symbols(prompt.begin(), prompt.end());
      symbols.insert(symbols.end(), own.begin(), own.end() - 1);
      const auto slots = kept.find(symbols);
      for (size_t i = 0; slots && i < symbols.size(); ++i) {
        EXPECT(activations_.at((*slots)[i]) == hashOf(std::span(symbols).first(i + 1)));
      }
      if (slots) found.insert(id);
    }
    return found;
  }

 private:
  int64_t slotOf(const Sequence& sequence, int64_t token) const {
    const int32_t page = sequence.pages.at(token / limits.pageSize);
    EXPECT(page < scheduler.blocks().size());
    return page * limits.pageSize + token % limits.pageSize;
  }

  /// `drawn` has the results of the step before.
  std::vector<Draw> run(Step& step, const std::vector<Draw>& drawn) {
    number_ = routes_.beginStep(step.from, step.to);
    const auto before = step.from.empty() ? decltype(keys_)() : keys_;
    for (size_t i = 0; i < step.from.size(); ++i) {
      for (int64_t slot = 0; slot < limits.pageSize; ++slot) {
        const auto source = before.find(step.from[i] * limits.pageSize + slot);
        if (source != before.end()) keys_[step.to[i] * limits.pageSize + slot] = source->second;
      }
    }
    for (Pass& pass : step.passes) forward(pass, drawn);
    std::vector<Draw> draws;
    const int64_t unknown = !drawn.empty();
    for (const auto& [sequence, count] : step.draws) {
      EXPECT(sequence->pending() == -unknown && count > 0);
      for (const SampledRow& row : std::span(sequence->rows).first(count)) {
        draws.push_back(
            {{drawFrom(keys_.at(slotOf(*sequence, sequence->computed - 1)), row.nextTokenRequest(unknown).key)}});
      }
    }
    return draws;
  }

  void forward(Pass& pass, const std::vector<Draw>& drawn) {
    const auto symbolAt = [&](const Chunk& chunk, int64_t token) -> Symbol {
      const bool isDrawn = chunk.drawnAt && token == chunk.tokens.start;
      return isDrawn ? drawn.at(*chunk.drawnAt).sampled.token : chunk.sequence->symbols.at(token);
    };
    const AttentionLayout layout = pagedLayoutOf(pass, limits.pageSize);
    std::vector<int64_t> slots;
    std::vector<int32_t> experts;
    std::vector<uint64_t> hashes;
    std::vector<Symbol> symbols;
    std::vector<CachedRun> packedRuns;
    for (const Chunk& chunk : pass) {
      const auto& [sequence, tokens, nodes, drawnAt, runs] = chunk;
      for (CachedRun run : runs) run.tokens.start += std::ssize(slots) - tokens.start, packedRuns.push_back(run);
      uint64_t hash = hashOf(std::span(sequence->symbols).first(tokens.start));
      for (int64_t i = 0; i < tokens.length; ++i, ++computed) {
        keys_[slotOf(*sequence, tokens.start + i)] = hash = foldIn(hash, symbolAt(chunk, tokens.start + i));
        if (i < std::ssize(nodes) && nodes[i].slot >= 0) activations_[nodes[i].slot] = hash;
        slots.push_back(slotOf(*sequence, tokens.start + i)), experts.push_back(hash % 256), hashes.push_back(hash);
        symbols.push_back(symbolAt(chunk, tokens.start + i));
      }
    }
    routes_.record(slots, toTensor(experts, at::kCPU));
    if (isRecurrent(spec_.layers)) advanceStates(Recurrence::ofCached(packedRuns, at::kCPU), symbols, hashes);
    auto chunk = pass.begin();
    layout.forEachLeaf([&](std::span<const AttentionSegment> chain) {
      int64_t token = 0;
      uint64_t hash = 1;
      bool isRight = chain.back().causal && chain.back().queries.length == chunk->tokens.length;
      for (const AttentionSegment& segment : chain) {
        for (int64_t key = segment.keys.start; key < segment.keys.end(); ++key) {
          isRight &= keys_.at(layout.slotOf(key)) == (hash = foldIn(hash, symbolAt(*chunk, token++)));
        }
      }
      EXPECT(isRight && token == chunk->tokens.end());
      ++chunk;
    });
    EXPECT(chunk == pass.end());
  }

  /// A level's runs go in a random order, as on a GPU. Each row of history is the hash up to its token.
  void advanceStates(const Recurrence& plan, std::span<const Symbol> symbols, std::span<const uint64_t> hashes) {
    const std::vector<int32_t> history = toVector<int32_t>(plan.history), stores = toVector<int32_t>(plan.stores);
    const auto rowAt = [&](int32_t entry) {
      return entry >= 0 ? hashes[entry] : entry == kNoToken ? 1 : history_.at(COHORT_CACHED_ROW(entry));
    };
    bool isRight = std::ssize(history) == kHistory * std::ssize(hashes);
    for (size_t token = 0; token < hashes.size(); ++token)
      isRight &= foldIn(rowAt(history[kHistory * (token + 1) - 1]), symbols[token]) == hashes[token];
    std::vector<size_t> order(stores.size() / 2);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    for (const size_t i : order) {
      if (stores[2 * i] >= 0) history_[stores[2 * i]] = rowAt(stores[2 * i + 1]);
    }
    for (const Span level : plan.forward.levels) {
      std::vector runs(plan.forward.runs.begin() + level.start, plan.forward.runs.begin() + level.end());
      std::ranges::shuffle(runs, random_);
      for (const auto& [start, length, from, sources, to] : runs) {
        uint64_t state = from < 0 ? 1 : states_.at(from);
        for (int64_t token = start; token < start + length; ++token)
          isRight &= (state = foldIn(state, symbols[token])) == hashes[token];
        states_[to] = state;
      }
    }
    EXPECT(isRight);
  }

  const ModelSpec spec_;
  RouteLog routes_;
  int64_t number_ = 0;
  std::unordered_map<int64_t, uint64_t> keys_, activations_, states_, history_;
  std::mt19937 random_{3};
  std::vector<Draw> drawnAhead_;

 public:
  SamplerLimits limits;
  KeptIndex kept;
  Scheduler scheduler;
  std::map<int64_t, SampleRequest> requests;
  std::map<RowId, Tokens> rows;
  std::map<int64_t, RouteBytes> promptRoutes;
  std::map<RowId, RouteBytes> routes;
  std::vector<Reply> replies;
  int64_t computed = 0, mostPages = 0, mostStates = 0, stepsAhead = 0;
  bool runsAhead = false;
};

SampleRequest requestOf(int64_t id, Tokens prompt, int64_t rows, int64_t maxTokens, int64_t turnTokens = 0) {
  SampleRequest request;
  request.id = id, request.key = {id}, request.prompt = std::move(prompt), request.members = {2, rows};
  request.maxTokens = maxTokens, request.turnTokens = turnTokens, request.keepsActivations = true;
  return request;
}

/// Prompts of up to 100 tokens, which often start alike.
std::vector<SampleRequest> randomCall(std::mt19937& random, int64_t firstId, bool hasEpisodes) {
  std::vector<SampleRequest> call;
  const bool sharesCache = random() % 2, recordsRoutes = random() % 3 == 0;
  for (int count = 1 + random() % 4; count > 0; --count) {
    Tokens prompt(random() % 3 * 40, 7);
    for (int added = 1 + random() % 20; added > 0; --added) prompt.push_back(random() % 2);
    call.push_back(requestOf(firstId++, prompt, 1 + random() % 6, 1 + random() % 90, hasEpisodes ? 12 : 0));
    call.back().stopTokens = {0}, call.back().sharesCache = sharesCache, call.back().recordsRoutes = recordsRoutes;
  }
  return call;
}

TEST("under any limits, preemption and timing, every row gets the tokens that it would get alone") {
  std::mt19937 random(1);
  const auto pick = [&](auto... options) -> int64_t { return std::array{options...}[random() % sizeof...(options)]; };
  int64_t stepsAhead = 0;
  for (int trial = 0; trial < 600; ++trial) {
    const Context context("trial ", trial);
    const SamplerLimits limits{.rows = pick(1, 3, 64, 64),
                               .cacheTokens = pick(1, 200, 400, 700, 1 << 16),
                               .prefillTokens = pick(1, 30, 64, 2048),
                               .keptTokens = trial < 400 ? pick(0, 90, 300, 5000) : 0,
                               .pageSize = pick(1, 4, 16, 32)};
    Rig rig(limits, pick(0, 24, 256), trial % 8 != 0, trial % 3 ? hybridSpec() : rotarySpec());
    rig.runsAhead = trial >= 350;
    int64_t aborted = -1;
    for (int64_t call = 0; call < 3; ++call) {
      rig.submit(randomCall(random, 10 * call, trial % 2));
      rig.drain(0.4, pick(0, 3, 20, 1000));
      if (random() % 8 == 0) rig.scheduler.clearCache(), rig.kept.clear();
      if (call == 1 && random() % 4 == 0)
        rig.scheduler.abort([id = aborted = 10](int64_t other) { return other == id; });
    }
    rig.drain(0.4);
    for (const auto& [id, request] : rig.requests) {
      for (int64_t member = 2; id != aborted && member < request.members.end(); ++member) {
        EXPECT(rig.rows.at({id, member}) == sampleAlone(request, member));
        if (!request.recordsRoutes) continue;
        RouteBytes expected, actual = rig.promptRoutes.at(id);
        uint64_t hash = 1;
        for (const Tokens& tokens : {request.prompt, rig.rows.at({id, member})}) {
          for (const int32_t token : tokens) expected.push_back(hash = foldIn(hash, token));
        }
        std::ranges::copy(rig.routes.at({id, member}), std::back_inserter(actual));
        EXPECT(actual == expected);
      }
    }
    rig.keptRows();
    EXPECT(rig.scheduler.blocks().used() == 0 && rig.mostStates <= statesFor(limits.rows));
    // No row has more than 190 tokens.
    EXPECT(rig.mostPages <= std::max(limits.cacheTokens / limits.pageSize, rig.scheduler.blocks().pagesFor(190)));
    stepsAhead += rig.stepsAhead;
  }
  EXPECT(stepsAhead > 10'000);
}

TEST("a recurrent model computes a system prompt once, and a later call continues from the end of a prompt") {
  Rig rig({}, 0, true, hybridSpec());
  std::vector<SampleRequest> call;
  for (int32_t id = 0; id < 5; ++id) {
    Tokens prompt(64, 7);
    prompt.resize(64 + 20, id + 8);
    call.emplace_back(requestOf(id, prompt, 3, 1)).sharesCache = true;
  }
  rig.submit(call);
  rig.drain();
  EXPECT(rig.computed == 64 + 5 * 20);
  call[2].id = 9, call[2].prompt.resize(100, 1);
  rig.submit({call[2]});
  rig.drain();
  EXPECT(rig.computed == 64 + 5 * 20 + (100 - 80));
}

TEST("scheduling ahead does not keep a waiting request from the room that a row leaves") {
  std::vector<int64_t> steps;
  for (const bool runsAhead : {false, true}) {
    Rig rig({.rows = 4});
    rig.runsAhead = runsAhead;
    std::vector<SampleRequest> call;
    for (int32_t id = 0; id < 12; ++id) call.push_back(requestOf(id, {1, id}, 1, id % 4 ? 20 : 200));
    rig.submit(call);
    for (steps.push_back(0); !rig.scheduler.idle(); ++steps.back()) rig.advance();
    EXPECT((rig.stepsAhead > steps.back() - 12) == runsAhead);
  }
  EXPECT(steps[1] == steps[0]);
}

TEST("the rows whose activations stay are the first that fit, whenever their replies arrive") {
  int partlyKept = 0;
  for (int trial = 0; trial < 60; ++trial) {
    const Context context("trial ", trial);
    std::mt19937 random(trial);
    const std::vector<SampleRequest> call = randomCall(random, 0, true);
    std::vector<std::set<RowId>> outcomes;
    for (const double chance : {1.0, 0.05}) {
      Rig rig({.rows = trial % 2 ? 64 : 5, .cacheTokens = trial % 3 ? 1 << 16 : 500, .keptTokens = 250}, 256);
      rig.submit(call);
      rig.drain(chance);
      outcomes.push_back(rig.keptRows());
      partlyKept += !outcomes.back().empty() && outcomes.back().size() < rig.rows.size();
    }
    EXPECT(outcomes[0] == outcomes[1]);
  }
  EXPECT(partlyKept > 30);
}

TEST("a prefix is computed once across groups, and across the calls that share the cache") {
  const auto promptOf = [](int32_t question) {
    Tokens prompt(64, 7);
    prompt.resize(74, question);
    return prompt;
  };
  for (const bool sharesCache : {false, true}) {
    Rig rig({});
    for (const int32_t first : {1, 3}) {
      std::vector call{requestOf(first, promptOf(first), 4, 1), requestOf(first + 1, promptOf(first + 1), 4, 1)};
      for (SampleRequest& request : call) request.sharesCache = sharesCache, request.keepsActivations = false;
      rig.submit(call);
      rig.drain();
    }
    EXPECT(rig.computed == (sharesCache ? 64 : 128) + 4 * 10);
  }
}

TEST("equal completions are computed once, unless merging is off") {
  for (const bool mergesRows : {true, false}) {
    Rig rig({}, 0, mergesRows);
    rig.submit({requestOf(0, {1, 2, 3}, 8, 6)});
    rig.drain();
    std::set<Tokens> prefixes;
    for (const auto& [id, own] : rig.rows) {
      for (int length = 1; length < 6; ++length) prefixes.emplace(own.begin(), own.begin() + length);
    }
    EXPECT(prefixes.size() < 35 && rig.computed == 3 + (mergesRows ? std::ssize(prefixes) : 8 * 5));
  }
}

TEST("the cache follows the tokens, not their limit") {
  std::vector<int64_t> pages;
  for (const int64_t limit : {200, 100'000}) {
    Rig rig({});
    SampleRequest request = requestOf(0, Tokens(30, 1), 16, limit);
    request.stopTokens = {0, 1};
    rig.submit({request});
    rig.drain();
    pages.push_back(rig.mostPages);
  }
  EXPECT(pages[0] == pages[1] && pages[0] < 40);
}

TEST("a short call is answered during a long prefill, which goes in chunks and can be aborted") {
  Rig rig({.prefillTokens = 256}, 256);
  rig.submit({requestOf(0, Tokens(3000, 1), 1, 5)});
  EXPECT(rig.advance().hasLongPrefill && rig.computed == 64);
  rig.submit({requestOf(1, Tokens(20, 2), 1, 10)});
  for (int step = 0; step < 10; ++step) EXPECT(!rig.advance(true).hasLongPrefill);
  EXPECT(rig.rows.at({1, 2}).size() == 10 && rig.computed == 64 + 20 + 9);
  EXPECT(rig.advance(true).hasLongPrefill && rig.computed == 128 + 20 + 9);
  rig.scheduler.abort([](int64_t request) { return request == 0; });
  EXPECT(rig.scheduler.idle() && rig.scheduler.blocks().used() == 0);
}

TEST("episodes that fill the cache while they wait do not hold up another call") {
  Rig rig({.cacheTokens = 128});
  rig.submit({requestOf(0, Tokens(100, 1), 1, 100, 5)});
  while (rig.scheduler.canAdvance()) rig.advance();
  rig.submit({requestOf(1, Tokens(100, 2), 1, 5)});
  while (rig.scheduler.canAdvance()) rig.advance();
  EXPECT(rig.rows.size() == 2);
  rig.drain();
  EXPECT(rig.rows.at({0, 2}) == sampleAlone(rig.requests.at(0), 2));
}

}  // namespace
}  // namespace cohort::test
