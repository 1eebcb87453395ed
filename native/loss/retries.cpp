#include "native/loss/retries.h"

#include <c10/util/ScopeExit.h>

#include "native/memory/host_arena.h"
#include "native/model/lockstep.h"

namespace cohort {
namespace {

constexpr int64_t kSmallestHeadSlice = 16;
/// Recomputation costs a third more work, and a smaller pass next to nothing.
constexpr int64_t kFailuresBeforeRecomputing = 3;

bool fits(int64_t hostBytes, const std::function<void()>& work) {
  try {
    const HostArenaLimit limit(hostBytes);
    work();
    return true;
  } catch (const c10::OutOfMemoryError&) {
    return false;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

}  // namespace

Retries::Retries(PassLimits& limits, ReplayGroup* group, at::Device device)
    : limits_(limits), first_(limits), group_(group), device_(device) {}

bool Retries::attempt(const Batch& batch, const std::function<void(const Batch&)>& work,
                      const std::function<void()>& release) {
  int64_t failedTokens = 0;
  {
    if (group_) group_->record();
    const auto stopRecording = c10::make_scope_exit([&] {
      if (group_) group_->stop();
    });
    if (!fits(limits_.hostBytes, [&] { work(batch); })) {
      failedTokens = std::clamp<int64_t>(std::ssize(batch.promptTokens) + std::ssize(batch.tokens), 1, limits_.tokens);
      release();
      if (group_) {
        group_->replay();
        work({.promptTokens = {}, .promptOffsets = {0}, .tokens = {}, .offsets = {0}, .promptOfRow = {}, .mask = {}});
      }
    }
  }
  if (group_) failedTokens = largestOverRanks(*group_, failedTokens, device_);
  if (failedTokens == 0) return true;
  release();
  shrink(failedTokens);
  return false;
}

void Retries::shrink(int64_t failedTokens) {
  if (failedTokens == 1 && limits_.recompute && limits_.headSlice <= kSmallestHeadSlice) {
    limits_ = first_;
    C10_THROW_ERROR(OutOfMemoryError,
                    "out of memory, even with one row in a pass and with recomputation. Use shorter rows, LoRA, more "
                    "processes, or a device with more memory free");
  }
  limits_.tokens = std::max<int64_t>(1, failedTokens / 2);
  limits_.headSlice = std::min(limits_.headSlice, std::max(kSmallestHeadSlice, limits_.headSlice / 2));
  limits_.recompute |= ++failures_ >= kFailuresBeforeRecomputing;
  limits_.hasShrunk = true;
}

}  // namespace cohort
