#include "bindings/file_lock.h"

#include <sys/file.h>

#include <cerrno>

#include "bindings/fields.h"

namespace cohort::bindings {
namespace {

Napi::Value tryLock(const Napi::CallbackInfo& info) {
  const int descriptor = Fields::toInteger(info[0], "descriptor");
  if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) return Napi::String::New(info.Env(), "locked");
  return Napi::String::New(info.Env(), errno == EWOULDBLOCK || errno == EINTR ? "busy" : "unsupported");
}

}  // namespace

void exportFileLock(Napi::Env env, Napi::Object exports) { exports.Set("tryLock", Napi::Function::New<tryLock>(env)); }

}  // namespace cohort::bindings
