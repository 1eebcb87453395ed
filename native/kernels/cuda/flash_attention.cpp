// This file relies on the following behaviour of ATen's operator. A run is one sequence of its variable-length batch.
// - The causal mask aligns at the bottom right, and the log-sum-exp is float32 [H, T].
// - Given key counts, it reads only where each run of keys starts, so runs may lie anywhere.
// - A run without keys gets an output of 0 and a log-sum-exp of +infinity.
// - If `max_q` is 1 it regroups the heads on the assumption that every run has exactly one query.
#include "native/kernels/cuda/flash_attention.h"

#include <algorithm>
#include <cmath>

#include "native/kernels/cuda/nesting.h"

namespace cohort::cuda {
namespace {

using Segments = std::vector<AttentionSegment>;

double scaleOf(const Qkv& inputs) { return 1 / std::sqrt(inputs.q.size(2)); }

std::vector<Span> spansOf(const Segments& segments, Span AttentionSegment::* which) {
  std::vector<Span> spans;
  for (const AttentionSegment& segment : segments) spans.push_back(segment.*which);
  return spans;
}

/// Where each span starts once they are packed together, and then where the last one ends.
std::vector<int32_t> packedStarts(const std::vector<Span>& spans) {
  std::vector<int32_t> starts{0};
  for (const Span& span : spans) starts.push_back(starts.back() + span.length);
  return starts;
}

/// Adds segments without keys, so that all `queries` are covered and none has to be gathered.
Segments withGapsFilled(const Segments& segments, int64_t queries) {
  Segments filled;
  const auto fillUpTo = [&](int64_t end) {
    const int64_t start = filled.empty() ? 0 : filled.back().queries.end();
    if (end > start) filled.push_back({{start, end - start}, {}});
  };
  for (const AttentionSegment& segment : segments) {
    fillUpTo(segment.queries.start);
    filled.push_back(segment);
  }
  fillUpTo(queries);
  return filled;
}

/// A mask hides nothing from a single query.
bool needsMask(const AttentionSegment& segment) { return segment.causal && segment.queries.length > 1; }

}  // namespace

bool FlashAttention::handles(const AttentionLayout& layout) {
  bool masked = false, unmasked = false;
  layout.forEachLeaf([&](std::span<const AttentionSegment> chain) {
    if (chain.back().queries.length > 1) (chain.back().causal ? masked : unmasked) = true;
  });
  return !layout.segments.empty() && !(masked && unmasked);
}

FlashAttention::FlashAttention(const AttentionLayout& layout, at::Device device) {
  const std::vector<int64_t> parents = parentsOf(layout);
  std::vector<size_t> depths;
  std::vector<Segments> levels;
  for (int64_t i = 0; i < std::ssize(parents); ++i) {
    depths.push_back(parents[i] < 0 ? 1 : depths[parents[i]] + 1);
    const size_t level = isLeaf(parents, i) ? 0 : depths[i];
    levels.resize(std::max(levels.size(), level + 1));
    levels[level].push_back(layout.segments[i]);
  }
  for (size_t level = 0; level < levels.size(); ++level) {
    // Gathering takes more launches than a sweep of all the queries, so only a deep and sparse level does it.
    const int64_t covered = packedStarts(spansOf(levels[level], &AttentionSegment::queries)).back();
    const bool gathers = level > 1 && 2 * covered < layout.queries();
    levels_.emplace_back(gathers ? levels[level] : withGapsFilled(levels[level], layout.queries()), device);
  }
}

AttentionResult FlashAttention::forward(const Qkv& inputs) const {
  const AttentionResult merged = levels_[0].forward(inputs);
  for (const Level& level : std::span(levels_).subspan(1)) level.mergeInto(merged, inputs);
  return {merged.output, merged.logSumExp.t()};
}

void FlashAttention::backward(const Tensor& gradOutput, const Qkv& inputs, const AttentionResult& attended,
                              const Qkv& gradients) const {
  // The operator ignores the log-sum-exp's strides, so it must be a contiguous [H, T].
  const AttentionResult merged{attended.output, attended.logSumExp.t().contiguous()};
  gradients.zero();
  for (const Level& level : levels_) level.backward(gradOutput, inputs, merged, gradients);
}

FlashAttention::Rows::Rows(const std::vector<Span>& spans, at::Device device) {
  bool inPlace = true;
  for (const Span& span : spans) {
    inPlace = inPlace && (span.length == 0 || span.start == count);
    count += span.length;
  }
  if (inPlace) return;
  std::vector<int64_t> rows;
  for (const Span& span : spans) {
    for (int64_t row = span.start; row < span.end(); ++row) rows.push_back(row);
  }
  index = toTensor(rows, device);
}

Tensor FlashAttention::Rows::of(const Tensor& all, int64_t dim) const {
  return index.defined() ? all.index_select(dim, index) : all.narrow(dim, 0, count);
}

void FlashAttention::Rows::addTo(const Tensor& all, const Tensor& rows) const {
  index.defined() ? all.index_add_(0, index, rows) : of(all).add_(rows);
}

void FlashAttention::Rows::restore(const Tensor& all, const Tensor& rows, int64_t dim) const {
  if (index.defined()) all.index_copy_(dim, index, rows);
}

FlashAttention::Level::Level(Segments segments, at::Device device)
    : segments_(std::move(segments)),
      queries_(spansOf(segments_, &AttentionSegment::queries), device),
      causal_(std::ranges::any_of(segments_, needsMask)) {
  // One tensor for the three arrays, so that one copy uploads them.
  std::vector<int32_t> table = packedStarts(spansOf(segments_, &AttentionSegment::queries));
  for (const AttentionSegment& segment : segments_) table.push_back(segment.keys.start);
  table.push_back(segments_.back().keys.end());
  for (const AttentionSegment& segment : segments_) {
    table.push_back(segment.keys.length);
    maxQueries_ = std::max(maxQueries_, segment.queries.length);
    maxKeys_ = std::max(maxKeys_, segment.keys.length);
  }
  const std::vector<Tensor> arrays = toTensor(table, device).split(std::ssize(segments_) + 1);
  queryStarts_ = arrays[0], keyStarts_ = arrays[1], keyCounts_ = arrays[2];
}

AttentionResult FlashAttention::Level::forward(const Qkv& inputs) const {
  const std::optional<double> scale = scaleOf(inputs);
  const std::optional<int64_t> noWindow;
  const auto results = at::_flash_attention_forward(queries_.of(inputs.q), inputs.k, inputs.v, queryStarts_, keyStarts_,
                                                    maxQueries_, maxKeys_, /*dropout_p=*/0, causal_,
                                                    /*return_debug_mask=*/false, scale, noWindow, noWindow, keyCounts_);
  return {std::get<0>(results).contiguous(), std::get<1>(results)};
}

void FlashAttention::Level::mergeInto(const AttentionResult& merged, const Qkv& inputs) const {
  const AttentionResult own = forward(inputs);
  own.logSumExp.nan_to_num_(/*nan=*/NAN, /*posinf=*/-INFINITY);
  Tensor output = queries_.of(merged.output), logSumExp = queries_.of(merged.logSumExp, 1);
  // The weight is float32, so the multiplications are too, and the merge rounds to bf16 only once.
  const Tensor share = (own.logSumExp - logSumExp).sigmoid_().t().unsqueeze(2);
  at::addcmul_out(output, own.output * share, output, 1 - share);
  at::logaddexp_out(logSumExp, logSumExp, own.logSumExp);
  queries_.restore(merged.output, output);
  queries_.restore(merged.logSumExp, logSumExp, 1);
}

void FlashAttention::Level::backward(const Tensor& gradOutput, const Qkv& inputs, const AttentionResult& merged,
                                     const Qkv& gradients) const {
  if (!packed_) {
    const std::vector<Span> spans = spansOf(segments_, &AttentionSegment::keys);
    packed_ = {Rows(spans, inputs.k.device()), toTensor(packedStarts(spans), inputs.k.device())};
  }
  const Rows& keys = packed_->rows;
  // Read only for dropout.
  const Tensor randomState = at::empty({2}, inputs.q.options().dtype(at::kUInt64));
  const auto [gradQ, gradK, gradV] = at::_flash_attention_backward(
      queries_.of(gradOutput), queries_.of(inputs.q), keys.of(inputs.k), keys.of(inputs.v), queries_.of(merged.output),
      queries_.of(merged.logSumExp, 1).contiguous(), queryStarts_, packed_->starts, maxQueries_, maxKeys_,
      /*dropout_p=*/0, causal_, randomState, randomState, scaleOf(inputs));
  queries_.addTo(gradients.q, gradQ);
  keys.addTo(gradients.k, gradK);
  keys.addTo(gradients.v, gradV);
}

}  // namespace cohort::cuda
