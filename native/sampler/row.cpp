#include "native/sampler/row.h"

#include <algorithm>

namespace cohort {
namespace {

/// Folds `value` into `state` with SplitMix64's finaliser.
uint64_t absorb(uint64_t state, uint64_t value) {
  uint64_t bits = (state ^ value) + 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace

SampledRow::SampledRow(const SampleRequest& request, int64_t member) : request_(&request) {
  completion_.request = request.id;
  completion_.member = member;
  for (const int64_t part : request.key) key_ = absorb(key_, part);
  key_ = absorb(key_, member);
  for (const int32_t token : request.prompt) remember(token);
}

DrawRequest SampledRow::nextDraw() const {
  return {request_->filters, absorb(key_, completion_.tokens.size()), seen_.data(), std::ssize(seen_)};
}

bool SampledRow::append(const Draw& draw, const TokenBytes& tokenBytes) {
  completion_.tokens.push_back(draw.token);
  completion_.logprobs.push_back(draw.logprob);
  completion_.entropies.push_back(draw.entropy);
  remember(draw.token);
  completion_.stopped =
      std::ranges::count(request_->stopTokens, draw.token) > 0 || completesStopString(draw.token, tokenBytes);
  return completion_.stopped || std::ssize(completion_.tokens) == request_->maxTokens;
}

void SampledRow::remember(int32_t token) {
  if (request_->filters.repetitionPenalty == 1) return;
  const auto place = std::ranges::lower_bound(seen_, token);
  if (place == seen_.end() || *place != token) seen_.insert(place, token);
}

bool SampledRow::completesStopString(int32_t token, const TokenBytes& tokenBytes) {
  const auto& [bytes, offsets] = tokenBytes;
  // The head is often wider than the tokenizer; such tokens add no text.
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
