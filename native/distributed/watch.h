// Keeps a rank in touch with the others through the store, on threads that no computation or collective holds up.
// Rank 0 judges everyone's pulse, the others judge rank 0's, and the first fault to reach the store ends the run.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

#include "native/distributed/judge.h"

namespace c10d {
class Store;
}

namespace cohort {

struct Ending {
  std::optional<Fault> fault;
  /// Whether rank 0 knows of the fault, and so will show it.
  bool heard = true;
};

class Watch {
 public:
  /// `onEnd` is called once, on a thread of the watch, when this process may exit without confusing the others.
  Watch(Meeting meeting, std::function<void(Ending)> onEnd);
  ~Watch();

  /// Waits for rank 0, and connects to the keys of this run.
  c10::intrusive_ptr<c10d::Store> connect();

  void addGroup(bool isMember);
  void countCollective(size_t group);
  void countProgress();
  /// A collective has failed. That is taken for the cause only if no better one turns up.
  void cutOff(const std::string& reason);
  /// For collectives that fail after they have returned, as those on a GPU do. `hasFailed` is asked at every pulse.
  void probe(std::function<bool()> hasFailed, std::string reason);
  /// Ends the run for every rank.
  void report(std::string code, std::string cause);
  /// For when all ranks have made their last call.
  void leave();

 private:
  void talk();
  std::string awaitWelcome(c10d::Store& lobby);
  std::optional<Fault> exchangePulses(c10d::Store& lobby, c10d::Store& run);
  void part(c10d::Store& lobby, c10d::Store& run, const std::optional<Fault>& fault);
  std::vector<Pulse> readPulses(c10d::Store& lobby, c10d::Store& run);
  /// Ends the watch when `talk` is stuck, as it is when the store's process is suspended.
  void keepTime();
  /// Waits for `seconds` or until the watch ends, and returns the time that has passed while this process ran.
  double pause(double seconds);
  void end(Ending ending);

  const Meeting meeting_;
  const std::function<void(Ending)> onEnd_;
  std::string runName_;
  std::promise<void> welcome_;
  const std::shared_future<void> welcomed_ = welcome_.get_future();

  std::mutex mutex_;
  std::condition_variable wake_;
  Pulse pulse_;
  std::string cutOffReason_;
  std::vector<std::pair<std::function<bool()>, std::string>> probes_;
  std::optional<Fault> ownFault_;
  bool leaving_ = false;
  /// What to end with if the parting is cut short.
  std::optional<Ending> parting_;
  std::optional<Ending> ending_;
  double sinceStoreAnswered_ = 0;
  std::thread talker_, timekeeper_;
};

}  // namespace cohort
