// The thread that owns an engine. It runs jobs in order, and between them advances the sampler a token at a time.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "native/engine.h"

namespace cohort {

/// Readies the calling thread and its team for engine work. 0 threads leaves libtorch's choice.
void prepareComputeThreads(int threads);

class EngineThread {
 public:
  /// A job that changes the weights waits for the sampler to drain, so that no completion comes from two sets of
  /// them. In a group every job waits, because all ranks must reach their collectives in one order. One that only feeds
  /// the sampler may run within another; see `serveSampler`.
  enum class Effect { ChangesWeights, FeedsSampler, Other };

  struct Job {
    /// Must not throw. The engine is null until a job makes it.
    std::function<void(std::unique_ptr<Engine>&)> run;
    Effect effect = Effect::Other;
  };

  /// Both are called on the engine's thread. After a failure every request has been dropped.
  struct SamplerListener {
    std::function<void(std::vector<Completion>)> finished;
    std::function<void(std::exception_ptr)> failed;
  };

  EngineThread(int threads, SamplerListener listener);
  /// Waits for the job in hand, drops the rest, and frees the engine.
  ~EngineThread();

  void post(Job job);
  /// Unlike jobs, these two overtake one that is waiting for the sampler.
  void abort(int64_t request);
  void reply(Reply reply);
  /// For a long job to call between its passes. The sampler gets up to as much time as the job has just had.
  /// In a group it gets none.
  void serveSampler();

 private:
  using Clock = std::chrono::steady_clock;

  void loop(int threads);
  bool canRunJob() const;
  bool canSample() const { return engine_ && engine_->canAdvanceSampler(); }
  /// These need `lock`. The last two let go of it.
  void steer();
  void runJob(std::unique_lock<std::mutex>& lock);
  void advanceSampler(std::unique_lock<std::mutex>& lock);
  /// A failure of `work` is the whole rollout's.
  void withSampler(const std::function<void()>& work);

  SamplerListener listener_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Job> jobs_;
  /// Each stays until the jobs that were posted before it have run, since one of them may submit the request.
  struct Abort {
    int64_t request, jobsBefore;
  };
  std::vector<Abort> aborts_;
  std::vector<Reply> replies_;
  /// Whether there are aborts or replies that the sampler has not seen.
  bool isSteered_ = false;
  int64_t posted_ = 0, started_ = 0;
  bool stopping_ = false;
  /// Only the thread itself uses these two.
  std::unique_ptr<Engine> engine_;
  Clock::time_point busySince_;
  std::thread thread_;
};

}  // namespace cohort
