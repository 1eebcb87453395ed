// The addon's link between ranks. cluster-types.ts declares it.
#pragma once

#include <napi.h>

#include <memory>

#include "native/distributed/group.h"

namespace cohort::bindings {

void defineCluster(Napi::Env env, Napi::Object exports);

/// The group behind a value from `tensorGroup`, or null for undefined.
std::shared_ptr<Group> groupFrom(const Napi::Value& value);

}  // namespace cohort::bindings
