#include "native/sampler/route_log.h"

namespace cohort {

uint8_t* RouteLog::addressOf(int64_t slot) {
  const int64_t size = shape_.bytesPerToken();
  bytes_.resize(std::max(std::ssize(bytes_), (slot / pageSize_ + 1) * pageSize_ * size));
  return bytes_.data() + slot * size;
}

int64_t RouteLog::beginStep(const BlockTable& from, const BlockTable& to) {
  // The copies need only the step before. If this one is scheduled ahead, that step's rows already have the new pages.
  if (shape_.layers > 0 && !from.empty()) {
    queued_.emplace_back(step_, [this, from, to] {
      // A page may be both read and written.
      const RouteBytes pages = read(from, {0, std::ssize(from) * pageSize_});
      const int64_t size = pageSize_ * shape_.bytesPerToken();
      for (size_t i = 0; i < to.size(); ++i) std::copy_n(pages.begin() + i * size, size, addressOf(to[i] * pageSize_));
    });
  }
  return ++step_;
}

void RouteLog::record(std::vector<int64_t> slots, const Tensor& routes) {
  if (!routes.defined()) return;
  queued_.emplace_back(step_, [this, slots = std::move(slots), wait = startReading<int32_t>(routes)] {
    const std::vector<int32_t> chosen = wait();
    for (size_t token = 0; token < slots.size(); ++token) encodeRoutes(chosen, token, shape_, addressOf(slots[token]));
  });
}

void RouteLog::settle(int64_t step) {
  for (; !queued_.empty() && queued_.front().first <= step; queued_.pop_front()) queued_.front().second();
}

RouteBytes RouteLog::read(const BlockTable& pages, Span tokens) const {
  const int64_t size = shape_.bytesPerToken();
  RouteBytes routes;
  for (int64_t i = tokens.start; i < tokens.end(); ++i) {
    const auto first = bytes_.begin() + (pages[i / pageSize_] * pageSize_ + i % pageSize_) * size;
    routes.insert(routes.end(), first, first + size);
  }
  return routes;
}

}  // namespace cohort
