#include "native/sampler/sampler.h"

#include <cmath>

namespace cohort {
namespace {

constexpr int64_t kFewestPrefillTokens = 16;

}  // namespace

Sampler::Sampler(const Decoder& decoder, FeatureCache& features, SamplerLimits limits, bool keepsOnlyInputs,
                 bool mergesRows)
    : decoder_(decoder),
      planned_(limits),
      limits_(limits),
      kept_(decoder.kernels(), decoder.spec().depth(), limits.keptTokens, keepsOnlyInputs),
      scheduler_(decoder.spec(), limits_, kept_.index(), decoder.kernels().batchInvariantRows(), mergesRows),
      runner_(decoder, features, kept_, limits.pageSize) {}

void Sampler::setTokenBytes(TokenBytes tokenBytes) {
  const auto& [bytes, offsets] = tokenBytes;
  requireOffsets(offsets, bytes.size());
  tokenBytes_ = std::move(tokenBytes);
}

void Sampler::validate(const SampleRequest& request) const {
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

void Sampler::submit(std::vector<SampleRequest> requests) {
  for (const SampleRequest& request : requests) validate(request);
  for (SampleRequest& request : requests) {
    request.keepsActivations &= limits_.keptTokens > 0;
    request.recordsRoutes &= decoder_.routeShape().layers > 0;
    submittedRows_ += request.members.length;
  }
  scheduler_.submit(std::move(requests));
}

void Sampler::abort(const std::unordered_set<int64_t>& requests) {
  scheduler_.abort([&](int64_t request) { return requests.contains(request); });
  endIfIdle();
}

void Sampler::abortAll() {
  scheduler_.abort([](int64_t) { return true; });
  // A failed step leaves pages and slots that were never written.
  kept_.clear();
  freeCache();
  // A failed capture has freed the cuBLAS workspace of the other graphs.
  freeGraphs();
  endIfIdle();
}

void Sampler::reply(const Reply& reply) {
  scheduler_.reply(reply);
  endIfIdle();
}

PendingStep Sampler::start(Weights& weights, Step& step, const Tensor& drawn) {
  const int64_t pages = scheduler_.blocks().size();
  requestedPages_ = std::max({requestedPages_, pages, runner_.cache().pages()});
  runner_.cache().reserve(pages, scheduler_.expectedPages(), scheduler_.usefulPages());
  runner_.cache().reserveStates(scheduler_.states().size(), scheduler_.usefulStates());
  return runner_.run(weights, step, drawn);
}

std::vector<Completion> Sampler::advance(Weights& weights) {
  const Clock::time_point began = Clock::now();
  Step step = scheduler_.takeAhead();
  PendingStep pending = std::exchange(ahead_, {});
  if (step.empty()) {
    step = scheduler_.schedule(owed_.count() > 0);
    if (step.empty()) return {};
    pending = start(weights, step);
  }
  Step next = pending.tokens.defined() ? scheduler_.scheduleAhead(step) : Step();
  if (!next.empty()) ahead_ = start(weights, next, pending.tokens);
  const std::vector<Draw> draws = pending.wait();
  for (const int64_t place : step.places) {
    if (!std::isfinite(draws[place].sampled.logprob)) throw std::runtime_error("the model's logits are not finite");
  }

  ++counts_.steps;
  for (const Pass& pass : step.passes) {
    for (const auto& [sequence, tokens, kept, drawnAt, runs] : pass) {
      const int64_t inPrompt = std::clamp<int64_t>(sequence->group->prompt.length() - tokens.start, 0, tokens.length);
      counts_.promptTokens += inPrompt, counts_.completionTokens += tokens.length - inPrompt;
    }
  }
  owed_ = step.hasLongPrefill ? Clock::now() - began : owed_ - (Clock::now() - began);
  std::vector<Completion> finished =
      scheduler_.commit(step, draws, tokenBytes_, std::bind_front(&RouteLog::read, &runner_.routes()));
  endIfIdle();
  return finished;
}

void Sampler::freeCache() {
  scheduler_.clearCache();
  runner_.cache().clear();
  runner_.routes().clear();
}

void Sampler::endIfIdle() {
  if (!idle()) return;
  if (!scheduler_.sharesCache()) freeCache();
  submittedRows_ = requestedPages_ = 0;
  owed_ = {};
}

bool Sampler::shrink() {
  if (limits_.rows == 1 && limits_.prefillTokens <= kFewestPrefillTokens) {
    limits_ = planned_;
    return false;
  }
  const auto half = [](int64_t limit) { return std::max<int64_t>(1, limit / 2); };
  limits_.rows = half(std::min(limits_.rows, submittedRows_));
  limits_.cacheTokens = limits_.rows == 1 ? 1 : half(std::min(limits_.cacheTokens, requestedPages_ * limits_.pageSize));
  limits_.prefillTokens = half(limits_.prefillTokens);
  limits_.keptTokens = 0, limits_.hasShrunk = true;
  return true;
}

}  // namespace cohort
