#include "native/model/parameters.h"

#include <c10/util/accumulate.h>

#include <algorithm>

namespace cohort {
namespace {

constexpr int64_t kAlignment = 64;

}  // namespace

void BucketLayout::add(Slot slot, std::vector<int64_t> shape, bool present) {
  if (!present) return;
  const int64_t offset = size_;
  size_ += (c10::multiply_integers(shape) + kAlignment - 1) / kAlignment * kAlignment;
  if (shape.size() == 2) {
    TORCH_INTERNAL_ASSERT(matrixEnd_ == offset, "matrices must come before vectors");
    matrixEnd_ = size_;
  }
  entries_.push_back({slot, offset, std::move(shape)});
}

BucketLayout BucketLayout::outer(const ModelSpec& spec) {
  BucketLayout layout;
  layout.add(Slot::Embedding, {spec.vocabulary, spec.width});
  layout.add(Slot::Positions, {spec.context, spec.width}, !spec.rotary());
  layout.add(Slot::Head, {spec.vocabulary, spec.width}, !spec.tiedHead);
  if (spec.tiedHead) layout.entries_.push_back({Slot::Head, 0, {spec.vocabulary, spec.width}});
  layout.add(Slot::FinalNorm, {spec.width});
  layout.add(Slot::FinalNormBias, {spec.width}, spec.layerNorm);
  return layout;
}

BucketLayout BucketLayout::layer(const ModelSpec& spec) {
  const int64_t qkv = (spec.heads + 2 * spec.keyHeads) * spec.headSize;
  const int64_t up = spec.mlpWidth * (spec.gatedMlp ? 2 : 1);
  BucketLayout layout;
  layout.add(Slot::Qkv, {qkv, spec.width});
  layout.add(Slot::Output, {spec.width, spec.heads * spec.headSize});
  layout.add(Slot::Up, {up, spec.width});
  layout.add(Slot::Down, {spec.width, spec.mlpWidth});
  layout.add(Slot::AttentionNorm, {spec.width});
  layout.add(Slot::AttentionNormBias, {spec.width}, spec.layerNorm);
  layout.add(Slot::MlpNorm, {spec.width});
  layout.add(Slot::MlpNormBias, {spec.width}, spec.layerNorm);
  layout.add(Slot::QueryNorm, {spec.headSize}, spec.queryKeyNorm);
  layout.add(Slot::KeyNorm, {spec.headSize}, spec.queryKeyNorm);
  layout.add(Slot::QkvBias, {qkv}, spec.qkvBias);
  layout.add(Slot::OutputBias, {spec.width}, spec.outputBias);
  layout.add(Slot::UpBias, {up}, spec.mlpBias);
  layout.add(Slot::DownBias, {spec.width}, spec.mlpBias);
  return layout;
}

void BucketLayout::padFor(int64_t ranks) {
  const int64_t unit = ranks * kAlignment;
  padding_ = (unit - size_ % unit) % unit;
}

const BucketLayout::Entry* BucketLayout::find(Slot slot) const {
  const auto entry = std::ranges::find(entries_, slot, &Entry::slot);
  return entry == entries_.end() ? nullptr : &*entry;
}

Bucket BucketLayout::view(const Tensor& flat) const {
  Bucket bucket;
  bucket.flat_ = flat;
  for (const auto& [slot, offset, shape] : entries_) {
    bucket.views_[static_cast<size_t>(slot)] = flat.narrow(0, offset, c10::multiply_integers(shape)).view(shape);
  }
  return bucket;
}

std::vector<BucketLayout> layoutOf(const ModelSpec& spec, int64_t ranks) {
  for (const int64_t size : {spec.vocabulary, spec.width, spec.layers, spec.heads, spec.keyHeads, spec.headSize,
                             spec.mlpWidth, spec.context}) {
    require(size > 0 && size <= 1 << 24, "the model's sizes must be between 1 and 2^24");
  }
  require(spec.heads % spec.keyHeads == 0, "the query heads must be a multiple of the key heads");
  require(!spec.rotary() || 2 * std::ssize(spec.frequencies) == spec.headSize, "need headSize / 2 frequencies");
  std::vector<BucketLayout> layouts(spec.layers + 1, BucketLayout::layer(spec));
  layouts[0] = BucketLayout::outer(spec);
  for (BucketLayout& layout : layouts) layout.padFor(ranks);
  return layouts;
}

}  // namespace cohort
