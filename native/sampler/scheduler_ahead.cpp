// The decode step that is scheduled while the one before it still runs.
#include "native/sampler/scheduler.h"

namespace cohort {

bool Scheduler::canScheduleAhead(const Step& current) const {
  const int64_t rows = std::ssize(current.places), sequences = std::ssize(current.draws);
  // Rows with equal tokens have to part before it is known whether they would. A few cost less than waiting does.
  if (mergesRows_ && rows > sequences + sequences / 8) return false;
  int64_t pages = 0, slots = 0, unpaused = 0, goingOn = 0;
  for (const auto& [sequence, count] : current.draws) {
    const bool needsToken = sequence->kept || sequence->group->request.filters.repetitionPenalty != 1;
    if (needsToken || count < std::ssize(sequence->rows)) return false;
    goingOn += std::ranges::count(sequence->rows, false, &SampledRow::hasOneDrawLeft);
    pages += count > 1 ? count : store_.pagesToReach(*sequence, sequence->length() + 1);
    slots += count > 1 ? count * store_.hasState() : store_.statesToExtend(*sequence);
  }
  for (const auto& sequence : store_.running) {
    if (sequence->isPaused) continue;
    if (sequence->pending() > 1 || prefillEnd(*sequence) > sequence->computed) return false;
    ++unpaused;
  }
  const bool othersWait = !store_.waiting.empty() || unpaused > sequences;
  return blocks().used() + pages <= capacity() && states().used() + slots <= stateCapacity() &&
         !(othersWait && goingOn < fullBatch_);
}

Step Scheduler::scheduleAhead(Step& current) {
  store_.beginStep();
  if (!canScheduleAhead(current)) return {};
  for (const auto& [sequence, count] : std::exchange(current.draws, {})) {
    std::vector<SampledRow>& rows = sequence->rows;
    current.draws.emplace_back(sequence, 1);
    for (SampledRow& row : std::span(rows).subspan(1))
      current.draws.emplace_back(&store_.fork(*sequence, {std::move(row)}), 1);
    rows.erase(rows.begin() + 1, rows.end());
  }
  store_.tidy();
  Step step;
  Pass pass;
  const Room room = this->room();
  for (size_t row = 0; row < current.draws.size(); ++row) {
    Sequence& sequence = *current.draws[row].first;
    if (sequence.rows.front().hasOneDrawLeft()) continue;
    sequence.placeAhead = step.places.emplace_back(std::ssize(pass));
    pass.emplace_back(store_.extend(sequence, sequence.length() + 1, room, step)).drawnAt = current.places[row];
    step.draws.emplace_back(&sequence, 1);
  }
  if (!pass.empty()) step.passes.push_back(std::move(pass));
  return step;
}

Step Scheduler::takeAhead() {
  Step step;
  Pass pass;
  for (const auto& sequence : store_.running) {
    const std::optional<int64_t> place = std::exchange(sequence->placeAhead, {});
    if (!place || sequence->isPaused) continue;
    pass.push_back({sequence.get(), {sequence->length() - 1, 1}});
    step.draws.emplace_back(sequence.get(), 1);
    step.places.push_back(*place);
  }
  if (!pass.empty()) step.passes.push_back(std::move(pass));
  return step;
}

}  // namespace cohort
