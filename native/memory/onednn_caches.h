// Bounds what oneDNN keeps for each shape of GEMM. Packed passes rarely repeat a shape, and by default it keeps 1,024
// of them, in two caches, at about 0.7 MiB each.
#pragma once

#include <functional>
#include <thread>

namespace cohort {

/// Starts a thread that runs `prepare` and then `work`, and whose GEMMs keep few shapes.
///
/// libtorch exports no way to size the caches: each reads an environment variable at its first use, one of them in
/// every thread. So the variables are set only until the new thread has used both, and the host program and its
/// children never see them. A variable that the user has set is respected.
std::thread startWithSmallOneDnnCaches(std::function<void()> prepare, std::function<void()> work);

}  // namespace cohort
