// Decides whether parallel regions are worth running.
//
// A region ends when its last thread does. If another program shares a core, every thread waits out that program's time
// slices, and one thread alone is faster.
#pragma once

#include <algorithm>

namespace cohort::cpu {

/// All times are in seconds.
class ThreadGovernor {
 public:
  bool allowsThreads(double now) const { return now >= pausedUntil_; }

  /// Reading a thread's CPU time is a system call, so while threads are doing well only some regions are timed.
  bool timesNextRegion() { return ++regions_ % kTimedEvery == 0 || saved_ < kMostCredit / 2; }

  /// Records a region that ended at `now` after `elapsed`, in which the threads' work took `cpuTime` in all.
  void record(double now, double elapsed, double cpuTime) {
    saved_ = std::min(saved_ + cpuTime - kLeastSpeedup * elapsed, kMostCredit);
    if (saved_ == kMostCredit) pause_ = kShortestPause;
    if (saved_ > -kMostCredit / 2) return;
    pausedUntil_ = now + pause_;
    pause_ = std::min(2 * pause_, kLongestPause);
    saved_ = 0;
  }

 private:
  /// Threads share the memory's bandwidth, so one alone would need less than their total time.
  static constexpr double kLeastSpeedup = 1.25;
  static constexpr double kMostCredit = 0.004, kShortestPause = 0.05, kLongestPause = 1.6;
  static constexpr unsigned kTimedEvery = 7;

  unsigned regions_ = 0;
  double saved_ = 0, pause_ = kShortestPause, pausedUntil_ = 0;
};

}  // namespace cohort::cpu
