// The thread that owns an engine. It runs jobs in order, and between them advances the sampler a token at a time.
#pragma once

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
  struct Job {
    /// Must not throw. The engine is null until a job makes it.
    std::function<void(std::unique_ptr<Engine>&)> run;
    /// Waits for the sampler to drain, so that no completion comes from two sets of weights. In a group every job
    /// waits, because all ranks must reach their collectives in one order.
    bool changesWeights = false;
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

 private:
  void loop(int threads);
  /// A failure of `work` is the whole rollout's.
  void withSampler(Engine& engine, const std::function<void()>& work);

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
  int64_t posted_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace cohort
