#pragma once

#include <napi.h>

namespace cohort::bindings {

/// Adds the functions that devices.ts declares.
void exportDevices(Napi::Env env, Napi::Object exports);

}  // namespace cohort::bindings
