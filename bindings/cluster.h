#pragma once
#include <napi.h>
#include "native/distributed/group.h"
namespace cohort::bindings {
inline std::shared_ptr<Group> groupFrom(const Napi::Value&) { return nullptr; }
}  // namespace cohort::bindings
