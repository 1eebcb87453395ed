#include "native/distributed/watch.h"

#include <random>
#include <sstream>

#include "native/distributed/backends.h"

namespace cohort {
namespace {

// In seconds.
constexpr double kBeat = 0.25, kQuickBeat = 0.02;
/// How long rank 0 keeps the store up for ranks that have not yet learnt that the run is over.
constexpr double kParting = 5;
/// How long a failed collective waits for a better explanation.
constexpr double kCutOffPatience = 6;
/// How long a rank that fails at its start waits for rank 0, to tell it.
constexpr double kReportPatience = 15;

const std::string kFaultKey = "fault", kPartedKey = "parted", kClosedKey = "closed";

std::string helloKey(int rank) { return c10::str("hello/", rank); }
std::string welcomeKey(const std::string& hello) { return "welcome/" + hello; }
std::string pulseKey(int rank) { return c10::str("pulse/", rank); }

std::string uniqueName() {
  std::random_device random;
  return c10::str(random(), "-", random());
}

std::string encode(const Pulse& pulse) {
  return c10::str(pulse.beats, " ", pulse.cutOff, " ", pulse.progress, " ", c10::Join(" ", pulse.started));
}

Pulse decodePulse(const std::vector<uint8_t>& bytes) {
  std::istringstream text(std::string(bytes.begin(), bytes.end()));
  Pulse pulse;
  text >> pulse.beats >> pulse.cutOff >> pulse.progress;
  for (int64_t count; text >> count;) pulse.started.push_back(count);
  return pulse;
}

std::string encode(const Fault& fault) { return c10::str(fault.rank, "\n", fault.code, "\n", fault.cause); }

Fault decodeFault(const std::string& text) {
  const size_t code = text.find('\n') + 1, cause = text.find('\n', code) + 1;
  return {std::stoi(text), text.substr(code, cause - code - 1), text.substr(cause)};
}

}  // namespace

Watch::Watch(Meeting meeting, std::function<void(Ending)> onEnd)
    : meeting_(std::move(meeting)),
      onEnd_(std::move(onEnd)),
      talker_(&Watch::talk, this),
      timekeeper_(&Watch::keepTime, this) {}

Watch::~Watch() {
  end({});
  talker_.join();
  timekeeper_.join();
}

StorePointer Watch::connect() {
  welcomed_.get();
  // A connection serves one request at a time, and the pulse must not queue behind a long wait.
  Meeting asClient = meeting_;
  asClient.listener = -1;
  return within(runName_, openStore(asClient));
}

void Watch::addGroup(bool isMember) {
  const std::lock_guard lock(mutex_);
  pulse_.started.push_back(isMember ? 0 : -1);
}

void Watch::countCollective(size_t group) {
  const std::lock_guard lock(mutex_);
  ++pulse_.started.at(group);
}

void Watch::countProgress() {
  const std::lock_guard lock(mutex_);
  ++pulse_.progress;
}

void Watch::cutOff(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(pulse_.cutOff, true)) cutOffReason_ = reason.substr(0, reason.find('\n'));
}

void Watch::probe(std::function<bool()> hasFailed, std::string reason) {
  const std::lock_guard lock(mutex_);
  probes_.emplace_back(std::move(hasFailed), std::move(reason));
}

void Watch::report(std::string code, std::string cause) {
  const std::lock_guard lock(mutex_);
  // After a failed collective, an error is only its echo.
  if (!ownFault_ && !pulse_.cutOff) ownFault_ = {meeting_.rank, std::move(code), std::move(cause)};
  wake_.notify_all();
}

void Watch::leave() {
  const std::lock_guard lock(mutex_);
  leaving_ = true;
  wake_.notify_all();
}

void Watch::talk() {
  bool isWelcome = false;
  try {
    const StorePointer store = openStore(meeting_), lobby = within("cohort", store);
    runName_ = meeting_.rank == 0 ? uniqueName() : awaitWelcome(*lobby);
    const StorePointer run = within(runName_, store);
    if (meeting_.rank == 0) {
      for (int rank = 0; rank < meeting_.size; ++rank) run->set(pulseKey(rank), encode(Pulse()));
    }
    isWelcome = true;
    welcome_.set_value();
    part(*lobby, *run, exchangePulses(*lobby, *run));
  } catch (const std::exception&) {
    if (!isWelcome) welcome_.set_exception(std::current_exception());
    std::unique_lock lock(mutex_);
    const Fault lost{0, "",
                     c10::str("its store at ", meeting_.storeAddress, " port ", meeting_.storePort,
                              " is gone; it died, or its launcher or host did")};
    const Ending ending = parting_.value_or(Ending{ownFault_.value_or(lost), false});
    lock.unlock();
    end(ending);
  }
}

// torchrun's store outlives a restart, and its count of restarts can differ between hosts.
// So rank 0 names each run, and tells a rank the name under a key that no earlier process can have used.
std::string Watch::awaitWelcome(c10d::Store& lobby) {
  const std::string hello = uniqueName();
  lobby.set(helloKey(meeting_.rank), hello);
  while (!lobby.check({welcomeKey(hello)})) pause(kQuickBeat);
  return lobby.get_to_str(welcomeKey(hello));
}

std::vector<Pulse> Watch::readPulses(c10d::Store& lobby, c10d::Store& run) {
  std::vector<std::string> keys;
  for (int rank = 0; rank < (meeting_.rank == 0 ? meeting_.size : 1); ++rank) keys.push_back(pulseKey(rank));
  std::vector<Pulse> pulses;
  std::ranges::transform(run.multiGet(keys), std::back_inserter(pulses), decodePulse);
  for (int rank = 1; rank < std::ssize(pulses); ++rank) {
    if (pulses[rank].beats == 0 && lobby.check({helloKey(rank)})) {
      lobby.set(welcomeKey(lobby.get_to_str(helloKey(rank))), runName_);
    }
  }
  return pulses;
}

std::optional<Fault> Watch::exchangePulses(c10d::Store& lobby, c10d::Store& run) {
  Judge judge(meeting_);
  for (double seconds = 0, cutOffFor = 0;;) {
    std::unique_lock lock(mutex_);
    if (leaving_) return std::nullopt;
    sinceStoreAnswered_ = 0;
    ++pulse_.beats;
    for (const auto& [hasFailed, reason] : probes_) {
      if (!pulse_.cutOff && (pulse_.cutOff = hasFailed())) cutOffReason_ = reason;
    }
    if (pulse_.cutOff) cutOffFor += seconds;
    if (cutOffFor > kCutOffPatience && !ownFault_) {
      ownFault_ = {meeting_.rank, "RUN_FAILED", "could not exchange data with the other ranks: " + cutOffReason_};
    }
    const Pulse pulse = pulse_;
    std::optional<Fault> fault = ownFault_;
    lock.unlock();

    run.set(pulseKey(meeting_.rank), encode(pulse));
    const std::vector<Pulse> pulses = readPulses(lobby, run);
    if (!fault) fault = judge.review(pulses, seconds, pulse.cutOff);
    if (fault) return decodeFault(run.compareSet(kFaultKey, std::string(), encode(*fault)));
    if (run.check({kFaultKey})) return decodeFault(run.get_to_str(kFaultKey));
    seconds = pause(std::ranges::count(pulses, 0, &Pulse::beats) > 0 ? kQuickBeat : kBeat);
  }
}

void Watch::part(c10d::Store& lobby, c10d::Store& run, const std::optional<Fault>& fault) {
  const bool oneIsGone = fault && fault->code.empty();
  if (oneIsGone && fault->rank == 0) return end({fault, false});
  {
    const std::lock_guard lock(mutex_);
    parting_ = {fault};
    sinceStoreAnswered_ = 0;
  }
  if (meeting_.rank == 0) {
    const int expected = meeting_.size - 1 - oneIsGone;
    for (double waited = 0; waited < kParting && run.add(kPartedKey, 0) < expected; waited += pause(kQuickBeat)) {
      readPulses(lobby, run);
    }
    run.set(kClosedKey, std::string("yes"));
  } else {
    run.add(kPartedKey, 1);
    while (!run.check({kClosedKey})) pause(kQuickBeat);
  }
  end({fault});
}

void Watch::keepTime() {
  std::unique_lock lock(mutex_);
  for (double sinceReport = 0; !ending_;) {
    if (wake_.wait_for(lock, std::chrono::duration<double>(kBeat)) == std::cv_status::no_timeout) continue;
    // Counting beats, not reading a clock, lets a run that was suspended as a whole go on.
    sinceStoreAnswered_ += kBeat;
    if (ownFault_) sinceReport += kBeat;
    const bool joined = pulse_.beats > 0;
    if (parting_) {
      if (sinceStoreAnswered_ > kParting + 3) ending_ = {parting_->fault, false};
    } else if (sinceReport > kReportPatience) {
      ending_ = {ownFault_, false};
    } else if (const double limit = joined ? meeting_.silenceLimit() : meeting_.joinLimit();
               sinceStoreAnswered_ > limit) {
      ending_ = {ownFault_.value_or(joined ? silentFault(0, limit) : absentFault(0, limit)), false};
    }
  }
  wake_.notify_all();
  const Ending ending = *ending_;
  lock.unlock();
  onEnd_(ending);
}

double Watch::pause(double seconds) {
  const auto start = std::chrono::steady_clock::now();
  std::unique_lock lock(mutex_);
  if (!ending_) wake_.wait_for(lock, std::chrono::duration<double>(seconds));
  if (ending_) throw std::runtime_error("the run is over");
  return std::min(seconds, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}

void Watch::end(Ending ending) {
  const std::lock_guard lock(mutex_);
  if (!ending_) ending_ = std::move(ending);
  wake_.notify_all();
}

}  // namespace cohort
