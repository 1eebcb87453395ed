#include "native/kernels/cpu/parallel.h"

#include <ctime>

#include "native/kernels/cpu/thread_governor.h"

namespace cohort::cpu {
namespace {

int64_t nanoseconds(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
}

double now() { return 1e-9 * nanoseconds(CLOCK_MONOTONIC); }

}  // namespace

void forEachRange(int64_t count, int64_t grain, c10::function_ref<void(Span)> body) {
  thread_local ThreadGovernor governor;
  const int64_t threads =
      count < 2 * grain || at::in_parallel_region() ? 1 : std::min<int64_t>(at::get_num_threads(), count / grain);
  const double start = threads > 1 ? now() : 0;
  if (threads == 1 || !governor.allowsThreads(start)) return body({0, count});

  const bool isTimed = governor.timesNextRegion();
  std::atomic<int64_t> cpuTime = 0;
  at::parallel_for(0, threads, 1, [&](int64_t first, int64_t end) {
    const int64_t before = isTimed ? nanoseconds(CLOCK_THREAD_CPUTIME_ID) : 0, from = count * first / threads;
    body({from, count * end / threads - from});
    if (isTimed) cpuTime += nanoseconds(CLOCK_THREAD_CPUTIME_ID) - before;
  });
  if (!isTimed) return;
  const double finish = now();
  governor.record(finish, finish - start, 1e-9 * cpuTime);
}

}  // namespace cohort::cpu
