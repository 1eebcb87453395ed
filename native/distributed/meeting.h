// Where the ranks of a run find each other, and how long they wait.
#pragma once

#include <algorithm>
#include <chrono>
#include <string>
#include <vector>

namespace cohort {

struct Meeting {
  int rank = 0;
  int size = 1;
  std::string storeAddress;
  int storePort = 0;
  /// A socket bound to the store's port, on the one rank that serves the store.
  int listener = -1;
  /// Gloo listens on these interfaces or, with none, on `ownAddress`.
  std::vector<std::string> interfaces;
  std::string ownAddress;
  /// Seconds that a live rank may keep the others waiting.
  double timeout = 1800;

  /// Seconds without a pulse after which a rank counts as dead.
  double silenceLimit() const { return std::clamp(timeout, 3.0, 15.0); }
  double joinLimit() const { return std::max(timeout, 15.0); }
  /// Later than our own limits, since libtorch cannot say which rank is at fault. Huge values overflow its clocks.
  std::chrono::milliseconds libtorchTimeout() const {
    return std::chrono::seconds(static_cast<int64_t>(std::min(joinLimit(), 1e6)) + 30);
  }
};

/// A listening socket on a numeric address. Left to itself, libtorch's store would listen on every interface.
int listenOn(const std::string& address, int port);

}  // namespace cohort
