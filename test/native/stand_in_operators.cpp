// Plain CPU forms of the operators that libtorch has only for GPUs, with the demands and habits of the real ones.
// They take their arguments by position, since libtorch's releases add optional ones at the end.
#include <torch/library.h>

#include "test/native/stand_in.h"

namespace cohort::test {
namespace {

std::vector<c10::IValue> takeArguments(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  return torch::jit::pop(*stack, op.schema().arguments().size());
}

struct Call {
  Qkv inputs;
  Tensor queryStarts, keyStarts, keyCounts;
  int64_t maxQueries, maxKeys;
  bool causal;
  double scale;

  std::vector<AttentionMember> runs() const {
    for (const Tensor& heads : {inputs.q, inputs.k, inputs.v}) {
      TORCH_CHECK(heads.scalar_type() == at::kBFloat16 && heads.stride(2) == 1 && heads.size(2) % 8 == 0);
    }
    for (const Tensor& index : {queryStarts, keyStarts, keyCounts}) TORCH_CHECK(index.scalar_type() == at::kInt);
    const auto q = toVector<int64_t>(queryStarts), k = toVector<int64_t>(keyStarts), n = toVector<int64_t>(keyCounts);
    TORCH_CHECK(!n.empty() && q.size() == n.size() + 1 && k.size() == q.size() && q.back() == inputs.q.size(0));
    std::vector<AttentionMember> all;
    for (size_t i = 0; i < n.size(); ++i) {
      all.push_back({{q[i], q[i + 1] - q[i]}, {k[i], n[i]}});
      TORCH_CHECK(all.back().queries.length <= maxQueries && n[i] <= maxKeys);
      TORCH_CHECK(maxQueries > 1 || all.back().queries.length == 1, "with a max_q of 1, every run needs a query");
    }
    return all;
  }

  /// Float32 [H, rows, d].
  Tensor rows(const Tensor& tensor, Span span) const {
    const Tensor some = tensor.narrow(0, span.start, span.length).to(at::kFloat);
    return some.repeat_interleave(inputs.q.size(1) / tensor.size(1), 1).transpose(0, 1);
  }

  Tensor scores(const AttentionMember& run) const {
    const Tensor all = at::matmul(rows(inputs.q, run.queries), rows(inputs.k, run.keys).mT()) * scale;
    if (!causal) return all;
    return all + at::full_like(all, -INFINITY).triu(run.keys.length - run.queries.length + 1);
  }
};

/// Writes [H, rows, d], summed over the query heads that share a head of `target`.
void store(const Tensor& target, Span span, const Tensor& heads) {
  target.narrow(0, span.start, span.length).copy_(heads.unflatten(0, {target.size(1), -1}).sum(1).transpose(0, 1));
}

void flashForward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto given = takeArguments(op, stack);
  const auto tensor = [&](int i) { return given[i].toTensor(); };
  const Call call{{tensor(0), tensor(1), tensor(2)},
                  tensor(3),
                  tensor(4),
                  tensor(13),
                  given[5].toInt(),
                  given[6].toInt(),
                  given[8].toBool(),
                  given[10].toDouble()};
  const Tensor output = at::zeros_like(tensor(0)), logSumExp = at::full({output.size(1), output.size(0)}, INFINITY);
  for (const AttentionMember& run : call.runs()) {
    if (run.queries.length == 0 || run.keys.length == 0) continue;
    const Tensor scores = call.scores(run);
    store(output, run.queries, at::matmul(scores.softmax(-1), call.rows(call.inputs.v, run.keys)));
    logSumExp.narrow(1, run.queries.start, run.queries.length).copy_(scores.logsumexp(-1));
  }
  ++traffic().flashCalls;
  torch::jit::push(*stack, output, logSumExp, at::empty({0}), at::empty({0}), at::empty({0}));
}

/// Trusts the output and log-sum-exp that it is given, and leaves keys that are in no run unwritten.
void flashBackward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto given = takeArguments(op, stack);
  const auto tensor = [&](int i) { return given[i].toTensor(); };
  const Call call{{tensor(1), tensor(2), tensor(3)},
                  tensor(6),
                  tensor(7),
                  tensor(7).diff(),
                  given[8].toInt(),
                  given[9].toInt(),
                  given[11].toBool(),
                  given[14].toDouble()};
  const auto& [q, k, v] = call.inputs;
  const Tensor logSumExp = tensor(5);
  TORCH_CHECK(logSumExp.is_contiguous() && logSumExp.size(0) == q.size(1) && logSumExp.size(1) == q.size(0));
  const Qkv gradients{at::zeros_like(q), at::full_like(k, NAN), at::full_like(v, NAN)};
  for (const AttentionMember& run : call.runs()) {
    const auto& [queries, keys] = run;
    if (keys.length == 0) continue;
    const Tensor weights = (call.scores(run) - logSumExp.narrow(1, queries.start, queries.length).unsqueeze(2)).exp();
    const Tensor grad = call.rows(tensor(0), queries), along = (grad * call.rows(tensor(4), queries)).sum(2, true);
    const Tensor gradScores = weights * (at::matmul(grad, call.rows(v, keys).mT()) - along) * call.scale;
    store(gradients.q, queries, at::matmul(gradScores, call.rows(k, keys)));
    store(gradients.k, keys, at::matmul(gradScores.mT(), call.rows(q, queries)));
    store(gradients.v, keys, at::matmul(weights.mT(), grad));
  }
  torch::jit::push(*stack, gradients.q, gradients.k, gradients.v);
}

void addWideProduct(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto given = takeArguments(op, stack);
  const Tensor first = given[1].toTensor(), second = given[2].toTensor(), sum = given.back().toTensor();
  TORCH_CHECK(first.scalar_type() == second.scalar_type() && sum.scalar_type() == given[3].toScalarType());
  torch::jit::push(*stack, sum.copy_(given[0].toTensor() + at::mm(first.to(at::kFloat), second.to(at::kFloat))));
}

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("_flash_attention_forward", torch::CppFunction::makeFromBoxedFunction<flashForward>());
  library.impl("_flash_attention_backward", torch::CppFunction::makeFromBoxedFunction<flashBackward>());
  library.impl("addmm.dtype_out", torch::CppFunction::makeFromBoxedFunction<addWideProduct>());
}

}  // namespace
}  // namespace cohort::test
