#include "native/sampler/model_runner.h"

#include <numeric>
#include <unordered_set>

#include "native/device.h"
#include "native/model/value_head.h"
#include "native/profile.h"

namespace cohort {
namespace {

class LayoutBuilder {
 public:
  LayoutBuilder(const Pass& pass, int64_t pageSize) : pass_(pass), layout{.segments = {}, .pageSize = pageSize} {
    const int64_t unit = std::lcm(pageSize, kPagedKeyBlock);
    for (size_t i = 0; i < pass.size(); ++i) {
      firstQueries_.push_back(firstQueries_.back() + pass[i].tokens.length);
      if (i == 0) continue;
      const BlockTable &pages = pass[i].sequence->pages, &before = pass[i - 1].sequence->pages;
      const int64_t common = (std::ranges::mismatch(pages, before).in1 - pages.begin()) * pageSize;
      shared_.push_back(std::min({common, pass[i].tokens.start, pass[i - 1].tokens.start}) / unit * unit);
    }
    addTrees(0, pass.size(), 0);
  }

 private:
  /// Adds the chunks from `first` up to `end`, whose first `depth` keys are in segments already.
  void addTrees(size_t first, size_t end, int64_t depth) {
    for (size_t next = first; first < end; first = next) {
      int64_t common = INT64_MAX;
      for (++next; next < end && shared_[next] > depth; ++next) common = std::min(common, shared_[next]);
      const bool isLeaf = next == first + 1;
      addSegment(first, next, depth, isLeaf ? pass_[first].tokens.end() : common);
      if (!isLeaf) addTrees(first, next, common);
    }
  }

  void addSegment(size_t first, size_t end, int64_t firstKey, int64_t endKey) {
    const int64_t size = layout.pageSize;
    const auto pages = pass_[first].sequence->pages.begin();
    layout.segments.push_back({{firstQueries_[first], firstQueries_[end] - firstQueries_[first]},
                               {std::ssize(layout.pages) * size, endKey - firstKey},
                               end == first + 1});
    layout.pages.insert(layout.pages.end(), pages + firstKey / size, pages + divideUp(endKey, size));
  }

  const Pass& pass_;
  /// For each chunk, its first query, and the keys that it shares with the one before.
  std::vector<int64_t> firstQueries_{0}, shared_{0};

 public:
  AttentionLayout layout;
};

/// Whether none of the runs continues from a snapshot that another takes.
bool areIndependent(std::span<const CachedRun> runs) {
  std::unordered_set<int32_t> written;
  for (const CachedRun& run : runs) written.insert(run.to);
  return std::ranges::none_of(runs,
                              [&](const CachedRun& run) { return run.from != run.to && written.contains(run.from); });
}

/// The rows of `tensor` at `indexes`.
Tensor rowsAt(const Tensor& tensor, const std::vector<int64_t>& indexes) {
  const bool isAll = std::ssize(indexes) == tensor.size(0) &&
                     std::ranges::adjacent_find(indexes, std::greater_equal()) == indexes.end();
  return isAll ? tensor : tensor.index_select(0, toTensor(indexes, tensor.device()));
}

}  // namespace

AttentionLayout pagedLayoutOf(Pass& pass, int64_t pageSize) {
  std::ranges::stable_sort(pass, {}, [](const Chunk& chunk) -> const BlockTable& { return chunk.sequence->pages; });
  return LayoutBuilder(pass, pageSize).layout;
}

ModelRunner::ModelRunner(const Decoder& decoder, FeatureCache& features, KeptActivations& kept, int64_t pageSize)
    : decoder_(decoder),
      features_(features),
      kept_(kept),
      cache_(decoder, pageSize),
      routes_(decoder.routeShape(), pageSize),
      graphs_(decoder, cache_) {}

PendingStep ModelRunner::run(Weights& weights, Step& step, const Tensor& drawn) {
  cache_.copy(step.from, step.to);
  const int64_t number = routes_.beginStep(step.from, step.to);
  std::vector<Tensor> parts;
  std::unordered_map<Sequence*, int64_t> rowOf;
  int64_t rows = 0;
  for (Pass& pass : step.passes) {
    // A graph's result is valid only until its next replay.
    if (!parts.empty()) parts.back() = parts.back().clone();
    parts.push_back(forward(weights, pass, drawn));
    for (const Chunk& chunk : pass) rowOf[chunk.sequence] = rows++;
  }
  std::vector<int64_t> picks;
  for (const auto& [sequence, count] : step.draws) {
    if (rowOf.try_emplace(sequence, rows).second) parts.push_back(sequence->hidden), ++rows;
    picks.push_back(rowOf[sequence]);
    if (count == std::ssize(sequence->rows)) rowOf.erase(sequence);
  }
  const Tensor hidden = parts.size() == 1 ? parts.front() : at::cat(parts);
  for (const auto& [sequence, row] : rowOf) {
    if (sequence->pending() == 0) sequence->hidden = hidden.narrow(0, row, 1).clone();
  }
  // A step with no draws waits all the same. Otherwise the host would queue chunk after chunk, and a new request or an
  // abort would wait for all of them.
  PendingStep pending =
      picks.empty() ? PendingStep{[device = decoder_.device()] { return waitForDevice(device), std::vector<Draw>(); }}
                    : draw(weights, step, rowsAt(hidden, picks));
  pending.wait = [this, number, wait = std::move(pending.wait)] {
    std::vector<Draw> draws = wait();
    routes_.settle(number);
    return draws;
  };
  if (pending.tokens.defined() && !graphs_.prepare(weights, 1)) pending.tokens.reset();
  return pending;
}

Features ModelRunner::featuresOf(Weights& weights, const Pass& pass, std::span<const PicturePart> parts) {
  Features features;
  for (const Chunk& chunk : pass) features.merge(std::exchange(chunk.sequence->features, {}));
  std::vector<const Picture*> missing;
  for (const PicturePart& part : parts) {
    if (!features.contains(part.picture->key)) missing.push_back(part.picture);
  }
  features.merge(features_.featuresOf(weights, missing));
  return features;
}

Tensor ModelRunner::forward(Weights& weights, Pass& pass, const Tensor& drawn) {
  const int64_t pageSize = cache_.pageSize();
  PackedTokens tokens;
  tokens.layout = pagedLayoutOf(pass, pageSize);
  std::vector<int64_t> slots;
  std::vector<std::pair<Sequence*, const Picture*>> unfinishedPictures;
  int64_t longest = 0;
  bool decodes = false;
  for (const auto& [sequence, span, kept, drawnAt, runs] : pass) {
    for (CachedRun run : runs) {
      run.tokens.start += std::ssize(tokens.ids) - span.start;
      tokens.runs.push_back(run);
    }
    const Prompt& prompt = sequence->group->prompt;
    const size_t picturesBefore = tokens.pictures.size();
    tokens.append(prompt, sequence->rows.front().tokens(), span);
    if (drawnAt) tokens.ids.back() = *drawnAt;
    tokens.outputs.push_back(std::ssize(tokens.ids) - 1);
    for (int64_t i = span.start; i < span.end(); ++i)
      slots.push_back(sequence->pages[i / pageSize] * pageSize + i % pageSize);
    for (const KeptIndex::Node node : kept) tokens.keptSlots.push_back(node.slot);
    tokens.keptSlots.resize(slots.size(), -1);
    if (!kept.empty()) tokens.kept = &kept_;
    if (tokens.pictures.size() > picturesBefore && span.end() < prompt.length()) {
      unfinishedPictures.emplace_back(sequence, tokens.pictures.back().picture);
    }
    longest = std::max(longest, sequence->group->longest());
    decodes |= span.length == 1;
  }
  const Phase phase(decodes ? "decode" : "prefill");
  const bool suitsGraph =
      !tokens.kept && tokens.pictures.empty() && slots.size() == pass.size() && areIndependent(tokens.runs);
  if (suitsGraph && graphs_.prepare(weights, longest)) {
    const auto [hidden, routes] = graphs_.decode(weights, std::move(tokens), slots, drawn);
    routes_.record(std::move(slots), routes);
    return hidden;
  }
  TORCH_INTERNAL_ASSERT(!drawn.defined());
  const Features features = featuresOf(weights, pass, tokens.pictures);
  for (const auto& [sequence, picture] : unfinishedPictures) sequence->features.insert(*features.find(picture->key));
  tokens.features = &features;
  const Tensor index = toTensor(slots, decoder_.device());
  tokens.cache = [&](int64_t layer) { return cache_.poolsOf(layer, index); };
  tokens.state = [&](int64_t layer) { return cache_.stateOf(layer); };
  const DeviceTokens onDevice = decoder_.toDevice(tokens);
  const Tensor hidden = decoder_.forward(weights, onDevice);
  routes_.record(std::move(slots), onDevice.routes);
  return hidden;
}

PendingStep ModelRunner::draw(const Weights& weights, const Step& step, const Tensor& hidden) const {
  const Phase phase("head and draw");
  std::vector<TokenRequest> requests;
  std::vector<int64_t> sequenceOfRow;
  for (int64_t index = 0; const auto& [sequence, count] : step.draws) {
    for (const SampledRow& row : std::span(sequence->rows).first(count)) {
      TokenRequest& request = requests.emplace_back(row.nextTokenRequest(-sequence->pending()));
      if (const std::optional<TowerSpec>& tower = decoder_.spec().tower) {
        request.banned = tower->placeholders.data(), request.bannedCount = std::ssize(tower->placeholders);
      }
    }
    sequenceOfRow.resize(requests.size(), index++);
  }
  // Copying a sequence's logits for each of its rows would hold both sets at once, so that is done only if it is the
  // smaller cost.
  const bool sharesLogits = 2 * hidden.size(0) <= std::ssize(requests);
  const Tensor logits = sharesLogits ? rowsAt(decoder_.logits(weights, hidden), sequenceOfRow)
                                     : decoder_.logits(weights, rowsAt(hidden, sequenceOfRow));
  const auto readValues = decoder_.spec().valueHead ? startReading<float>(valuesOf(weights.root(), hidden)) : nullptr;
  const PendingTokens tokens = decoder_.kernels().startSampling(logits, requests);
  const auto wait = [readValues, readTokens = tokens.wait, sequenceOfRow] {
    const std::vector<float> values = readValues ? readValues() : std::vector<float>();
    std::vector<Draw> draws;
    for (const SampledToken& sampled : readTokens()) {
      draws.push_back({sampled, readValues ? std::optional(values[sequenceOfRow[draws.size()]]) : std::nullopt});
    }
    return draws;
  };
  return {wait, tokens.ids};
}

}  // namespace cohort
