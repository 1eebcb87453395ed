#include "native/sampler/row.h"

#include <algorithm>
#include <utility>

#include "native/kernels/counter_rng.h"

namespace cohort {

SampledRow::SampledRow(const SampleRequest& request, int64_t member) : request_(&request), member_(member) {
  for (const int64_t part : request.key) key_ = foldIn(key_, part);
  key_ = foldIn(key_, member);
  for (const int32_t token : request.prompt) markSeen(token);
}

TokenRequest SampledRow::nextTokenRequest(int64_t unknown) const {
  return {request_->filters, foldIn(key_, tokens_.size() + unknown), seen_.data(), std::ssize(seen_)};
}

bool SampledRow::append(const SampledToken& sampled, std::optional<float> value, const TokenBytes& tokenBytes) {
  if (std::exchange(awaitsRoutes_, false)) return true;
  const bool isLast = hasOneTokenLeft();
  tokens_.push_back(sampled.token);
  turn_.tokens.push_back(sampled.token);
  turn_.logprobs.push_back(sampled.logprob);
  turn_.entropies.push_back(sampled.entropy);
  if (value) turn_.values.push_back(*value);
  markSeen(sampled.token);
  turn_.stopped =
      std::ranges::count(request_->stopTokens, sampled.token) > 0 || completesStopString(sampled.token, tokenBytes);
  awaitsRoutes_ = request_->recordsRoutes && (turn_.stopped || isLast);
  return !request_->recordsRoutes && (turn_.stopped || isLast);
}

Span SampledRow::takeUnrouted() {
  const int64_t start = std::exchange(routed_, std::ssize(tokens_));
  return {std::ssize(request_->prompt) + start, routed_ - start};
}

bool SampledRow::hasOneTokenLeft() const {
  return std::ssize(tokens_) + 1 == request_->maxTokens || std::ssize(turn_.tokens) + 1 == request_->turnTokens;
}

Completion SampledRow::newestToken() const {
  Completion partial;
  partial.request = request_->id, partial.member = member_, partial.tokens = {tokens_.back()};
  partial.isPartial = true;
  return partial;
}

Completion SampledRow::takeTurn() {
  turn_.request = request_->id;
  turn_.member = member_;
  tail_.clear();
  return std::exchange(turn_, {});
}

void SampledRow::insert(const std::vector<int32_t>& tokens) {
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  for (const int32_t token : tokens) markSeen(token);
}

void SampledRow::markSeen(int32_t token) {
  if (request_->filters.repetitionPenalty == 1) return;
  const auto place = std::ranges::lower_bound(seen_, token);
  if (place == seen_.end() || *place != token) seen_.insert(place, token);
}

bool SampledRow::completesStopString(int32_t token, const TokenBytes& tokenBytes) {
  const auto& [bytes, offsets] = tokenBytes;
  // The model's vocabulary is often padded beyond the tokenizer's, and those tokens add no text.
  if (request_->stopStrings.empty() || token + 1 >= std::ssize(offsets)) return false;
  tail_.append(bytes.begin() + offsets[token], bytes.begin() + offsets[token + 1]);
  size_t longest = 0;
  for (const std::string& stop : request_->stopStrings) {
    if (tail_.find(stop) != std::string::npos) return true;
    longest = std::max(longest, stop.size());
  }
  if (tail_.size() > longest) tail_.erase(0, tail_.size() - longest);
  return false;
}

}  // namespace cohort
