#include <numeric>

#include "native/kernels/cpu/cpu_kernels.h"
#include "native/kernels/cpu/parallel.h"

namespace cohort::cpu {
namespace {

/// The least work that is worth a thread, in weights.
constexpr int64_t kWeightsPerThread = 1 << 17;

/// Calls `body(rows of the products, rows of the weight)` for each expert that has any. An expert's product is too
/// small to divide well, so each goes to one thread if there are enough of them.
void forEachExpert(const ExpertGroups& groups, int64_t weightRows, int64_t columns, const auto& body) {
  const int64_t outputs = weightRows / groups.experts(), threads = at::get_num_threads();
  std::vector<std::pair<Span, Span>> tasks;
  for (int64_t first = 0; const Span rows : groups.spans()) {
    if (rows.length > 0) tasks.emplace_back(rows, Span{first, outputs});
    first += outputs;
  }
  std::ranges::stable_sort(tasks, std::greater(), [](const auto& task) { return task.first.length; });
  std::span left(tasks);
  // One that has much of all the work is divided among the threads by its own product.
  for (; !left.empty() && 2 * threads * left.front().first.length > groups.pairs.size(0); left = left.subspan(1))
    body(left.front().first, left.front().second);
  forEachTask(
      std::ssize(left), [&](int64_t task) { body(left[task].first, left[task].second); },
      divideUp(kWeightsPerThread, outputs * columns));
}

Tensor rowsOf(const Tensor& tensor, Span span) { return tensor.narrow(0, span.start, span.length); }

}  // namespace

Tensor CpuKernels::route(const Tensor& logits, const Tensor& routes, bool renormalizes) const {
  const int64_t experts = logits.size(1), count = routes.size(1);
  const Tensor weights = at::empty(routes.sizes(), at::kFloat),
               scratch = at::empty({at::get_num_threads(), experts}, at::kFloat);
  int32_t* chosen = routes.data_ptr<int32_t>();
  float *result = floats(weights), *space = floats(scratch);
  withRoutinesFor(logits, [&]<typename T>(const TypedRoutines<T>& routines) {
    const T* input = elements<T>(logits);
    forEachRow(logits.size(0), experts, [&](int64_t row) {
      routines.route(input + row * experts, experts, count, renormalizes, space + at::get_thread_num() * experts,
                     chosen + row * count, result + row * count);
    });
  });
  return weights;
}

ExpertGroups CpuKernels::groupByExpert(const Tensor& routes, int64_t experts) const {
  const std::span chosen(routes.const_data_ptr<int32_t>(), routes.numel());
  const ExpertGroups groups{at::empty({routes.numel()}, at::kLong), at::empty({routes.numel()}, at::kLong),
                            at::empty(routes.sizes(), at::kLong), at::zeros({experts}, at::kInt)};
  int32_t* ends = groups.ends.data_ptr<int32_t>();
  for (const int32_t expert : chosen) ++ends[expert];
  std::exclusive_scan(ends, ends + experts, ends, 0);
  int64_t *pairs = groups.pairs.data_ptr<int64_t>(), *tokens = groups.tokens.data_ptr<int64_t>(),
          *rows = groups.rows.data_ptr<int64_t>();
  for (int64_t pair = 0, count = routes.size(1); pair < std::ssize(chosen); ++pair) {
    const int64_t row = rows[pair] = ends[chosen[pair]]++;
    pairs[row] = pair, tokens[row] = pair / count;
  }
  return groups;
}

Tensor CpuKernels::groupedLinear(const Tensor& x, const WeightMatrix& w, const ExpertGroups& groups) const {
  const Tensor output = x.new_empty({x.size(0), w.rows() / groups.experts()});
  forEachExpert(groups, w.rows(), w.columns,
                [&](Span rows, Span own) { linearInto(rowsOf(output, rows), rowsOf(x, rows), w.narrow(own), {}, {}); });
  return output;
}

Tensor CpuKernels::groupedInputGradient(const Tensor& gradOutput, const WeightMatrix& w,
                                        const ExpertGroups& groups) const {
  const Tensor gradInput = gradOutput.new_empty({gradOutput.size(0), w.columns});
  forEachExpert(groups, w.rows(), w.columns, [&](Span rows, Span own) {
    const Tensor matrix = dequantize(w.narrow(own), gradOutput.scalar_type()), grad = rowsOf(gradOutput, rows);
    if (backendFor(matrix) == GemmBackend::Packed) return multiply(rowsOf(gradInput, rows), grad, matrix, {}, {});
    rowsOf(gradInput, rows).copy_(linearInputGradient(grad, matrix));
  });
  return gradInput;
}

void CpuKernels::addGroupedWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x,
                                          const ExpertGroups& groups) const {
  forEachExpert(groups, gradW.size(0), gradW.size(1), [&](Span rows, Span own) {
    addLinearWeightGradient(rowsOf(gradW, own), rowsOf(gradOutput, rows), rowsOf(x, rows));
  });
}

Tensor CpuKernels::combineExperts(const Tensor& x, const ExpertGroups& groups, const Tensor& weights,
                                  const Tensor& residual) const {
  const int64_t tokens = groups.rows.size(0), count = groups.rows.size(1), width = x.size(1);
  const Tensor output = x.new_empty({tokens, width});
  const int64_t* rows = groups.rows.const_data_ptr<int64_t>();
  const float* factors = floats(weights);
  withRoutinesFor(x, [&]<typename T>(const TypedRoutines<T>& routines) {
    const T *input = elements<T>(x), *added = elements<T>(residual);
    T* result = elements<T>(output);
    forEachRow(tokens, count * width, [&](int64_t token) {
      routines.combineExperts(input, width, rows + token * count, factors ? factors + token * count : nullptr, count,
                              added ? added + token * width : nullptr, result + token * width);
    });
  });
  return output;
}

}  // namespace cohort::cpu
