// When an engine's thread did what. Unless a profile has been started, a phase costs one test of a pointer.
#pragma once

#include "native/torch.h"

namespace cohort {

struct TimedPhase {
  const char* name;
  /// In seconds. The ends count from 1970, so that hosts can be compared; `own` leaves out the phases inside this one.
  double start, end, own;
};

class Profile {
 public:
  /// Times the calling thread's phases from now on. On a GPU each then waits for its kernels to finish.
  void start(at::Device device);
  /// The phases that have ended since the last call.
  std::vector<TimedPhase> take();

 private:
  friend class Phase;

  at::Device device_ = at::kCPU;
  /// The date at which the steady clock began.
  double origin_ = 0;
  std::vector<TimedPhase> ended_;
};

/// Lasts as long as this object. None may begin while a CUDA graph is being recorded.
class Phase {
 public:
  explicit Phase(const char* name);
  ~Phase();
  Phase(const Phase&) = delete;
  Phase& operator=(const Phase&) = delete;

 private:
  const char* name_;
  Profile* profile_;
  Phase* outer_ = nullptr;
  double start_ = 0, inner_ = 0;
};

}  // namespace cohort
