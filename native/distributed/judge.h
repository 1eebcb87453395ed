// Decides from the ranks' pulses which of them, if any, is at fault. It has no clock and no connection.
#pragma once

#include <optional>

#include "native/distributed/meeting.h"

namespace cohort {

struct Fault {
  int rank = 0;
  /// The kind of error, such as BAD_DATA; empty when the rank is gone.
  std::string code;
  std::string cause;
};

/// What a rank tells of itself, several times a second.
struct Pulse {
  /// 0 until the rank has joined.
  int64_t beats = 0;
  /// Whether one of its collectives has failed, as they do when a peer is gone.
  bool cutOff = false;
  /// Counts work that may rightly take longer than the timeout.
  int64_t progress = 0;
  /// For each group, how many collectives the rank has started; -1 where it is no member.
  std::vector<int64_t> started;
};

Fault silentFault(int rank, double seconds);
Fault absentFault(int rank, double seconds);

class Judge {
 public:
  explicit Judge(Meeting meeting) : meeting_(std::move(meeting)) {}

  /// Takes the pulses of the first few ranks, `seconds` after the last call.
  std::optional<Fault> review(const std::vector<Pulse>& pulses, double seconds, bool selfCutOff);

 private:
  struct Record {
    Pulse last;
    double silent = 0;
    double late = 0;
  };

  Meeting meeting_;
  std::vector<Record> records_;
};

}  // namespace cohort
