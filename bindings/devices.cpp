#include "bindings/exports.h"

#include <future>

#include "bindings/convert.h"
#include "native/device.h"
#include "native/kernels/self_check.h"
#include "native/memory/out_of_memory.h"

namespace cohort::bindings {
namespace {

Napi::Value toReport(Napi::Env env, const Devices& devices) {
  Napi::Object report = Napi::Object::New(env);
  report.Set("libtorch", devices.libtorch);
  report.Set("builtWithCuda", devices.builtWithCuda);
  report.Set("cudaKernels", devices.cudaKernels);
  report.Set("cpuKernels", devices.cpuKernels);
  report.Set("cpuHasBfloat16", devices.cpuHasBfloat16);
  report.Set("cpuPrefersBfloat16", devices.cpuPrefersBfloat16);
  report.Set("mps", devices.mps);
  report.Set("gpus", toObjects(env, devices.gpus, [&](Napi::Object object, const Gpu& gpu) {
               Napi::Array capability = Napi::Array::New(env);
               for (const int part : {gpu.major, gpu.minor}) capability.Set(capability.Length(), part);
               object.Set("name", gpu.name);
               object.Set("memory", static_cast<double>(gpu.memory));
               object.Set("capability", capability);
             }));
  return report;
}

Napi::Value toReport(Napi::Env env, const std::vector<KernelCheck>& checks) {
  return toObjects(env, checks, [](Napi::Object object, const KernelCheck& check) {
    object.Set("kernel", check.kernel);
    object.Set("passed", check.passed);
    object.Set("detail", check.detail);
  });
}

Napi::Value toReport(Napi::Env env, int64_t bytes) { return Napi::Number::New(env, static_cast<double>(bytes)); }

/// Settles a promise with what `work` returns. Deletes itself.
template <typename Result>
class AsyncQuery : public Napi::AsyncWorker {
 public:
  AsyncQuery(Napi::Env env, std::function<Result()> work) : AsyncWorker(env), work_(std::move(work)), deferred_(env) {}

  Napi::Value start() {
    Queue();
    return deferred_.Promise();
  }

 private:
  void Execute() override {
    // Uses a separate thread, so that Node's thread pool is left with no OpenMP threads and no current GPU.
    result_ = std::async(std::launch::async, work_);
    result_.wait();
  }

  void OnOK() override {
    try {
      deferred_.Resolve(toReport(Env(), result_.get()));
    } catch (...) {
      deferred_.Reject(toValue(Env(), std::current_exception()));
    }
  }

  std::function<Result()> work_;
  std::future<Result> result_;
  Napi::Promise::Deferred deferred_;
};

Napi::Value describe(const Napi::CallbackInfo& info) {
  return (new AsyncQuery<Devices>(info.Env(), describeDevices))->start();
}

Napi::Value freeMemory(const Napi::CallbackInfo& info) {
  const auto work = [name = Fields::toText(info[0], "device")] { return freeMemoryOf(useDevice(name)); };
  return (new AsyncQuery<int64_t>(info.Env(), work))->start();
}

Napi::Value check(const Napi::CallbackInfo& info) {
  if (!info[0].IsString() || !info[1].IsString()) {
    throw Napi::TypeError::New(info.Env(), "the device and the dtype must be strings");
  }
  const auto work = [name = info[0].ToString().Utf8Value(), type = info[1].ToString().Utf8Value()] {
    require(type == "float32" || type == "bfloat16", "the dtype must be float32 or bfloat16");
    const at::Device device = useDevice(name);
    const auto checks =
        checkKernels(*kernelsFor(device, /*unchecked=*/true), device, type == "float32" ? at::kFloat : at::kBFloat16);
    releaseCachedMemory(device);
    return checks;
  };
  return (new AsyncQuery<std::vector<KernelCheck>>(info.Env(), work))->start();
}

}  // namespace

void exportDevices(Napi::Env env, Napi::Object exports) {
  exports.Set("describeDevices", Napi::Function::New<describe>(env));
  exports.Set("freeMemory", Napi::Function::New<freeMemory>(env));
  exports.Set("checkKernels", Napi::Function::New<check>(env));
}

}  // namespace cohort::bindings
