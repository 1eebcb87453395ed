#include "native/sampler/scheduler.h"

#include <map>
#include <numeric>
#include <ranges>

namespace cohort {
namespace {

/// A sequence is admitted only if every row could then grow by this many tokens, so it is not preempted at once.
constexpr int64_t kHeadroomTokens = 128;
/// How far cached pages may grow the cache beyond its peak use: within a call, and when later calls can use them.
constexpr double kSlack = 1.25, kSharedSlack = 4;
/// The same for snapshots of recurrent state, each of which is as large as hundreds of pages.
constexpr int64_t kSharedSnapshots = 8;

int64_t tokensIn(const Pass& pass) {
  int64_t tokens = 0;
  for (const Chunk& chunk : pass) tokens += chunk.tokens.length;
  return tokens;
}

/// Moves the chunks of `later` into `pass`, joining those that continue one of its own.
void merge(Pass& pass, Pass later) {
  for (Chunk& chunk : later) {
    const auto earlier = std::ranges::find(pass, chunk.sequence, &Chunk::sequence);
    if (earlier == pass.end()) {
      pass.push_back(std::move(chunk));
      continue;
    }
    earlier->kept.resize(earlier->tokens.length);
    earlier->kept.insert(earlier->kept.end(), chunk.kept.begin(), chunk.kept.end());
    earlier->tokens.length += chunk.tokens.length;
    for (const CachedRun& run : chunk.runs) {
      // A pass writes each slot once.
      run.from == run.to ? void(earlier->runs.back().tokens.length += run.tokens.length) : earlier->runs.push_back(run);
    }
  }
}

Completion turnOf(const Sequence& sequence, SampledRow& row, const RoutesOf& routesOf) {
  Completion turn = row.takeTurn();
  const SequenceGroup& group = *sequence.group;
  if (!group.request.recordsRoutes) return turn;
  turn.routes = routesOf(sequence.pages, row.takeUnrouted());
  if (!std::exchange(group.hasReportedRoutes, true))
    turn.promptRoutes = routesOf(sequence.pages, {0, group.prompt.length()});
  return turn;
}

}  // namespace

struct Scheduler::Draft {
  Step step;
  Pass prefill;
  /// The first has the decode tokens. Short chunks join it, or further passes that are batch-invariant too.
  std::vector<Pass> small{1};
  int64_t budget;
  Room room;
  std::unordered_set<const Sequence*> scheduled, preempted;
  /// The calls whose prefill goes on after this step.
  std::unordered_set<int64_t> prefilling;
};

Scheduler::Scheduler(const ModelSpec& spec, const SamplerLimits& limits, KeptIndex& kept, int64_t invariantTokens,
                     bool mergesRows)
    : spec_(spec),
      limits_(limits),
      kept_(kept),
      invariantTokens_(invariantTokens),
      mergesRows_(mergesRows),
      store_(limits.pageSize, mergesRows, isRecurrent(spec.layers), kept) {}

void Scheduler::submit(std::vector<SampleRequest> requests) {
  if (idle()) dependsOnTiming_ = false;
  ++calls_;
  const int64_t rowsBefore = rows_;
  int64_t pages = 0, states = 0;
  bool hasEpisodes = false;
  for (SampleRequest& given : requests) {
    const auto group = std::make_shared<const SequenceGroup>(std::move(given), spec_, calls_, rows_ + 1);
    const SampleRequest& request = group->request;
    store_.waiting.push_back(std::make_unique<Sequence>(Sequence{group}));
    rows_ += request.members.length;
    pages += blocks().pagesFor(group->prompt.length()) + pagesToGrow(request.members.length, request.maxTokens);
    states += store_.hasState() ? request.members.length + 1 : 0;
    // A later call is likely to start with this prompt.
    if (request.sharesCache) store_.expectBranch(*store_.waiting.back(), group->prompt.length() - 1);
    hasEpisodes |= request.turnTokens > 0;
    sharesCache_ |= request.sharesCache;
  }
  dependsOnTiming_ |= hasEpisodes && invariantTokens_ > 0 &&
                      (rows_ - rowsBefore > limits_.rows || pages > capacity() || states > stateCapacity());
  reconsider();
}

void Scheduler::abort(const std::function<bool(int64_t)>& isAborted) {
  std::erase_if(store_.waiting, [&](const auto& sequence) { return isAborted(sequence->group->request.id); });
  for (const auto& sequence : store_.running) {
    if (isAborted(sequence->group->request.id)) sequence->rows.clear();
  }
  store_.tidy();
  reconsider();
}

void Scheduler::reply(const Reply& reply) {
  for (const auto& paused : store_.running) {
    if (!paused->isPaused || paused->group->request.id != reply.request) continue;
    const auto row = std::ranges::find(paused->rows, reply.member, &SampledRow::member);
    if (row == paused->rows.end()) continue;
    requireTokenIds(reply.tokens, spec_);
    require(
        reply.tokens.empty() || std::ssize(row->tokens()) + std::ssize(reply.tokens) < paused->group->request.maxTokens,
        "a reply leaves no room for another turn");
    row->insert(reply.tokens);
    std::vector rows{std::move(*row)};
    paused->rows.erase(row);
    if (!reply.tokens.empty()) {
      Sequence& replied = store_.fork(*paused, std::move(rows));
      for (const int32_t token : reply.tokens) replied.symbols.push_back(replied.group->prompt.symbolAfter(token));
      if (mergesRows_) mergeWithSibling(replied);
      if (replied.pages.empty() && !replied.rows.empty()) {
        store_.requeue([&](const Sequence& sequence) { return &sequence == &replied; });
      }
    }
    store_.tidy();
    reconsider();
    return;
  }
}

void Scheduler::mergeWithSibling(Sequence& replied) {
  for (const auto& sibling : store_.running) {
    if (sibling.get() == &replied || sibling->group != replied.group || sibling->isPaused) continue;
    if (sibling->rows.empty() || sibling->computed != replied.computed || sibling->symbols != replied.symbols) continue;
    // The earlier one stays, because its kept activations are the last to be evicted.
    const bool isEarlier = sibling->number() < replied.number();
    std::vector<SampledRow>&rows = (isEarlier ? *sibling : replied).rows,
    &others = (isEarlier ? replied : *sibling).rows;
    std::ranges::move(std::exchange(others, {}), std::back_inserter(rows));
    std::ranges::sort(rows, {}, &SampledRow::member);
    return;
  }
}

void Scheduler::clearCache() {
  for (const auto& sequence : store_.running) store_.preempt(*sequence);
  store_.requeue([](const Sequence& sequence) { return !sequence.isPaused; });
  store_.clearPages();
  reconsider();
  sharesCache_ &= !idle();
}

int64_t Scheduler::prefillBudget() const {
  return dependsOnTiming_ ? std::min(limits_.prefillTokens, invariantTokens_) : limits_.prefillTokens;
}

int64_t Scheduler::pagesToGrow(int64_t rows, int64_t tokens) const {
  // One more for the copy of the page that a row forks in.
  return rows * (blocks().pagesFor(tokens) + 1);
}

int64_t Scheduler::pagesPromisedTo(const Sequence& sequence) const {
  if (sequence.isPaused && sequence.pages.empty()) return 0;
  const int64_t headroom = std::min(kHeadroomTokens, sequence.group->longest() - sequence.length());
  return blocks().pagesFor(sequence.length()) - std::ssize(sequence.pages) +
         pagesToGrow(std::min(std::ssize(sequence.rows), limits_.rows), std::max<int64_t>(0, headroom));
}

int64_t Scheduler::statesPromisedTo(const Sequence& sequence) const {
  if (!store_.hasState() || (sequence.isPaused && sequence.pages.empty())) return 0;
  const int64_t rows = std::min(std::ssize(sequence.rows), limits_.rows);
  return rows > 1 ? rows + sequence.state.empty() : store_.statesToExtend(sequence);
}

int64_t Scheduler::expectedPages() const {
  int64_t pages = blocks().size();
  for (const auto& sequence : store_.running) pages += store_.pagesToReach(*sequence, sequence->length());
  return pages;
}

int64_t Scheduler::usefulPages() const {
  if (sharesCache_) return capacity();
  int64_t pages = 0;
  const SequenceGroup* previous = nullptr;
  for (const auto& sequence : store_.running) {
    const SequenceGroup* group = sequence->group.get();
    if (std::exchange(previous, group) != group) pages += blocks().pagesFor(group->prompt.length());
    pages += pagesToGrow(std::ssize(sequence->rows), group->longest() - group->prompt.length());
  }
  return std::min(pages, capacity());
}

int64_t Scheduler::usefulStates() const {
  if (!store_.hasState()) return 0;
  int64_t rows = 0, needed = states().used();
  for (const auto& sequence : store_.running) rows += std::ssize(sequence->rows), needed += statesPromisedTo(*sequence);
  return std::min(stateCapacity(), std::max(needed, statesFor(rows)) + (sharesCache_ ? kSharedSnapshots : 0));
}

Room Scheduler::room() const {
  return {std::min<int64_t>(usefulPages(), store_.peak() * (sharesCache_ ? kSharedSlack : kSlack)), usefulStates()};
}

int64_t Scheduler::prefillEnd(const Sequence& sequence) const {
  const SequenceGroup& group = *sequence.group;
  const int64_t promptLength = group.prompt.length();
  if (sequence.computed >= promptLength) {
    const bool isReply = group.request.turnTokens > 0 && invariantTokens_ > 0;
    return isReply || sequence.pending() <= 1 ? 0 : sequence.length();
  }
  // A later call finds the prompt's pages but for its last, and computes that in a small pass. Doing the same now makes
  // a repeated call bit-identical.
  const bool mayBeRepeated = group.request.sharesCache && invariantTokens_ > 0 && sequence.length() == promptLength;
  return mayBeRepeated ? (promptLength - 1) / limits_.pageSize * limits_.pageSize : sequence.length();
}

void Scheduler::admit() {
  if (store_.waiting.empty()) return;
  int64_t rows = 0, promised = 0, promisedStates = 0;
  for (const auto& sequence : store_.running) {
    rows += sequence->isPaused ? 0 : std::ssize(sequence->rows);
    promised += pagesPromisedTo(*sequence), promisedStates += statesPromisedTo(*sequence);
  }
  for (; !store_.waiting.empty() && rows < limits_.rows; store_.waiting.pop_front()) {
    Sequence& sequence = *store_.waiting.front();
    if (sequence.rows.empty()) {
      const SampleRequest& request = sequence.group->request;
      for (int64_t member = request.members.start; member < request.members.end(); ++member) {
        sequence.rows.emplace_back(request, member);
      }
      sequence.symbols = sequence.group->prompt.symbols;
      if (request.keepsActivations) sequence.kept.emplace();
    }
    const bool isAlone = promised == 0;
    store_.reusePrefix(sequence, sequence.length() - 1);
    promised += pagesPromisedTo(sequence), promisedStates += statesPromisedTo(sequence);
    if (!isAlone && (blocks().used() + promised > capacity() || states().used() + promisedStates > stateCapacity())) {
      store_.preempt(sequence);
      break;
    }
    rows += std::ssize(sequence.rows);
    store_.running.push_back(std::move(store_.waiting.front()));
  }
  store_.tidy();
}

bool Scheduler::makeRoom(Draft& draft, const Sequence& sequence, int64_t end) {
  const auto fits = [&] {
    const int64_t pages = store_.pagesToReach(sequence, end);
    return (pages == 0 || blocks().used() + pages <= capacity()) &&
           (store_.statesToExtend(sequence) == 0 || states().used() < stateCapacity());
  };
  for (auto last = store_.running.rbegin(); !fits() && last->get() != &sequence; ++last) {
    Sequence& victim = **last;
    if (victim.pages.empty() || draft.scheduled.contains(&victim)) continue;
    store_.preempt(victim);
    draft.preempted.insert(&victim);
  }
  return fits() || std::ranges::all_of(store_.running, [&](const auto& other) {
           return other.get() == &sequence || other->pages.empty();
         });
}

std::optional<Chunk> Scheduler::takeChunk(Draft& draft, Sequence& sequence, int64_t end) {
  // A chunk is never cut to fit what is left of the budget, so its length does not depend on the other sequences.
  const int64_t budget = prefillBudget(), wanted = end - sequence.computed;
  sequence.isChunked |= wanted > budget;
  const int64_t chunk = dependsOnTiming_ ? budget : std::max<int64_t>(1, budget / 4);
  const int64_t length = sequence.isChunked ? std::min(wanted, chunk) : wanted;
  const int64_t cost = sequence.isChunked ? budget : length > 1 ? length : 0;
  if (cost > draft.budget || !makeRoom(draft, sequence, sequence.computed + length)) return std::nullopt;
  draft.budget -= cost;
  draft.scheduled.insert(&sequence);
  draft.step.hasLongPrefill |= sequence.isChunked;
  sequence.isChunked &= length < wanted;
  return store_.extend(sequence, sequence.computed + length, draft.room, draft.step);
}

void Scheduler::addPrefills(Draft& draft, bool defersLong) {
  std::vector<Sequence*> all;
  std::map<int64_t, int64_t> tokensOfCall;
  for (const auto& sequence : store_.running) {
    const int64_t tokens = prefillEnd(*sequence) - sequence->computed;
    if (sequence->isPaused || tokens <= 0) continue;
    all.push_back(sequence.get());
    tokensOfCall[sequence->group->call] += tokens + sequence->isChunked * prefillBudget();
  }
  const auto isShort = [&](const Sequence* sequence) { return tokensOfCall[sequence->group->call] <= prefillBudget(); };
  std::ranges::stable_partition(all, isShort);
  for (size_t index = 0; index < all.size(); ++index) {
    Sequence* sequence = all[index];
    // A short call is not made to share its pass with a long one.
    const bool waits = !isShort(sequence) && (defersLong || (!draft.prefill.empty() && isShort(all.front())));
    if (draft.preempted.contains(sequence)) continue;
    if (waits || draft.budget == 0) {
      draft.prefilling.insert(sequence->group->call);
      continue;
    }
    store_.reusePrefix(*sequence, sequence->length() - 1);
    const int64_t end = prefillEnd(*sequence);
    if (end <= sequence->computed) continue;
    if (store_.hasState() && index + 1 < all.size()) {
      // The next one can then start after what they have in common, such as a system prompt.
      const std::span next(all[index + 1]->symbols.begin(), all[index + 1]->symbols.end() - 1);
      store_.expectBranch(*sequence, std::ranges::mismatch(next, sequence->symbols).in1 - next.begin());
    }
    if (std::optional<Chunk> chunk = takeChunk(draft, *sequence, end)) {
      draft.prefill.push_back(std::move(*chunk));
      draft.step.hasLongPrefill |= !isShort(sequence);
    }
    // A sequence that only lacks pages must not hold up the rows that will free them.
    if (sequence->computed < end && !draft.prefill.empty()) draft.prefilling.insert(sequence->group->call);
  }
}

void Scheduler::addDecodes(Draft& draft) {
  // Leaves room for every decode token in the first pass.
  std::vector<int64_t> loads{std::min(std::ssize(store_.running), limits_.rows)};
  int64_t left = limits_.rows;
  for (auto next = store_.running.begin(); next != store_.running.end() && left > 0; ++next) {
    Sequence& sequence = **next;
    if (sequence.isPaused || draft.prefilling.contains(sequence.group->call) || draft.preempted.contains(&sequence) ||
        prefillEnd(sequence) > sequence.computed) {
      continue;
    }
    if (sequence.pending() > 0) {
      std::optional<Chunk> chunk = takeChunk(draft, sequence, sequence.length());
      if (!chunk) continue;
      size_t pass = 0;
      if (const int64_t length = chunk->tokens.length; length > 1) {
        while (pass < loads.size() && loads[pass] + length > invariantTokens_) ++pass;
        if (pass == loads.size()) loads.push_back(0), draft.small.emplace_back();
        loads[pass] += length;
      }
      draft.small[pass].push_back(std::move(*chunk));
    }
    if (sequence.pending() > 0) continue;
    draft.scheduled.insert(&sequence);
    draft.step.draws.emplace_back(&sequence, std::min(left, std::ssize(sequence.rows)));
    left -= draft.step.draws.back().second;
  }
}

Step Scheduler::fill(bool defersLongPrefill) {
  store_.beginStep();
  admit();
  Draft draft;
  draft.budget = prefillBudget();
  draft.room = room();
  addPrefills(draft, defersLongPrefill);
  addDecodes(draft);
  store_.requeue([&](const Sequence& sequence) { return !sequence.isPaused && draft.preempted.contains(&sequence); });

  // One pass in place of two saves a read of the weights.
  int64_t tokens = tokensIn(draft.prefill);
  for (const Pass& pass : draft.small) tokens += tokensIn(pass);
  Step step = std::move(draft.step);
  step.passes.push_back(std::move(draft.prefill));
  for (Pass& pass : draft.small) {
    if (tokens <= invariantTokens_ && !step.passes.front().empty()) {
      merge(step.passes.front(), std::move(pass));
    } else {
      step.passes.push_back(std::move(pass));
    }
  }
  std::erase_if(step.passes, [](const Pass& pass) { return pass.empty(); });
  for (Pass& pass : step.passes) {
    for (Chunk& chunk : pass) {
      // A later chunk may have evicted the node, and taken its slot.
      std::ranges::replace_if(chunk.kept, [&](KeptIndex::Node node) { return !kept_.has(node); }, KeptIndex::Node{});
    }
  }
  return step;
}

bool Scheduler::preemptForOtherCall() {
  for (const auto& paused : std::views::reverse(store_.running)) {
    if (!paused->isPaused || paused->pages.empty()) continue;
    const auto isHeldUp = [&](const auto& other) {
      return !other->isPaused && other->group->call != paused->group->call;
    };
    if (std::ranges::none_of(store_.running, isHeldUp) && std::ranges::none_of(store_.waiting, isHeldUp)) continue;
    store_.preempt(*paused);
    return true;
  }
  return false;
}

Step Scheduler::schedule(bool defersLongPrefill) {
  Step step = fill(defersLongPrefill);
  if (step.empty()) step = fill(false);
  // An episode's reply may itself be waiting for another call, such as a judge's.
  while (step.empty() && preemptForOtherCall()) step = fill(false);
  isStalled_ = step.empty();
  fullBatch_ = 0;
  for (const auto& [sequence, count] : step.draws) fullBatch_ += count;
  step.places.resize(fullBatch_);
  std::iota(step.places.begin(), step.places.end(), 0);
  return step;
}

std::vector<Completion> Scheduler::commit(const Step& step, std::span<const Draw> draws, const TokenBytes& tokenBytes,
                                          const RoutesOf& routesOf) {
  struct Branch {
    /// Empty if the draw was dropped.
    std::optional<int32_t> token;
    bool isPaused;
    std::vector<SampledRow> rows = {};
  };
  std::vector<Completion> finished;
  auto place = step.places.begin();
  for (const auto& [sequence, count] : step.draws) {
    const SampleRequest& request = sequence->group->request;
    std::vector<Branch> branches;
    for (SampledRow& row : std::span(sequence->rows).first(count)) {
      const auto& [sampled, value] = draws[*place++];
      const std::optional<int32_t> token = row.awaitsRoutes() ? std::nullopt : std::optional(sampled.token);
      const bool isOver = row.append(sampled, value, tokenBytes);
      if (isOver) finished.push_back(turnOf(*sequence, row, routesOf));
      if (!isOver && request.streams && !row.awaitsRoutes()) finished.push_back(row.newestToken());
      if (isOver && request.turnTokens == 0) continue;
      auto branch = std::ranges::find_if(branches, [&](const Branch& other) {
        return mergesRows_ && other.token == token && other.isPaused == isOver;
      });
      if (branch == branches.end()) branch = branches.insert(branch, {token, isOver});
      branch->rows.push_back(std::move(row));
    }
    sequence->rows.erase(sequence->rows.begin(), sequence->rows.begin() + count);
    for (Branch& branch : branches) {
      const bool takesOver = &branch == &branches.back() && sequence->rows.empty();
      Sequence& next = takesOver ? *sequence : store_.fork(*sequence, {});
      next.rows = std::move(branch.rows), next.isPaused = branch.isPaused;
      if (branch.token) next.symbols.push_back(next.group->prompt.symbolAfter(*branch.token));
      next.hidden.reset();
      if (next.placeAhead) store_.publish(next);
    }
  }
  store_.tidy();
  isStalled_ = store_.waiting.empty() && std::ranges::all_of(store_.running, &Sequence::isPaused);
  return finished;
}

}  // namespace cohort
