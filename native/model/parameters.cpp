#include "native/model/parameters.h"

#include <c10/util/accumulate.h>

#include <algorithm>

namespace cohort {
namespace {

constexpr int64_t kAlignment = 64;

}  // namespace

const Tensor& Bucket::operator[](std::string_view slot) const {
  static const Tensor absent;
  for (const auto& [name, view] : *views_) {
    if (name == slot) return view;
  }
  return absent;
}

Bucket Bucket::with(const Bucket& adapter) const {
  Views views = *adapter.views_;
  views.insert(views.end(), views_->begin(), views_->end());
  Bucket both = *this;
  both.views_ = std::make_shared<const Views>(std::move(views));
  return both;
}

BucketLayout::BucketLayout(std::vector<Parameter> parameters, int64_t elementSize) : elementSize_(elementSize) {
  std::ranges::stable_sort(parameters, {}, [](const Parameter& parameter) {
    return std::pair(parameter.shape.size() == 1, parameter.kind == ParameterKind::ProjectionBias);
  });
  for (const Parameter& parameter : parameters) add(parameter);
}

void BucketLayout::add(const Parameter& parameter) {
  const int64_t offset = size_;
  int64_t elements = c10::multiply_integers(parameter.shape);
  if (const auto [format, block] = parameter.quantization; format != WeightFormat::Plain) {
    require(parameter.isProjection() && block > 0 && block % kNf4Block == 0 && parameter.shape[1] % block == 0 &&
                (format != WeightFormat::Nf4 || block == kNf4Block),
            "a quantised parameter must be a projection whose rows are whole blocks");
    elements =
        parameter.shape[0] * (parameter.codeBytesPerRow() + sizeof(float) * parameter.scalesPerRow()) / elementSize_;
  }
  size_ += divideUp(elements, kAlignment) * kAlignment;
  if (parameter.shape.size() > 1) {
    TORCH_INTERNAL_ASSERT(matrixEnd_ == offset, "matrices must come before vectors");
    matrixEnd_ = size_;
  }
  entries_.push_back({parameter, offset});
}

BucketLayout BucketLayout::adapted(const AdapterSpec& adapter) const {
  BucketLayout layout;
  std::vector<Parameter> biases;
  for (const Entry& weight : entries_) {
    if (!weight.isProjection()) continue;
    const ProjectionSlots slots(weight.slot);
    const auto targets = adapter.outputs.find(weight.slot);
    const bool isTarget = targets != adapter.outputs.end() && !targets->second.empty();
    const Entry* bias = find(slots.bias);
    if (bias && (adapter.biases == TrainedBiases::All || (adapter.biases == TrainedBiases::Adapted && isTarget))) {
      biases.push_back(*bias);
    }
    if (!isTarget) continue;
    if (weight.kind == ParameterKind::ExpertProjections) {
      require(adapter.dropout == 0, "an adapter on experts has no dropout");
      layout.add({slots.a, ParameterKind::LoraA, {weight.experts * adapter.rank, weight.shape[1]}});
      // A row for each expert, because PEFT stores the transpose of that.
      layout.add({slots.b, ParameterKind::Matrix, {weight.experts, weight.shape[0] / weight.experts * adapter.rank}});
      continue;
    }
    int64_t outputs = 0, end = 0;
    for (const Span module : targets->second) {
      require(module.start >= end && module.length > 0 && module.end() <= weight.shape[0],
              "an adapted module does not fit its projection");
      outputs += module.length;
      end = module.end();
    }
    layout.add({slots.a, ParameterKind::LoraA, {std::ssize(targets->second) * adapter.rank, weight.shape[1]}});
    layout.add({slots.b, ParameterKind::Matrix, {outputs, adapter.rank}});
  }
  for (const Parameter& bias : biases) layout.add(bias);
  for (const Entry& entry : entries_) {
    if (entry.kind == ParameterKind::NormBias && adapter.biases == TrainedBiases::All) layout.add(entry);
  }
  return layout;
}

void BucketLayout::padFor(int64_t ranks) {
  const int64_t unit = ranks * kAlignment;
  // An empty bucket is padded too, so that no collective or kernel gets an empty tensor.
  padding_ = size_ == 0 ? unit : (unit - size_ % unit) % unit;
}

const BucketLayout::Entry* BucketLayout::find(std::string_view slot) const {
  const auto entry = std::ranges::find(entries_, slot, &Entry::slot);
  return entry == entries_.end() ? nullptr : &*entry;
}

Bucket BucketLayout::view(const Tensor& flat) const {
  Bucket::Views views;
  for (const Entry& entry : entries_) {
    if (entry.quantization.format == WeightFormat::Plain) {
      views.emplace_back(entry.slot,
                         flat.narrow(0, entry.offset, c10::multiply_integers(entry.shape)).view(entry.shape));
      continue;
    }
    TORCH_INTERNAL_ASSERT(flat.element_size() == elementSize_);
    const int64_t rows = entry.shape[0], codes = rows * entry.codeBytesPerRow() / elementSize_;
    const Tensor scales =
        flat.narrow(0, entry.offset + codes, rows * entry.scalesPerRow() * sizeof(float) / elementSize_);
    views.emplace_back(entry.slot, flat.narrow(0, entry.offset, codes).view(at::kByte).view({rows, -1}));
    views.emplace_back(ProjectionSlots(entry.slot).scales, scales.view(at::kFloat).view({rows, -1}));
  }
  Bucket bucket;
  bucket.flat_ = flat;
  bucket.views_ = std::make_shared<const Bucket::Views>(std::move(views));
  return bucket;
}

}  // namespace cohort
