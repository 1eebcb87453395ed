#include "native/engine_thread.h"

#include <ATen/core/grad_mode.h>

#include "native/memory/host_arena.h"
#include "native/profile.h"

namespace cohort {

void prepareComputeThreads(int threads) {
  installHostArena();
  at::init_num_threads();
  if (threads > 0) at::set_num_threads(threads);
  // Tiny probabilities and old moments become denormal, which some processors multiply a hundred times slower.
  // The setting is per thread, so the host's own threads keep theirs.
  at::parallel_for(0, at::get_num_threads(), 1, [](int64_t, int64_t) { at::Context::setFlushDenormal(true); });
}

EngineThread::EngineThread(int threads, SamplerListener listener)
    : listener_(std::move(listener)), thread_(&EngineThread::loop, this, threads) {}

EngineThread::~EngineThread() {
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
  isSteered_ = true;
  wake_.notify_one();
}

void EngineThread::reply(Reply reply) {
  const std::lock_guard lock(mutex_);
  replies_.push_back(std::move(reply));
  isSteered_ = true;
  wake_.notify_one();
}

void EngineThread::loop(int threads) {
  prepareComputeThreads(threads);
  const at::NoGradGuard noGrad;
  std::unique_ptr<Engine> engine;
  const auto canRunJob = [&] {
    return !jobs_.empty() && !(engine && engine->sampling() && (jobs_.front().changesWeights || engine->hasGroup()));
  };
  const auto canSample = [&] { return engine && engine->canAdvanceSampler(); };
  for (int64_t started = 0;;) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return stopping_ || isSteered_ || canRunJob() || canSample(); });
    if (stopping_) break;
    isSteered_ = false;
    std::unordered_set<int64_t> aborted;
    std::erase_if(aborts_, [&](const Abort& abort) {
      aborted.insert(abort.request);
      return abort.jobsBefore <= started;
    });
    if (engine && !aborted.empty()) engine->sampler().abort(aborted);
    for (const Reply& reply : std::exchange(replies_, {})) {
      if (engine) withSampler(*engine, [&] { engine->sampler().reply(reply); });
    }
    if (canRunJob()) {
      const Job job = std::move(jobs_.front());
      jobs_.pop_front();
      ++started;
      lock.unlock();
      const Phase phase("engine, other");
      job.run(engine);
    } else if (canSample()) {
      lock.unlock();
      withSampler(*engine, [&] {
        const Phase phase("engine, other");
        std::vector<Completion> finished = engine->advanceSampler();
        if (!finished.empty()) listener_.finished(std::move(finished));
      });
    }
  }
  engine.reset();
  trimHostArena();
}

void EngineThread::withSampler(Engine& engine, const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    engine.abandonRollout();
    listener_.failed(std::current_exception());
  }
}

}  // namespace cohort
