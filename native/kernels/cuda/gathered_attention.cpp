#include "native/kernels/cuda/gathered_attention.h"

#include <algorithm>
#include <cmath>

#include "native/kernels/cuda/flash_attention.h"

namespace cohort::cuda {
namespace {

// Of the keys, unless one sequence has more.
constexpr int64_t kMaxGatheredElements = 1 << 24;

/// One query for each row of `isPadding` [rows, keys].
AttentionResult attendPadded(const Qkv& inputs, const Tensor& isPadding) {
  // [rows, KV, keys, d]
  const auto byRow = [&](const Tensor& keys) {
    return keys.unflatten(0, isPadding.sizes()).transpose(1, 2).to(at::kFloat);
  };
  const Tensor q = inputs.q.unflatten(1, {inputs.k.size(1), -1}).to(at::kFloat) / std::sqrt(inputs.q.size(2));
  const Tensor scores =
      at::matmul(q, byRow(inputs.k).mT()).masked_fill_(isPadding.unsqueeze(1).unsqueeze(1), -INFINITY);
  return {at::matmul(scores.softmax(-1), byRow(inputs.v)).flatten(1, 2).to(inputs.q.scalar_type()),
          scores.logsumexp(-1).flatten(1)};
}

}  // namespace

GatheredAttention::GatheredAttention(const AttentionLayout& layout, const HeadFormat& heads, bool usesFlash,
                                     at::Device device) {
  std::vector<Sequence> batch;
  int64_t maxKeys = 0;
  const auto decodes = [](const Sequence& sequence) { return sequence.leaf.queries.length == 1; };
  const auto finishBatch = [&] {
    batches_.push_back(!usesFlash && decodes(batch[0]) ? padded(batch, device) : packed(batch, usesFlash, device));
    batch.clear();
    maxKeys = 0;
  };
  layout.forEachLeaf([&](std::span<const AttentionSegment> chain) {
    Sequence next{chain.back(), layout.slotsOf(chain)};
    if (!batch.empty()) {
      const int64_t keys = (std::ssize(batch) + 1) * std::max(maxKeys, std::ssize(next.slots));
      const bool isAlike = decodes(next) == decodes(batch[0]) && next.leaf.causal == batch[0].leaf.causal;
      if (!isAlike || keys * heads.keyHeads * heads.size > kMaxGatheredElements) finishBatch();
    }
    maxKeys = std::max(maxKeys, std::ssize(next.slots));
    batch.push_back(std::move(next));
  });
  finishBatch();
}

GatheredAttention::Batch GatheredAttention::packed(std::span<const Sequence> sequences, bool usesFlash,
                                                   at::Device device) {
  AttentionLayout layout;
  std::vector<int64_t> slots;
  for (const auto& [leaf, own] : sequences) {
    layout.segments.push_back(
        {{layout.queries(), leaf.queries.length}, {std::ssize(slots), std::ssize(own)}, leaf.causal});
    slots.insert(slots.end(), own.begin(), own.end());
  }
  Batch batch{{sequences[0].leaf.queries.start, layout.queries()}, toTensor(slots, device), {}};
  if (usesFlash) {
    batch.attend = [flash = FlashAttention(layout, device)](const Qkv& inputs) { return flash.forward(inputs); };
  } else {
    batch.attend = [layout](const Qkv& inputs) { return Kernels().attend(inputs, layout); };
  }
  return batch;
}

GatheredAttention::Batch GatheredAttention::padded(std::span<const Sequence> sequences, at::Device device) {
  std::vector<int64_t> lengths, slots;
  for (const Sequence& sequence : sequences) lengths.push_back(sequence.slots.size());
  const int64_t maxKeys = std::ranges::max(lengths);
  for (const Sequence& sequence : sequences) {
    slots.insert(slots.end(), sequence.slots.begin(), sequence.slots.end());
    // Padding repeats one of the row's own keys, because unused slots are uninitialized.
    slots.insert(slots.end(), maxKeys - sequence.slots.size(), sequence.slots.back());
  }
  const Tensor isPadding = at::arange(maxKeys, at::device(device)) >= toTensor(lengths, device).unsqueeze(1);
  return {{sequences[0].leaf.queries.start, std::ssize(sequences)},
          toTensor(slots, device),
          [isPadding](const Qkv& inputs) { return attendPadded(inputs, isPadding); }};
}

AttentionResult GatheredAttention::forward(const Qkv& inputs) const {
  std::vector<Tensor> outputs, logSumExps;
  for (const auto& [queries, slots, attend] : batches_) {
    const auto [output, logSumExp] = attend({inputs.q.narrow(0, queries.start, queries.length),
                                             inputs.k.index_select(0, slots), inputs.v.index_select(0, slots)});
    if (batches_.size() == 1) return {output, logSumExp};
    outputs.push_back(output);
    logSumExps.push_back(logSumExp);
  }
  return {at::cat(outputs), at::cat(logSumExps)};
}

void GatheredAttention::backward(const Tensor&, const Qkv&, const AttentionResult&, const Qkv&) const {
  TORCH_INTERNAL_ASSERT(false, "attention over pages has no backward pass");
}

}  // namespace cohort::cuda
