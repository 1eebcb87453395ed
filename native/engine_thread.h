// The thread that owns an engine. It runs jobs in order, and between them advances the sampler a token at a time.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "native/engine.h"

namespace cohort {

/// Prepares the calling thread and its OpenMP pool for engine work. With 0 threads, libtorch chooses the number.
void prepareComputeThreads(int threads);

class EngineThread {
 public:
  /// A job that changes the weights waits for the sampler to drain, so that no completion mixes two weight versions.
  /// With a process group every job that may issue a collective waits, because all ranks must issue them in the same
  /// order. A job that only feeds the sampler may run in the middle of another job; see `serveSampler`.
  enum class Effect { ChangesWeights, FeedsSampler, Other };

  struct Job {
    /// Must not throw. The engine is null until a job creates it.
    std::function<void(std::unique_ptr<Engine>&)> run;
    Effect effect = Effect::Other;
  };

  /// Both are called on the engine's thread. After a failure every request has been dropped.
  struct SamplerListener {
    std::function<void(std::vector<Completion>)> finished;
    std::function<void(std::exception_ptr)> failed;
  };

  EngineThread(int threads, SamplerListener listener);
  ~EngineThread() { stop(); }

  /// Interrupts the running job and waits for it, drops the queued ones, and frees the engine.
  void stop();
  /// Once this is set, a job ends after its current micro-batch.
  const std::shared_ptr<std::atomic<bool>>& interrupted() const { return interrupted_; }

  void post(Job job);
  /// Unlike jobs, aborts and replies bypass a queued job that is waiting for the sampler to drain.
  void abort(int64_t request);
  void reply(Reply reply);
  /// A long job calls this between micro-batches. The sampler runs for up to as long as the job has just run. With a
  /// process group it does nothing.
  void serveSampler();

 private:
  using Clock = std::chrono::steady_clock;

  void loop();
  bool canRunJob() const;
  bool canSample() const { return engine_ && engine_->canAdvanceSampler(); }
  /// These three need `mutex_` held. The last two release it.
  void applyAbortsAndReplies();
  void runJob(std::unique_lock<std::mutex>& lock);
  void advanceSampler(std::unique_lock<std::mutex>& lock);
  /// If `work` throws, the whole rollout fails.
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
  /// Whether there are aborts or replies that have not been passed to the sampler.
  bool hasAbortsOrReplies_ = false;
  int64_t posted_ = 0, started_ = 0;
  bool stopping_ = false;
  std::shared_ptr<std::atomic<bool>> interrupted_ = std::make_shared<std::atomic<bool>>();
  /// Only the thread itself uses these two.
  std::unique_ptr<Engine> engine_;
  Clock::time_point busySince_;
  std::thread thread_;
};

}  // namespace cohort
