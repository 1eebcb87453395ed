// A frozen base is only ever read, so the engines of one process that load the same files can share one copy.
#pragma once

#include "native/io/regions.h"

namespace cohort {

/// The base that a live engine has read from these same bytes for this device and type, or else what `read` gives.
std::shared_ptr<const Buckets> sharedBase(std::span<const Region> regions, const Placement& placement,
                                          const std::function<Buckets()>& read);

}  // namespace cohort
