#include "native/blocks/lora.h"

#include <ATen/CPUGeneratorImpl.h>

#include <cmath>

#include "native/kernels/counter_rng.h"

namespace cohort {
namespace {

/// The rows of a stacked A, or of its gradient, that belong to these modules.
Tensor rowsOfA(const Tensor& a, const AdapterSpec& spec, Span modules) {
  return a.narrow(0, modules.start * spec.rank, modules.length * spec.rank);
}

Tensor rowsOfB(const Tensor& b, const std::vector<Span>& outputs, Span modules) {
  Span rows;
  for (int64_t i = 0; i < modules.end(); ++i) (i < modules.start ? rows.start : rows.length) += outputs[i].length;
  return b.narrow(0, rows.start, rows.length);
}

Tensor columns(const Tensor& values, Span span) { return values.narrow(1, span.start, span.length); }

}  // namespace

LoraUpdate::LoraUpdate(const BlockPass& pass, const ProjectionSlots& slots, int salt)
    : spec_(*pass.adapter),
      kernels_(pass.kernels),
      weights_(pass.weights),
      slots_(slots),
      outputs_(spec_.outputs.at(slots.weight)),
      key_(foldIn(foldIn(0, pass.layer), salt)),
      dropoutKeys_(pass.tokens.dropoutKeys) {}

std::vector<Span> LoraUpdate::runsOfModules() const {
  const int64_t count = std::ssize(outputs_);
  if (!dropoutKeys_.defined()) return {{0, count}};
  std::vector<Span> runs;
  for (int64_t module = 0; module < count; ++module) runs.push_back({module, 1});
  return runs;
}

Tensor LoraUpdate::dropped(const Tensor& x, int64_t module) const {
  if (!dropoutKeys_.defined()) return x;
  const uint32_t salt = foldIn(key_, module);
  return kernels_.dropout(x, dropoutKeys_, {salt, spec_.dropout});
}

void LoraUpdate::addTo(const Tensor& output, const Tensor& x) const {
  for (const Span run : runsOfModules()) {
    const Tensor low = kernels_.linear(dropped(x, run.start), rowsOfA(weights_[slots_.a], spec_, run), {}, {});
    kernels_.addLowRank(output, low, rowsOfB(weights_[slots_.b], outputs_, run),
                        std::span(outputs_).subspan(run.start, run.length), spec_.scale);
  }
}

void LoraUpdate::backward(const Tensor& x, const Tensor& gradOutput, const Bucket& gradients,
                          const Tensor& gradX) const {
  for (const Span run : runsOfModules()) {
    const Tensor input = dropped(x, run.start), a = rowsOfA(weights_[slots_.a], spec_, run);
    const Tensor low = kernels_.linear(input, a, {}, {}).mul_(spec_.scale);
    std::vector<Tensor> gradLows;
    for (int64_t module = run.start; module < run.end(); ++module) {
      const Tensor grad = columns(gradOutput, outputs_[module]);
      kernels_.addLinearWeightGradient(rowsOfB(gradients[slots_.b], outputs_, {module, 1}), grad,
                                       columns(low, {(module - run.start) * spec_.rank, spec_.rank}));
      gradLows.push_back(kernels_.linearInputGradient(grad, rowsOfB(weights_[slots_.b], outputs_, {module, 1})));
    }
    const Tensor gradLow = at::cat(gradLows, 1).mul_(spec_.scale);
    kernels_.addLinearWeightGradient(rowsOfA(gradients[slots_.a], spec_, run), gradLow, input);
    if (dropoutKeys_.defined()) {
      gradX.add_(dropped(kernels_.linearInputGradient(gradLow, a), run.start));
    } else {
      kernels_.addLinear(gradX, gradLow, a.t());
    }
  }
}

void initAdapterWeights(const Buckets& adapter, uint64_t seed) {
  at::Generator generator = at::detail::createCPUGenerator(foldIn(0, seed));
  for (int64_t index = 0; index < adapter.count(); ++index) {
    const BucketLayout& layout = adapter.layout(index);
    const Bucket full = layout.view(at::zeros({layout.size()}));
    for (const Parameter& parameter : layout.entries()) {
      if (parameter.kind != ParameterKind::LoraA) continue;
      const double bound = 1 / std::sqrt(parameter.shape[1]);
      full[parameter.slot].uniform_(-bound, bound, generator);
    }
    adapter.local(index).copy_(full.flat().narrow(0, adapter.range(index).start, adapter.range(index).length));
  }
}

void mergeInto(const Tensor& values, const Parameter& parameter, Span rows, const AdapterSpec* spec,
               const Bucket& adapter) {
  const std::string& slot = parameter.slot;
  if (adapter[slot].defined()) values.copy_(adapter[slot].narrow(0, rows.start, rows.length).view(values.sizes()));
  const ProjectionSlots slots(slot);
  if (!adapter[slots.a].defined()) return;
  std::vector<Span> outputs = spec->outputs.at(slot);
  if (parameter.kind == ParameterKind::ExpertProjections) {
    const int64_t length = parameter.shape[0] / parameter.experts;
    outputs.clear();
    for (int64_t expert = 0; expert < parameter.experts; ++expert) outputs.push_back({expert * length, length});
  }
  const Tensor b = adapter[slots.b].view({-1, spec->rank});
  for (int64_t module = 0; module < std::ssize(outputs); ++module) {
    const int64_t start = std::max(rows.start, outputs[module].start);
    const int64_t length = std::min(rows.end(), outputs[module].end()) - start;
    if (length <= 0) continue;
    values.narrow(0, start - rows.start, length)
        .addmm_(rowsOfB(b, outputs, {module, 1}).narrow(0, start - outputs[module].start, length),
                rowsOfA(adapter[slots.a], *spec, {module, 1}), 1, spec->scale);
  }
}

}  // namespace cohort
