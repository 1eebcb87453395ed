// The addon's entry point and its Engine class. Each call copies its arguments, runs on the engine's thread, and
// settles a promise.
#include <sys/file.h>

#include <cerrno>

#include "bindings/convert.h"
#include "bindings/exit_guard.h"
#include "bindings/exports.h"
#include "native/device.h"
#include "native/engine_thread.h"
#include "native/memory/host_arena.h"

namespace cohort::bindings {
namespace {

using Effect = EngineThread::Effect;
using Callback = std::function<void(Napi::Env, Napi::Function)>;

void deliver(Napi::Env env, Napi::Function listener, void*, Callback* callback) {
  const std::unique_ptr<Callback> owned(callback);
  if (env == nullptr) return;
  try {
    (*callback)(env, listener);
  } catch (const Napi::Error&) {
    // A worker thread that is being terminated can no longer run JavaScript, so there is nowhere to report the error.
  }
}

/// Carries closures from the engine's thread to JavaScript's.
using CallbackQueue = Napi::TypedThreadSafeFunction<void, Callback, deliver>;

void send(const CallbackQueue& callbacks, Callback callback) {
  auto owned = std::make_unique<Callback>(std::move(callback));
  if (callbacks.NonBlockingCall(owned.get()) == napi_ok) owned.release();
}

class NativeEngine : public Napi::ObjectWrap<NativeEngine> {
 public:
  static Napi::Function define(Napi::Env env) {
    return DefineClass(env, "Engine",
                       {InstanceMethod<&NativeEngine::open>("open"),
                        InstanceMethod<&NativeEngine::reserve>("reserve"),
                        InstanceMethod<&NativeEngine::limits>("limits"),
                        InstanceMethod<&NativeEngine::broadcastWeights>("broadcastWeights"),
                        InstanceMethod<&NativeEngine::read>("read"),
                        InstanceMethod<&NativeEngine::write>("write"),
                        InstanceMethod<&NativeEngine::setTokenBytes>("setTokenBytes"),
                        InstanceMethod<&NativeEngine::submit>("submit"),
                        InstanceMethod<&NativeEngine::abort>("abort"),
                        InstanceMethod<&NativeEngine::interrupt>("interrupt"),
                        InstanceMethod<&NativeEngine::reply>("reply"),
                        InstanceMethod<&NativeEngine::initAdapter>("startAdapter"),
                        InstanceMethod<&NativeEngine::initValueHead>("startValueHead"),
                        InstanceMethod<&NativeEngine::divergences>("divergences"),
                        InstanceMethod<&NativeEngine::route>("route"),
                        InstanceMethod<&NativeEngine::discardGradient>("discardGradient"),
                        InstanceMethod<&NativeEngine::score>("score"),
                        InstanceMethod<&NativeEngine::forwardBackward>("forwardBackward"),
                        InstanceMethod<&NativeEngine::step>("step"),
                        InstanceMethod<&NativeEngine::mixReference>("mixReference"),
                        InstanceMethod<&NativeEngine::startProfile>("startProfile"),
                        InstanceMethod<&NativeEngine::takeProfile>("takeProfile"),
                        InstanceMethod<&NativeEngine::keepAlive>("keepAlive"),
                        InstanceMethod<&NativeEngine::unload>("unload"),
                        InstanceMethod<&NativeEngine::close>("close")});
  }

  explicit NativeEngine(const Napi::CallbackInfo& info) : ObjectWrap(info) {
    const int threads = Fields::toInteger(info[0], "threads");
    if (!info[1].IsFunction()) throw Napi::TypeError::New(info.Env(), "the listener must be a function");
    callbacks_ = CallbackQueue::New(info.Env(), info[1].As<Napi::Function>(), "cohort", 0, 1);
    callbacks_.Unref(info.Env());
    const auto notify = [callbacks = callbacks_](auto event) {
      send(callbacks,
           [event = std::move(event)](Napi::Env env, Napi::Function listener) { listener({toValue(env, event)}); });
    };
    thread_ = std::make_unique<EngineThread>(threads, EngineThread::SamplerListener{notify, notify});
    // Cleanup hooks run newest first, so this stops the thread before Node destroys the callback queue.
    napi_add_env_cleanup_hook(info.Env(), stopAtExit, this);
    ExitGuard::current().threads.insert(thread_.get());
  }

  ~NativeEngine() override { stop(); }

 private:
  static void stopAtExit(void* self) { static_cast<NativeEngine*>(self)->stop(); }

  void stop() {
    if (!thread_) return;
    ExitGuard::current().threads.erase(thread_.get());
    thread_.reset();
    napi_remove_env_cleanup_hook(Env(), stopAtExit, this);
    callbacks_.Release();
  }

  EngineThread& thread() {
    if (!thread_) throw Napi::Error::New(Env(), "the engine is closed");
    return *thread_;
  }

  /// Runs `work(std::unique_ptr<Engine>&)` on the engine's thread, and promises its result.
  template <typename Work>
  Napi::Value post(Effect effect, Work work) {
    EngineThread& worker = thread();
    const auto deferred = Napi::Promise::Deferred::New(Env());
    const auto run = [callbacks = callbacks_, deferred,
                      work = std::move(work)](std::unique_ptr<Engine>& engine) mutable {
      try {
        send(callbacks, [deferred, result = work(engine)](Napi::Env env, Napi::Function) {
          deferred.Resolve(toValue(env, result));
        });
      } catch (...) {
        send(callbacks, [deferred, error = std::current_exception()](Napi::Env env, Napi::Function) {
          deferred.Reject(toValue(env, error));
        });
      }
    };
    worker.post({run, effect});
    return deferred.Promise();
  }

  /// The same for `work(Engine&)`, which may return nothing.
  template <typename Work>
  Napi::Value call(Work work, Effect effect = Effect::Other) {
    return post(effect, [work = std::move(work)](std::unique_ptr<Engine>& engine) mutable {
      require(engine != nullptr, "the engine is not open");
      if constexpr (std::is_void_v<decltype(work(*engine))>) {
        work(*engine);
        return std::monostate();
      } else {
        return work(*engine);
      }
    });
  }

  Napi::Value open(const Napi::CallbackInfo& info) {
    const Fields placement(info[2]);
    EngineOptions options = readEngineOptions(Fields(info[1]), placement);
    options.microBatch.interrupted = thread().interrupted();
    options.microBatch.betweenMicroBatches = [worker = &thread()] { worker->serveSampler(); };
    options.placement.group = groupFrom(info[3]);
    return post(Effect::ChangesWeights,
                [spec = readModelSpec(Fields(info[0])), options, device = placement.text("device"),
                 tf32 = placement.flag("tf32")](std::unique_ptr<Engine>& engine) mutable {
                  options.placement.device = useDevice(device);
                  // libtorch has this setting only for the whole process.
                  if (options.placement.device.is_cuda()) at::globalContext().setAllowTF32CuBLAS(tf32);
                  engine = std::make_unique<Engine>(spec, options);
                  return engine->kernels().describe();
                });
  }

  Napi::Value reserve(const Napi::CallbackInfo&) {
    return call([](Engine& engine) { return engine.reserve(); });
  }

  Napi::Value limits(const Napi::CallbackInfo&) {
    return call([](Engine& engine) { return engine.limits(); });
  }

  Napi::Value broadcastWeights(const Napi::CallbackInfo& info) {
    const auto send = [world = groupFrom(info[0])](Engine& engine) {
      require(world != nullptr, "a broadcast needs a process group");
      engine.broadcastWeights(*world);
    };
    return call(send, Effect::ChangesWeights);
  }

  Napi::Value read(const Napi::CallbackInfo& info) {
    const Fields fields(info[0]);
    return call([part = readPart(fields),
                 regions = fields.list("regions", readRegion)](Engine& engine) { engine.read(part, regions); },
                Effect::ChangesWeights);
  }

  Napi::Value initAdapter(const Napi::CallbackInfo& info) {
    return call([seed = Fields(info[0]).integer("seed")](Engine& engine) { engine.initAdapter(seed); },
                Effect::ChangesWeights);
  }

  Napi::Value initValueHead(const Napi::CallbackInfo& info) {
    return call([seed = Fields(info[0]).integer("seed")](Engine& engine) { engine.initValueHead(seed); },
                Effect::ChangesWeights);
  }

  Napi::Value write(const Napi::CallbackInfo& info) {
    const Fields fields(info[0]);
    return call([part = readPart(fields), regions = fields.list("regions", readRegion)](Engine& engine) {
      engine.write(part, regions);
    });
  }

  Napi::Value setTokenBytes(const Napi::CallbackInfo& info) {
    const Fields fields(info[0]);
    return call([table = TokenBytes{fields.array<uint8_t>("bytes"), fields.array<int32_t>("offsets")}](
                    Engine& engine) mutable { engine.sampler().setTokenBytes(std::move(table)); },
                Effect::FeedsSampler);
  }

  Napi::Value submit(const Napi::CallbackInfo& info) {
    return call([requests = Fields(info[0]).list("requests", readSampleRequest)](
                    Engine& engine) mutable { engine.submit(std::move(requests)); },
                Effect::FeedsSampler);
  }

  void abort(const Napi::CallbackInfo& info) { thread().abort(Fields::toInteger(info[0], "request")); }

  void reply(const Napi::CallbackInfo& info) { thread().reply(readReply(Fields(info[0]))); }

  void interrupt(const Napi::CallbackInfo&) { *thread().interrupted() = true; }

  Napi::Value score(const Napi::CallbackInfo& info) {
    const Fields options(info[1]);
    return call([batch = readBatch(Fields(info[0])), temperature = options.number("temperature"),
                 byReference = options.flag("reference")](Engine& engine) {
      return engine.score(batch, temperature, byReference);
    });
  }

  Napi::Value divergences(const Napi::CallbackInfo& info) {
    return call([batch = readBatch(Fields(info[0])), temperature = Fields(info[1]).number("temperature")](
                    Engine& engine) { return engine.divergences(batch, temperature); });
  }

  Napi::Value route(const Napi::CallbackInfo& info) {
    return call([batch = readBatch(Fields(info[0]))](Engine& engine) { return engine.route(batch); });
  }

  Napi::Value discardGradient(const Napi::CallbackInfo&) {
    return call([](Engine& engine) { engine.discardGradient(); });
  }

  Napi::Value forwardBackward(const Napi::CallbackInfo& info) {
    const Fields batch(info[0]), loss(info[1]);
    return call([batch = readBatch(batch), targets = readLossTargets(batch), settings = readLossSettings(loss),
                 temperature = loss.number("temperature")](Engine& engine) {
      return engine.forwardBackward(batch, targets, settings, temperature);
    });
  }

  Napi::Value step(const Napi::CallbackInfo& info) {
    return call([settings = readStepSettings(Fields(info[0]))](Engine& engine) { return engine.step(settings); },
                Effect::ChangesWeights);
  }

  Napi::Value mixReference(const Napi::CallbackInfo& info) {
    return call([share = Fields(info[0]).number("share")](Engine& engine) { engine.mixReference(share); });
  }

  Napi::Value startProfile(const Napi::CallbackInfo&) {
    return call([this](Engine& engine) { profile_.start(engine.device()); });
  }

  /// Runs on the engine's thread, so that earlier calls have ended their phases.
  Napi::Value takeProfile(const Napi::CallbackInfo&) {
    return call([this](Engine&) { return profile_.take(); });
  }

  void keepAlive(const Napi::CallbackInfo& info) {
    if (!thread_) return;
    info[0].ToBoolean() ? callbacks_.Ref(Env()) : callbacks_.Unref(Env());
  }

  /// Frees the model on its own thread, so that `close` afterwards does not hold up the event loop.
  Napi::Value unload(const Napi::CallbackInfo&) {
    return post(Effect::Other, [](std::unique_ptr<Engine>& engine) {
      engine.reset();
      trimHostArenaAndMalloc();
      return std::monostate();
    });
  }

  void close(const Napi::CallbackInfo&) { stop(); }

  CallbackQueue callbacks_;
  Profile profile_;
  std::unique_ptr<EngineThread> thread_;
};

/// Exposes flock, which Node lacks. The operating system releases the lock however the process ends.
Napi::Value tryLock(const Napi::CallbackInfo& info) {
  const int descriptor = Fields::toInteger(info[0], "descriptor");
  if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) return Napi::String::New(info.Env(), "locked");
  return Napi::String::New(info.Env(), errno == EWOULDBLOCK || errno == EINTR ? "busy" : "unsupported");
}

Napi::Object initialize(Napi::Env env, Napi::Object exports) {
  exports.Set("Engine", NativeEngine::define(env));
  exportDevices(env, exports);
  exportModel(env, exports);
  exports.Set("tryLock", Napi::Function::New<tryLock>(env));
  exportDistributed(env, exports);
  return exports;
}

}  // namespace

NODE_API_MODULE(cohort, initialize)

}  // namespace cohort::bindings
