// Routing, and the grouped products as one ordinary product for each expert.
#include "native/kernels/kernels.h"

namespace cohort {
namespace {

/// Calls `body(rows of the products, rows of the weight)` for each expert that has any.
void forEachExpert(const ExpertGroups& groups, int64_t weightRows, const auto& body) {
  const int64_t outputs = weightRows / groups.experts();
  for (int64_t first = 0; const Span rows : groups.spans()) {
    if (rows.length > 0) body(rows, Span{first, outputs});
    first += outputs;
  }
}

Tensor rowsOf(const Tensor& tensor, Span span) { return tensor.narrow(0, span.start, span.length); }

}  // namespace

Tensor Kernels::route(const Tensor& logits, const Tensor& routes, bool renormalizes) const {
  const Tensor scores = logits.to(at::kFloat);
  const Tensor best = scores.argsort(/*stable=*/true, 1, /*descending=*/true).narrow(1, 0, routes.size(1));
  const Tensor chosen = at::where(routes.narrow(1, 0, 1) < 0, best, routes);
  routes.copy_(chosen);
  return renormalizes ? scores.gather(1, chosen).softmax(1) : scores.softmax(1).gather(1, chosen);
}

ExpertGroups Kernels::groupByExpert(const Tensor& routes, int64_t experts) const {
  const auto [sorted, pairs] = routes.flatten().sort(/*stable=*/true, 0, /*descending=*/false);
  const Tensor rows = at::empty_like(pairs).scatter_(0, pairs, at::arange(pairs.size(0), pairs.options()));
  const Tensor ends =
      at::searchsorted(sorted, at::arange(experts, routes.options()), /*out_int32=*/true, /*right=*/true);
  return {pairs, at::floor_divide(pairs, routes.size(1)), rows.view(routes.sizes()), ends};
}

Tensor Kernels::groupedLinear(const Tensor& x, const WeightMatrix& w, const ExpertGroups& groups) const {
  const Tensor output = x.new_empty({x.size(0), w.rows() / groups.experts()});
  forEachExpert(groups, w.rows(), [&](Span rows, Span own) {
    rowsOf(output, rows).copy_(Kernels::linear(rowsOf(x, rows), dequantize(w.narrow(own), x.scalar_type()), {}, {}));
  });
  return output;
}

Tensor Kernels::groupedInputGradient(const Tensor& gradOutput, const WeightMatrix& w,
                                     const ExpertGroups& groups) const {
  const Tensor gradInput = gradOutput.new_empty({gradOutput.size(0), w.columns});
  forEachExpert(groups, w.rows(), [&](Span rows, Span own) {
    const Tensor matrix = dequantize(w.narrow(own), gradOutput.scalar_type());
    rowsOf(gradInput, rows).copy_(linearInputGradient(rowsOf(gradOutput, rows), matrix));
  });
  return gradInput;
}

void Kernels::addGroupedWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x,
                                       const ExpertGroups& groups) const {
  forEachExpert(groups, gradW.size(0), [&](Span rows, Span own) {
    addLinearWeightGradient(rowsOf(gradW, own), rowsOf(gradOutput, rows), rowsOf(x, rows));
  });
}

Tensor Kernels::combineExperts(const Tensor& x, const ExpertGroups& groups, const Tensor& weights,
                               const Tensor& residual) const {
  const Tensor rows = x.index_select(0, groups.rows.flatten()).unflatten(0, groups.rows.sizes());
  const Tensor sum = (weights.defined() ? rows * weights.unsqueeze(2) : rows).sum(1, false, at::kFloat);
  return (residual.defined() ? sum.add_(residual) : sum).to(x.scalar_type());
}

}  // namespace cohort
