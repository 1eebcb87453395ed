#include "native/sampler/scheduler.h"

#include <algorithm>
#include <cmath>

#include "native/model/spec.h"
#include "native/model/value_head.h"
#include "native/profile.h"

namespace cohort {
namespace {

/// A row's last token is never fed back, so it needs no slot.
int64_t slotsPerRow(const SampleRequest& request) { return request.maxTokens - 1; }

/// Maps the next tokens to `part` of the kept-activation `slots`, or to the scratch slot if there are none.
void keep(PackedTokens& tokens, KeptActivations& kept, const std::optional<Span>& slots, Span part) {
  if (slots) tokens.kept = &kept;
  for (int64_t i = part.start; i < part.end(); ++i) {
    tokens.keptSlots.push_back(slots ? slots->start + i : KeptActivations::kScratchSlot);
  }
}

}  // namespace

Scheduler::Scheduler(const Decoder& decoder, FeatureCache& features, at::TensorOptions cacheOptions,
                     SamplerLimits limits, bool keepsOnlyInputs)
    : decoder_(decoder),
      features_(features),
      planned_(limits),
      limits_(limits),
      cache_(decoder.spec(), decoder.kernels(), cacheOptions),
      kept_(decoder.kernels(), decoder.spec().depth(), limits.keptTokens, keepsOnlyInputs),
      graphs_(decoder, cache_) {}

void Scheduler::setTokenBytes(TokenBytes tokenBytes) {
  const auto& [bytes, offsets] = tokenBytes;
  requireOffsets(offsets, bytes.size());
  tokenBytes_ = std::move(tokenBytes);
}

void Scheduler::validate(const SampleRequest& request) const {
  const auto& [temperature, topK, topP, minP, penalty] = request.filters;
  require(!request.prompt.empty(), "a prompt needs at least one token");
  requireTokenIds(request.prompt, decoder_.spec());
  if (request.visuals) request.visuals->validate(decoder_.spec(), std::ssize(request.prompt));
  require(request.members.length > 0 && request.maxTokens > 0 && request.turnTokens >= 0,
          "a request needs at least one row and one token");
  require(request.members.start >= 0 && request.members.start < 1 << 30 && request.members.length < 1 << 30,
          "a request's rows are out of range");
  require(request.maxTokens <= decoder_.spec().context - std::ssize(request.prompt),
          "prompt and completion do not fit the model's context");
  require(std::isfinite(temperature) && temperature >= 0 && topK >= 0 && topP >= 0 && topP <= 1 && minP >= 0 &&
              minP <= 1 && std::isfinite(penalty) && penalty > 0,
          "a sampling setting is out of range");
  require(request.stopStrings.empty() || !tokenBytes_.offsets.empty(), "stop strings need the tokens' bytes");
}

void Scheduler::submit(std::vector<SampleRequest> requests) {
  for (const SampleRequest& request : requests) validate(request);
  for (SampleRequest& request : requests) {
    SequenceGroup& group = *waiting_.emplace_back(std::make_shared<SequenceGroup>());
    group.unfinished = request.members.length;
    submittedRows_ += request.members.length;
    group.nextPosition = request.wholePrompt().nextPosition();
    group.request = std::move(request);
  }
}

void Scheduler::releaseRows(SequenceGroup& group, int64_t rows) {
  isCacheFull_ = false;
  group.unfinished -= rows;
  if (group.unfinished == 0 && group.promptSlots) cache_.release(*group.promptSlots);
}

void Scheduler::finish(const Sequence& sequence) {
  const std::vector<int32_t>& tokens = sequence.row.tokens();
  if (const std::optional<Span>& slots = sequence.keptSlots) {
    const int64_t used = std::ssize(tokens) - 1;
    kept_.release({slots->start + used, slots->length - used});
    kept_.remember(sequence.group->request.wholePrompt().identity(), tokens,
                   {sequence.group->keptSlots->start, slots->start});
  }
  cache_.release(sequence.slots);
  releaseRows(*sequence.group, 1);
}

void Scheduler::reply(const Reply& reply) {
  const auto paused = std::ranges::find_if(paused_, [&](const Sequence& sequence) {
    return sequence.group->request.id == reply.request && sequence.row.member() == reply.member;
  });
  if (paused == paused_.end()) return;
  if (reply.tokens.empty()) {
    finish(*paused);
  } else {
    requireTokenIds(reply.tokens, decoder_.spec());
    require(std::ssize(paused->row.tokens()) + std::ssize(reply.tokens) < paused->group->request.maxTokens,
            "a reply leaves no room for another turn");
    paused->row.insert(reply.tokens);
    isCacheFull_ &= !paused->isPreempted;
    (paused->isPreempted ? preempted_ : replied_).push_back(std::move(*paused));
  }
  paused_.erase(paused);
  endIfIdle();
}

void Scheduler::forgetActivations() {
  kept_.clear();
  for (auto* rows : allRows()) {
    for (Sequence& sequence : *rows) sequence.keptSlots = sequence.group->keptSlots = std::nullopt;
  }
  for (const std::shared_ptr<SequenceGroup>& group : waiting_) group->keptSlots.reset();
}

void Scheduler::freeMemory() {
  graphs_.clear();
  cache_.clear();
}

void Scheduler::endIfIdle() {
  if (!idle()) return;
  freeMemory();
  submittedRows_ = requestedSlots_ = 0;
}

bool Scheduler::hasRowsInCache() const {
  return !running_.empty() || !replied_.empty() || !std::ranges::all_of(paused_, &Sequence::isPreempted);
}

void Scheduler::preemptAll() {
  forgetActivations();
  freeMemory();
  isCacheFull_ = false;
  // Rows that have sampled nothing were admitted last, and go back to the waiting queue.
  for (; !running_.empty() && running_.back().row.tokens().empty(); running_.pop_back()) {
    const std::shared_ptr<SequenceGroup>& group = running_.back().group;
    if (group->admitted-- == group->request.members.length) waiting_.push_front(group);
  }
  for (auto* rows : {&replied_, &running_}) {
    preempted_.insert(preempted_.begin(), std::move_iterator(rows->begin()), std::move_iterator(rows->end()));
    rows->clear();
  }
  const auto evict = [](SequenceGroup& group) { group.promptSlots.reset(), group.hidden.reset(); };
  for (auto* rows : {&paused_, &preempted_}) {
    for (Sequence& sequence : *rows) {
      sequence.slots = {}, sequence.isPreempted = true;
      sequence.row.resetComputed();
      evict(*sequence.group);
    }
  }
  for (const std::shared_ptr<SequenceGroup>& group : waiting_) evict(*group);
}

bool Scheduler::shrink() {
  if (limits_.rows == 1) {
    limits_ = planned_;
    return false;
  }
  const auto half = [](int64_t limit) { return std::max<int64_t>(1, limit / 2); };
  const int64_t rows = half(std::min(limits_.rows, submittedRows_));
  limits_ = {.rows = rows,
             .cacheTokens = rows == 1 ? 1 : half(std::min(limits_.cacheTokens, requestedSlots_)),
             .prefillTokens = half(limits_.prefillTokens),
             .hasShrunk = true};
  return true;
}

void Scheduler::abort(const std::unordered_set<int64_t>& requests) {
  for (auto* rows : allRows()) {
    std::erase_if(*rows, [&](const Sequence& sequence) {
      if (!requests.contains(sequence.group->request.id)) return false;
      cache_.release(sequence.slots);
      releaseRows(*sequence.group, 1);
      return true;
    });
  }
  std::erase_if(waiting_, [&](const std::shared_ptr<SequenceGroup>& group) {
    if (!requests.contains(group->request.id)) return false;
    releaseRows(*group, group->unfinished);
    return true;
  });
  endIfIdle();
}

void Scheduler::abortAll() {
  for (auto* rows : allRows()) rows->clear();
  isCacheFull_ = false;
  waiting_.clear();
  kept_.clear();
  endIfIdle();
}

std::vector<Completion> Scheduler::advance(Weights& weights) {
  resumePreempted(weights);
  resumeReplied();
  std::vector<Tensor> hidden;
  if (!running_.empty()) hidden.push_back(decode(weights));
  const size_t continuing = running_.size();
  admit();
  isCacheFull_ = running_.empty();
  if (isCacheFull_) return {};
  const std::span<Sequence> joined = std::span(running_).subspan(continuing);
  prefill(weights, joined);
  for (const Sequence& sequence : joined) hidden.push_back(sequence.group->hidden);

  const Phase phase("head and draw");
  std::vector<TokenRequest> requests;
  for (const Sequence& sequence : running_) {
    TokenRequest& request = requests.emplace_back(sequence.row.nextTokenRequest());
    if (const std::optional<TowerSpec>& tower = decoder_.spec().tower) {
      request.banned = tower->placeholders.data(), request.bannedCount = std::ssize(tower->placeholders);
    }
  }
  const Tensor states = at::cat(hidden);
  const std::vector<SampledToken> samples = decoder_.kernels().sampleTokens(decoder_.logits(weights, states), requests);
  if (decoder_.spec().valueHead) {
    const std::vector<float> values = toVector<float>(valuesOf(weights.root(), states));
    for (size_t i = 0; i < values.size(); ++i) running_[i].row.appendValue(values[i]);
  }

  std::vector<Completion> finished;
  std::vector<Sequence> unfinished;
  for (size_t i = 0; i < samples.size(); ++i) {
    if (!std::isfinite(samples[i].logprob)) throw std::runtime_error("the model's logits are not finite");
    Sequence& sequence = running_[i];
    if (!sequence.row.append(samples[i], tokenBytes_)) {
      if (sequence.group->request.streams) finished.push_back(sequence.row.newestToken());
      unfinished.push_back(std::move(sequence));
      continue;
    }
    finished.push_back(sequence.row.takeTurn());
    sequence.group->request.turnTokens > 0 ? paused_.push_back(std::move(sequence)) : finish(sequence);
  }
  running_ = std::move(unfinished);
  endIfIdle();
  return finished;
}

void Scheduler::resumePreempted(Weights& weights) {
  const size_t before = replied_.size();
  while (!preempted_.empty() && std::ssize(running_) + std::ssize(replied_) < limits_.rows) {
    const std::optional<Span> slots = allocateSlots(*preempted_.front().group);
    if (!slots) break;
    Sequence& sequence = replied_.emplace_back(std::move(preempted_.front()));
    sequence.slots = *slots, sequence.isPreempted = false;
    preempted_.erase(preempted_.begin());
  }
  prefill(weights, std::span(replied_).subspan(before));
}

void Scheduler::resumeReplied() {
  const int64_t count = std::min(std::ssize(replied_), limits_.rows - std::ssize(running_));
  for (Sequence& sequence : std::span(replied_).first(count)) {
    running_.insert(std::ranges::find(running_, sequence.group, &Sequence::group), std::move(sequence));
  }
  replied_.erase(replied_.begin(), replied_.begin() + count);
}

Tensor Scheduler::decode(Weights& weights) {
  // A reply's tokens are batched with the decode tokens if there is room, which saves a read of the weights. The limit
  // keeps CPU GEMMs on the batch-invariant small-M kernel, so results do not depend on when a reply arrives.
  std::vector<std::vector<int64_t>> passes(1);
  const auto lengthOf = [](const Sequence& sequence) { return sequence.row.uncomputed().length; };
  std::vector<int64_t> loads{std::ranges::count(running_, 1, lengthOf)};
  for (int64_t row = 0; row < std::ssize(running_); ++row) {
    const int64_t length = lengthOf(running_[row]);
    size_t pass = 0;
    if (length > 1) {
      while (pass < loads.size() && loads[pass] > 0 && loads[pass] + length > limits_.rows) ++pass;
      if (pass == loads.size()) passes.emplace_back(), loads.push_back(0);
      loads[pass] += length;
    }
    passes[pass].push_back(row);
  }
  if (passes.size() == 1) return decodePass(weights, passes.front());
  const Tensor hidden = at::empty({std::ssize(running_), decoder_.spec().width},
                                  at::dtype(decoder_.headFormat().dtype).device(decoder_.device()));
  for (const auto& rows : passes) hidden.index_copy_(0, toTensor(rows, decoder_.device()), decodePass(weights, rows));
  return hidden;
}

Tensor Scheduler::decodePass(Weights& weights, const std::vector<int64_t>& rows) {
  const Phase phase("decode");
  PackedTokens tokens;
  std::vector<int64_t> slots;
  const SequenceGroup* previous = nullptr;
  int64_t maxOwnKeys = 0;
  for (const int64_t row : rows) {
    const Sequence& sequence = running_[row];
    const Span prompt = *sequence.group->promptSlots, uncomputed = sequence.row.uncomputed();
    if (std::exchange(previous, sequence.group.get()) != sequence.group.get()) tokens.layout.push_back({prompt, {}});
    const Span queries = tokens.append(std::span(sequence.row.tokens()).last(uncomputed.length),
                                       sequence.group->nextPosition + uncomputed.start);
    tokens.layout.back().members.push_back({queries, {sequence.slots.start, uncomputed.end()}});
    tokens.outputs.push_back(queries.end() - 1);
    for (int64_t token = uncomputed.start; token < uncomputed.end(); ++token)
      slots.push_back(sequence.slots.start + token);
    maxOwnKeys = std::max(maxOwnKeys, sequence.slots.length);
    keep(tokens, kept_, sequence.keptSlots, uncomputed);
  }
  if (!tokens.kept && slots.size() == rows.size() && graphs_.prepare(weights, maxOwnKeys)) {
    return graphs_.decode(weights, std::move(tokens), std::move(slots));
  }
  return forwardWithKvCache(weights, std::move(tokens), slots);
}

void Scheduler::admit() {
  while (preempted_.empty() && !waiting_.empty() && std::ssize(running_) < limits_.rows) {
    const std::shared_ptr<SequenceGroup> group = waiting_.front();
    const SampleRequest& request = group->request;
    const std::optional<Span> slots = allocateSlots(*group);
    if (!slots) return;
    running_.push_back(
        {group, *slots, SampledRow(request, request.members.start + group->admitted), allocateKeptSlots(*group)});
    if (++group->admitted == request.members.length) waiting_.pop_front();
  }
}

std::optional<Span> Scheduler::allocateSlots(SequenceGroup& group) {
  if (!group.promptSlots) group.promptSlots = allocateSlots(std::ssize(group.request.prompt));
  return group.promptSlots ? allocateSlots(slotsPerRow(group.request)) : std::nullopt;
}

void Scheduler::growCache(int64_t capacity) {
  requestedSlots_ = std::max(requestedSlots_, capacity);
  cache_.growTo(capacity);
}

std::optional<Span> Scheduler::allocateSlots(int64_t length) {
  if (const std::optional<Span> slots = cache_.allocate(length)) return slots;
  // Growing copies the cache, so grow once for all the waiting rows that can join the batch.
  int64_t wanted = cache_.capacity(), room = limits_.rows - std::ssize(running_);
  for (auto group = waiting_.begin(); group != waiting_.end() && room > 0; ++group) {
    const SampleRequest& request = (*group)->request;
    const int64_t rows = std::min(room, request.members.length - (*group)->admitted);
    wanted += std::ssize(request.prompt) + rows * slotsPerRow(request);
    room -= rows;
  }
  // While rows are running, grow geometrically to avoid repeated small copies.
  if (hasRowsInCache()) wanted = std::max(wanted, cache_.capacity() * 5 / 4);
  growCache(preempted_.empty() ? std::min(wanted, limits_.cacheTokens) : limits_.cacheTokens);
  if (const std::optional<Span> slots = cache_.allocate(length); slots || hasRowsInCache()) return slots;
  growCache(cache_.capacity() + length);
  return cache_.allocate(length);
}

std::optional<Span> Scheduler::allocateKeptSlots(SequenceGroup& group) {
  if (!group.request.keepsActivations || limits_.hasShrunk) return std::nullopt;
  const int64_t promptLength = std::ssize(group.request.prompt), rowLength = slotsPerRow(group.request);
  if (group.admitted > 0) return group.keptSlots ? kept_.allocate(rowLength) : std::nullopt;
  // Keeping a prompt's activations is useless without at least one row's.
  const std::optional<Span> both = kept_.allocate(promptLength + rowLength);
  if (!both) return std::nullopt;
  group.keptSlots = Span{both->start, promptLength};
  return Span{group.keptSlots->end(), rowLength};
}

void Scheduler::prefill(Weights& weights, std::span<Sequence> rows) {
  std::vector<SequenceGroup*> groups;
  for (const Sequence& sequence : rows) {
    SequenceGroup* group = sequence.group.get();
    if (!group->hidden.defined() && std::ranges::find(groups, group) == groups.end()) groups.push_back(group);
  }
  for (size_t first = 0, next = 0; first < groups.size(); first = next) {
    const Phase phase("prefill");
    PackedTokens tokens;
    std::vector<int64_t> slots;
    for (; next < groups.size(); ++next) {
      const Span keys = *groups[next]->promptSlots;
      if (next > first && std::ssize(slots) + keys.length > limits_.prefillTokens) break;
      const Span queries = tokens.append(groups[next]->request.wholePrompt());
      tokens.layout.push_back({{}, {{queries, keys}}});
      tokens.outputs.push_back(queries.end() - 1);
      for (int64_t slot = keys.start; slot < keys.end(); ++slot) slots.push_back(slot);
      keep(tokens, kept_, groups[next]->keptSlots, {0, keys.length});
    }
    const Features features = features_.featuresOf(weights, tokens.pictures);
    tokens.features = &features;
    prefilledTokens_ += std::ssize(slots);
    const Tensor hidden = forwardWithKvCache(weights, std::move(tokens), slots);
    for (size_t i = first; i < next; ++i) groups[i]->hidden = hidden.narrow(0, i - first, 1);
  }
}

Tensor Scheduler::forwardWithKvCache(Weights& weights, PackedTokens tokens, const std::vector<int64_t>& slots) const {
  const Tensor index = toTensor(slots, decoder_.device());
  tokens.updateCache = [&](int64_t layer, size_t pool, const Tensor& rows) {
    return cache_.store(layer, pool, index, rows);
  };
  return decoder_.forward(weights, tokens);
}

}  // namespace cohort
