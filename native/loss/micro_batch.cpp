#include "native/loss/micro_batch.h"

#include <set>

#include "native/kernels/counter_rng.h"
#include "native/loss/lm_head.h"
#include "native/loss/prefix_tree.h"

namespace cohort {
namespace {

/// A scored token, and the token of the micro-batch that predicts it.
struct Scored {
  int64_t token, row, predictor;
};

/// Rows, by their ranks in the prefix tree, that go into the same micro-batch.
struct Bin {
  bool isKept;
  std::set<int64_t> ranks = {};
  int64_t tokens = 0;
};

class Packer {
 public:
  Packer(const Batch& batch, const ModelSpec& spec, const Packing& packing);

  std::vector<MicroBatch> pack() const;

 private:
  std::vector<Path> findPaths();
  void findKept();
  int64_t pathAt(int64_t rank) const { return tree_.order()[rank]; }
  /// The tokens of this rank's path that the bin already has.
  int64_t overlap(const Bin& bin, int64_t rank) const;
  void add(Bin& bin, int64_t rank) const;
  /// Whether the bin can take `added` more tokens, which would otherwise repeat `shared` of its own.
  bool hasRoom(const Bin& bin, int64_t added, int64_t shared) const;
  /// Each prompt's rows, split only if they do not fit in one micro-batch.
  std::vector<Bin> splitGroups() const;
  MicroBatch build(const Bin& bin) const;
  /// The routes of a row's token, counted from the start of its prompt, or null.
  const uint8_t* routesAt(int64_t row, int64_t token) const;
  void addBlocks(MicroBatch& microBatch, std::vector<Scored> scored) const;
  void addGroupBlocks(MicroBatch& microBatch, std::vector<Scored> scored) const;
  void addBlock(MicroBatch& microBatch, std::span<const Scored> scored, bool merges) const;
  /// The number of leading scored tokens that all of these rows predict from the same prefix.
  int64_t commonPrefixLength(std::span<const int64_t> rows) const;

  using OutputKey = std::pair<int64_t, int32_t>;
  OutputKey keyOf(const Scored& scored) const { return {scored.predictor, batch_.tokens[scored.token]}; }

  const Batch& batch_;
  const Packing& packing_;
  int64_t routeBytes_;
  std::vector<std::optional<Prompt>> prompts_;
  /// These three have an entry for each row that has a scored token. The slots are empty unless they are to be reused.
  std::vector<int64_t> rows_;
  std::vector<Path> paths_;
  std::vector<std::vector<int64_t>> keptSlots_;
  PrefixTree tree_;
};

std::vector<std::optional<Prompt>> promptsOf(const Batch& batch, const ModelSpec& spec) {
  std::vector<std::optional<Prompt>> prompts(batch.promptOffsets.size() - 1);
  for (const int32_t index : batch.promptOfRow) {
    if (!prompts[index]) prompts[index] = batch.prompt(index, spec);
  }
  return prompts;
}

Packer::Packer(const Batch& batch, const ModelSpec& spec, const Packing& packing)
    : batch_(batch),
      packing_(packing),
      routeBytes_(routeShapeOf(spec.layers).bytesPerToken()),
      prompts_(promptsOf(batch, spec)),
      paths_(findPaths()),
      keptSlots_(paths_.size()),
      tree_(paths_, packing.minSharedTokens, packing.mergesRows) {
  if (packing.kept && packing.kept->index().slots() > 0 && !packing.dropoutSeed) findKept();
}

std::vector<Path> Packer::findPaths() {
  std::vector<Path> paths;
  for (int64_t row = 0; row < batch_.rows(); ++row) {
    // A row's inputs are the tokens before its last scored one.
    const Span span = batch_.rowSpan(row);
    int64_t inputs = span.length - 1;
    while (inputs >= 0 && !batch_.scored(span.start + inputs)) --inputs;
    if (packing_.feedsAll) inputs = span.length;
    if (inputs < 0) continue;
    rows_.push_back(row);
    paths.push_back({&*prompts_[batch_.promptOfRow[row]], batch_.rowTokens(row).first(inputs)});
  }
  return paths;
}

void Packer::findKept() {
  std::map<const Prompt*, int64_t> keptTokens;
  std::set<const Prompt*> split;
  for (size_t i = 0; i < paths_.size(); ++i) {
    std::vector<Symbol> symbols = paths_[i].prompt->symbols;
    for (const int32_t token : paths_[i].tokens) symbols.push_back(paths_[i].prompt->symbolAfter(token));
    if (auto slots = packing_.kept->index().find(symbols)) {
      keptSlots_[i] = std::move(*slots);
      keptTokens[paths_[i].prompt] += std::ssize(paths_[i].tokens);
    } else {
      split.insert(paths_[i].prompt);
    }
  }
  // A partly kept group runs its prompt's backward pass twice, which costs two forward passes. Reuse must save more.
  for (size_t i = 0; i < paths_.size(); ++i) {
    const Prompt* prompt = paths_[i].prompt;
    if (split.contains(prompt) &&
        (packing_.coupling == Coupling::Groups || keptTokens[prompt] < 2 * prompt->length())) {
      keptSlots_[i].clear();
    }
  }
}

int64_t Packer::overlap(const Bin& bin, int64_t rank) const {
  const auto next = bin.ranks.upper_bound(rank);
  return std::max(next == bin.ranks.end() ? 0 : tree_.shared(rank, *next),
                  next == bin.ranks.begin() ? 0 : tree_.shared(*std::prev(next), rank));
}

void Packer::add(Bin& bin, int64_t rank) const {
  bin.tokens += paths_[pathAt(rank)].length() - overlap(bin, rank);
  bin.ranks.insert(rank);
}

bool Packer::hasRoom(const Bin& bin, int64_t added, int64_t shared) const {
  // A pass over kept activations needs little memory. It grows past the budget only to keep a long prefix in one piece,
  // because a larger pass is no faster in itself.
  const bool mayGrow = bin.isKept && 16 * shared >= packing_.tokens;
  const int64_t extra = mayGrow ? std::min(packing_.kept->spareTokens(), 3 * packing_.tokens) : 0;
  return bin.tokens + added <= packing_.tokens + extra;
}

std::vector<Bin> Packer::splitGroups() const {
  std::vector<Bin> groups;
  std::map<std::pair<const Prompt*, bool>, size_t> open;
  for (int64_t rank = 0; rank < std::ssize(paths_); ++rank) {
    const Path& path = paths_[pathAt(rank)];
    const bool isKept = !keptSlots_[pathAt(rank)].empty();
    const auto [entry, isFirst] = open.try_emplace({path.prompt, isKept});
    const int64_t shared = isFirst ? 0 : overlap(groups[entry->second], rank), added = path.length() - shared;
    const bool maySplit = packing_.coupling != Coupling::Groups && added > 0;
    if (isFirst || (maySplit && !hasRoom(groups[entry->second], added, shared))) {
      entry->second = groups.size();
      groups.push_back({isKept});
    }
    add(groups[entry->second], rank);
  }
  return groups;
}

std::vector<MicroBatch> Packer::pack() const {
  std::vector<Bin> groups = splitGroups(), bins;
  std::ranges::stable_sort(groups, std::greater(),
                           [](const Bin& group) { return std::pair(group.isKept, group.tokens); });
  for (const Bin& group : groups) {
    // First-fit decreasing, but a bin that already has more of the group's prefix is preferred.
    Bin* best = nullptr;
    int64_t mostShared = -1;
    for (Bin& bin : bins) {
      if (bin.isKept != group.isKept) continue;
      const int64_t shared = std::max(overlap(bin, *group.ranks.begin()), overlap(bin, *group.ranks.rbegin()));
      if (shared > mostShared && hasRoom(bin, group.tokens - shared, shared)) best = &bin, mostShared = shared;
    }
    if (!best) best = &bins.emplace_back(Bin{group.isKept});
    for (const int64_t rank : group.ranks) add(*best, rank);
  }
  std::vector<MicroBatch> microBatches;
  for (const Bin& bin : bins) microBatches.push_back(build(bin));
  return microBatches;
}

const uint8_t* Packer::routesAt(int64_t row, int64_t token) const {
  const int64_t prompt = batch_.promptOfRow[row], after = token - batch_.promptSpan(prompt).length;
  const auto at = [&](const std::vector<RouteBytes>& all, int64_t entry, int64_t index) {
    return all.empty() || all[entry].empty() ? nullptr : all[entry].data() + index * routeBytes_;
  };
  return after < 0 ? at(batch_.promptRoutes, prompt, token) : at(batch_.routes, row, after);
}

MicroBatch Packer::build(const Bin& bin) const {
  MicroBatch microBatch;
  PackedTokens& tokens = microBatch.tokens;
  tokens.kept = bin.isKept ? packing_.kept : nullptr;
  // `trail` is the current path, as indexes of the packed tokens.
  std::vector<int64_t>&parents = microBatch.parents, trail;
  const bool replays =
      packing_.replaysRoutes && !(batch_.promptRoutes.empty() && batch_.routes.empty()) && routeBytes_ > 0;
  std::vector<uint64_t> prefixKeys;
  std::vector<Scored> scored;
  for (int64_t previous = -1; const int64_t rank : bin.ranks) {
    const int64_t index = pathAt(rank), row = rows_[index];
    const Path& path = paths_[index];
    trail.resize(previous < 0 ? 0 : tree_.shared(previous, rank));
    previous = rank;
    tokens.append(*path.prompt, path.tokens, {std::ssize(trail), path.length() - std::ssize(trail)});
    while (std::ssize(trail) < path.length()) {
      const int64_t parent = trail.empty() ? -1 : trail.back(), token = std::ssize(parents);
      if (bin.isKept) tokens.keptSlots.push_back(keptSlots_[index][trail.size()]);
      if (replays) tokens.routes.push_back(routesAt(row, std::ssize(trail)));
      if (packing_.dropoutSeed) {
        // A token's key hashes its whole prefix, so masks do not depend on sharing or on how the batch is split.
        prefixKeys.push_back(
            foldIn(parent < 0 ? foldIn(0, *packing_.dropoutSeed) : prefixKeys[parent], tokens.ids[token]));
        tokens.dropoutKeys.push_back(prefixKeys.back() >> 32);
      }
      parents.push_back(parent), trail.push_back(token);
    }
    microBatch.rowEnds.emplace_back(row, trail.back());
    for (int64_t i = 0, first = batch_.offsets[row]; i < batch_.rowSpan(row).length; ++i) {
      if (batch_.scored(first + i)) scored.push_back({first + i, row, trail[path.prompt->length() + i - 1]});
    }
  }
  tokens.layout = treeLayoutOf(parents);
  packing_.coupling == Coupling::Groups ? addGroupBlocks(microBatch, std::move(scored))
                                        : addBlocks(microBatch, std::move(scored));
  // No kernel is given an empty tensor.
  if (tokens.outputs.empty()) tokens.outputs = {0};
  return microBatch;
}

void Packer::addBlock(MicroBatch& microBatch, std::span<const Scored> scored, bool merges) const {
  const int64_t first = std::ssize(microBatch.targets);
  std::map<OutputKey, int64_t> outputs;
  for (const Scored& one : scored) {
    const int64_t next = std::ssize(microBatch.targets) - first;
    const int64_t output = merges ? outputs.try_emplace(keyOf(one), next).first->second : next;
    if (output == next)
      microBatch.tokens.outputs.push_back(one.predictor), microBatch.targets.push_back(keyOf(one).second);
    microBatch.scoredTokens.push_back(one.token), microBatch.scoredRows.push_back(one.row);
    microBatch.scoredOutputs.push_back(output);
  }
  microBatch.blocks.push_back({{first, std::ssize(microBatch.targets) - first},
                               {std::ssize(microBatch.scoredRows) - std::ssize(scored), std::ssize(scored)}});
}

void Packer::addBlocks(MicroBatch& microBatch, std::vector<Scored> scored) const {
  const bool merges = packing_.mergesRows;
  std::vector<size_t> starts;
  if (packing_.coupling == Coupling::Rows) {
    std::set<OutputKey> outputs;
    for (size_t start = 0, end = 0; start < scored.size(); start = end) {
      while (end < scored.size() && scored[end].row == scored[start].row) ++end;
      const auto row = std::span(scored).subspan(start, end - start);
      const int64_t added = std::ranges::count_if(row, [&](auto& one) { return !outputs.contains(keyOf(one)); });
      const int64_t total = merges || start == 0 ? std::ssize(outputs) + added : end - starts.back();
      if (start == 0 || (total > packing_.headSlice && (added > 0 || !merges)))
        starts.push_back(start), outputs.clear();
      for (const Scored& one : row) outputs.insert(keyOf(one));
    }
  } else {
    std::ranges::stable_sort(scored, {}, [&](const Scored& one) { return keyOf(one); });
    std::vector<size_t> firstOfOutput;
    for (size_t i = 0; i < scored.size(); ++i) {
      if (i == 0 || !merges || keyOf(scored[i]) != keyOf(scored[i - 1])) firstOfOutput.push_back(i);
    }
    for (const Span slice : evenSlices(std::ssize(firstOfOutput), packing_.headSlice)) {
      starts.push_back(firstOfOutput[slice.start]);
    }
  }
  starts.push_back(scored.size());
  for (size_t i = 0; i + 1 < starts.size(); ++i) {
    addBlock(microBatch, std::span(scored).subspan(starts[i], starts[i + 1] - starts[i]), merges);
  }
}

void Packer::addGroupBlocks(MicroBatch& microBatch, std::vector<Scored> scored) const {
  // By prompt and then by row.
  std::map<int64_t, std::map<int64_t, std::vector<Scored>>> groups;
  for (const Scored& one : scored) groups[batch_.promptOfRow[one.row]][one.row].push_back(one);
  for (const auto& [prompt, group] : groups) {
    std::vector<int64_t> rows, lengths;
    for (const auto& [row, own] : group) rows.push_back(row), lengths.push_back(std::ssize(own));
    std::vector<Scored> byPosition;
    for (size_t position = 0, end = std::ranges::max(lengths); position < end; ++position) {
      for (const auto& [row, own] : group) {
        if (position < own.size()) byPosition.push_back(own[position]);
      }
    }
    addBlock(microBatch, byPosition, false);
    microBatch.groups.emplace_back(lengths, commonPrefixLength(rows));
  }
}

int64_t Packer::commonPrefixLength(std::span<const int64_t> rows) const {
  const Span first = batch_.rowSpan(rows.front());
  int64_t length = first.length;
  for (const int64_t row : rows) {
    const auto own = batch_.rowTokens(row);
    const int64_t shared = std::ranges::mismatch(own, batch_.rowTokens(rows.front())).in1 - own.begin();
    length = std::min({length, shared + 1, std::ssize(own)});
  }
  int64_t alike = 0;
  for (int64_t token = first.start; token < first.start + length; ++token) alike += batch_.scored(token);
  return alike;
}

}  // namespace

std::vector<MicroBatch> planMicroBatches(const Batch& batch, const ModelSpec& spec, const Packing& packing) {
  return Packer(batch, spec, packing).pack();
}

}  // namespace cohort
