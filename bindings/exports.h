// What devices.cpp, distributed.cpp and model.cpp provide to addon.cpp.
#pragma once

#include <napi.h>

#include <memory>

#include "native/distributed/process_group.h"

namespace cohort::bindings {

/// Adds the class and functions that distributed.ts declares.
void exportDistributed(Napi::Env env, Napi::Object exports);

/// Unwraps a process group handle from JavaScript; null for undefined.
std::shared_ptr<ProcessGroup> groupFrom(const Napi::Value& value);

/// Adds the functions that devices.ts declares.
void exportDevices(Napi::Env env, Napi::Object exports);

/// Adds the function that model.ts declares.
void exportModel(Napi::Env env, Napi::Object exports);

}  // namespace cohort::bindings
