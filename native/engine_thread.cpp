#include "native/engine_thread.h"

#include <ATen/core/grad_mode.h>

#include "native/memory/host_arena.h"
#include "native/memory/onednn_caches.h"
#include "native/profile.h"

namespace cohort {

void prepareComputeThreads(int threads) {
  installHostArena();
  at::init_num_threads();
  if (threads > 0) at::set_num_threads(threads);
  // Tiny probabilities and decayed Adam moments become denormal, which some processors multiply a hundred times slower.
  // Flushing is a per-thread setting, so the host program's threads are not affected.
  at::parallel_for(0, at::get_num_threads(), 1, [](int64_t, int64_t) { at::Context::setFlushDenormal(true); });
}

EngineThread::EngineThread(int threads, SamplerListener listener)
    : listener_(std::move(listener)),
      thread_(startWithSmallOneDnnCaches([threads] { prepareComputeThreads(threads); }, [this] { loop(); })) {}

void EngineThread::stop() {
  if (!thread_.joinable()) return;
  *interrupted_ = true;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void EngineThread::post(Job job) {
  const std::lock_guard lock(mutex_);
  jobs_.push_back(std::move(job));
  ++posted_;
  wake_.notify_one();
}

void EngineThread::abort(int64_t request) {
  const std::lock_guard lock(mutex_);
  aborts_.push_back({request, posted_});
  hasAbortsOrReplies_ = true;
  wake_.notify_one();
}

void EngineThread::reply(Reply reply) {
  const std::lock_guard lock(mutex_);
  replies_.push_back(std::move(reply));
  hasAbortsOrReplies_ = true;
  wake_.notify_one();
}

bool EngineThread::canRunJob() const {
  if (jobs_.empty()) return false;
  if (!engine_ || !engine_->sampling()) return true;
  const Effect effect = jobs_.front().effect;
  if (effect == Effect::FeedsSampler) return !engine_->shardsWeights();
  return effect == Effect::Other && !engine_->hasGroup();
}

void EngineThread::applyAbortsAndReplies() {
  hasAbortsOrReplies_ = false;
  std::unordered_set<int64_t> aborted;
  std::erase_if(aborts_, [&](const Abort& abort) {
    aborted.insert(abort.request);
    return abort.jobsBefore <= started_;
  });
  if (engine_ && !aborted.empty()) engine_->sampler().abort(aborted);
  for (const Reply& reply : std::exchange(replies_, {})) {
    if (engine_) withSampler([&] { engine_->sampler().reply(reply); });
  }
}

void EngineThread::runJob(std::unique_lock<std::mutex>& lock) {
  const Job job = std::move(jobs_.front());
  jobs_.pop_front();
  ++started_;
  lock.unlock();
  const Phase phase("engine, other");
  job.run(engine_);
}

void EngineThread::advanceSampler(std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  withSampler([&] {
    const Phase phase("engine, other");
    std::vector<Completion> finished = engine_->advanceSampler();
    if (!finished.empty()) listener_.finished(std::move(finished));
  });
}

void EngineThread::serveSampler() {
  if (engine_->hasGroup()) return;
  const Clock::time_point now = Clock::now(), until = now + (now - busySince_);
  for (;;) {
    std::unique_lock lock(mutex_);
    if (stopping_) break;
    applyAbortsAndReplies();
    if (!jobs_.empty() && jobs_.front().effect == Effect::FeedsSampler) {
      runJob(lock);
    } else if (canSample()) {
      advanceSampler(lock);
    } else {
      break;
    }
    if (Clock::now() > until) break;
  }
  busySince_ = Clock::now();
}

void EngineThread::loop() {
  const at::NoGradGuard noGrad;
  for (;;) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return stopping_ || hasAbortsOrReplies_ || canRunJob() || canSample(); });
    if (stopping_) break;
    applyAbortsAndReplies();
    if (canRunJob()) {
      const bool isLong = jobs_.front().effect != Effect::FeedsSampler;
      busySince_ = Clock::now();
      runJob(lock);
      // A series of jobs with one micro-batch each must not starve the sampler either.
      if (isLong && engine_) serveSampler();
    } else if (canSample()) {
      advanceSampler(lock);
    }
  }
  engine_.reset();
  trimHostArena();
}

void EngineThread::withSampler(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    engine_->abandonRollout();
    listener_.failed(std::current_exception());
  }
}

}  // namespace cohort
