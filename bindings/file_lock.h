#pragma once

#include <napi.h>

namespace cohort::bindings {

/// Adds `tryLock(descriptor)`: flock, which Node lacks. The system lets go of it however the process ends.
void exportFileLock(Napi::Env env, Napi::Object exports);

}  // namespace cohort::bindings
