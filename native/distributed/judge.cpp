#include "native/distributed/judge.h"

#include <c10/util/StringUtil.h>

namespace cohort {
namespace {

/// A broken connection has already shown that somebody is gone, so a short silence is enough to say who.
constexpr double kSilenceOnceCutOff = 3;

/// The newest group in which some rank has started a collective that `pulse` has not, or -1.
int groupBehindIn(const Pulse& pulse, const std::vector<int64_t>& furthest) {
  for (int group = static_cast<int>(pulse.started.size()) - 1; group >= 0; --group) {
    if (pulse.started[group] >= 0 && pulse.started[group] < furthest[group]) return group;
  }
  return -1;
}

}  // namespace

Fault silentFault(int rank, double seconds) {
  return {rank, "", c10::str("no sign of life for ", seconds, " s; it died, was suspended or lost the network")};
}

Fault absentFault(int rank, double seconds) {
  return {rank, "", c10::str("did not join the run within ", seconds, " s")};
}

std::optional<Fault> Judge::review(const std::vector<Pulse>& pulses, double seconds, bool selfCutOff) {
  records_.resize(pulses.size());
  const bool cutOff = selfCutOff || std::ranges::any_of(pulses, &Pulse::cutOff);
  const double silenceLimit = cutOff ? kSilenceOnceCutOff : meeting_.silenceLimit();
  std::vector<int64_t> furthest;
  for (const Pulse& pulse : pulses) {
    furthest.resize(std::max(furthest.size(), pulse.started.size()));
    std::ranges::transform(pulse.started, furthest, furthest.begin(), std::ranges::max);
  }

  bool overdue = false;
  int laggard = 0, laggardGroup = -1;
  for (int rank = 0; rank < std::ssize(pulses); ++rank) {
    const Pulse& pulse = pulses[rank];
    Record& record = records_[rank];
    const int group = groupBehindIn(pulse, furthest);
    const bool moved = pulse.progress != record.last.progress || pulse.started != record.last.started;
    record.silent = pulse.beats == record.last.beats ? record.silent + seconds : 0;
    record.late = group >= 0 && !moved ? record.late + seconds : 0;
    record.last = pulse;
    if (pulse.beats == 0 && record.silent > meeting_.joinLimit()) return absentFault(rank, meeting_.joinLimit());
    if (pulse.beats > 0 && record.silent > silenceLimit) return silentFault(rank, silenceLimit);
    overdue |= record.late > meeting_.timeout;
    // A rank that is late with a message may only be waiting for tensors from the one that hangs.
    if (group > laggardGroup || (group == laggardGroup && record.late > records_[laggard].late)) {
      laggard = rank;
      laggardGroup = group;
    }
  }
  if (!overdue) return std::nullopt;
  return Fault{laggard, "RUN_FAILED",
               c10::str("kept the other ranks waiting for more than ", meeting_.timeout,
                        " s; if it was only slow, raise --ddp-timeout")};
}

}  // namespace cohort
