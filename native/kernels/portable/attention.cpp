// Attention one leaf of the layout at a time, with all the keys that it sees gathered in order.
#include <cmath>

#include "native/kernels/kernels.h"

namespace cohort {
namespace {

// Bounds the size of the score matrix for a long sequence.
constexpr int64_t kQueriesAtOnce = 256;

/// A chunk of a leaf's queries, as float32 [KV, H / KV, rows, d], with all the keys and values that they attend to.
class QueryChunk {
 public:
  QueryChunk(const Qkv& inputs, Span queries, Tensor slots, bool causal)
      : queries_(queries),
        slots_(std::move(slots)),
        causal_(causal),
        kvHeads_(inputs.k.size(1)),
        scale(1 / std::sqrt(inputs.q.size(2))) {
    q = queryRows(inputs.q);
    k = keyRows(inputs.k);
    v = keyRows(inputs.v);
  }

  Tensor scores() const {
    const Tensor all = at::matmul(q, k.mT()) * scale;
    if (!causal_) return all;
    const int64_t keys = all.size(-1);
    const int64_t queries = all.size(-2);
    const Tensor future = at::ones({queries, keys}, all.options().dtype(at::kBool)).triu(keys - queries + 1);
    return all.masked_fill(future, -INFINITY);
  }

  Tensor queryRows(const Tensor& tensor) const { return queryView(tensor).to(at::kFloat); }

  Tensor queryView(const Tensor& tensor) const {
    return tensor.narrow(0, queries_.start, queries_.length).transpose(0, 1).unflatten(0, {kvHeads_, -1});
  }

  void addToKeys(const Tensor& target, const Tensor& perQueryHead) const {
    target.index_add_(0, slots_, perQueryHead.sum(1).transpose(0, 1).to(target.scalar_type()));
  }

 private:
  Tensor keyRows(const Tensor& tensor) const {
    return tensor.index_select(0, slots_).transpose(0, 1).unsqueeze(1).to(at::kFloat);
  }

  Span queries_;
  Tensor slots_;
  bool causal_;
  int64_t kvHeads_;

 public:
  double scale;
  Tensor q, k, v;
};

template <typename Visit>
void forEachChunk(const Qkv& inputs, const AttentionLayout& layout, Visit visit) {
  layout.forEachLeaf([&](std::span<const AttentionSegment> chain) {
    const Tensor slots = toTensor(layout.slotsOf(chain), inputs.k.device());
    const AttentionSegment leaf = chain.back();
    for (int64_t done = 0; done < leaf.queries.length; done += kQueriesAtOnce) {
      const int64_t count = std::min(kQueriesAtOnce, leaf.queries.length - done);
      const int64_t later = leaf.causal ? leaf.queries.length - done - count : 0;
      visit(QueryChunk(inputs, {leaf.queries.start + done, count}, slots.narrow(0, 0, slots.size(0) - later),
                       leaf.causal));
    }
  });
}

class UnpreparedAttention final : public Attention {
 public:
  UnpreparedAttention(const Kernels& kernels, AttentionLayout layout) : kernels_(kernels), layout_(std::move(layout)) {}

  AttentionResult forward(const Qkv& inputs) const override { return kernels_.attend(inputs, layout_); }

  void backward(const Tensor& gradOutput, const Qkv& inputs, const AttentionResult& attended,
                const Qkv& gradients) const override {
    gradients.zero();
    kernels_.attendBackward(gradOutput, inputs, attended, layout_, gradients);
  }

 private:
  const Kernels& kernels_;
  AttentionLayout layout_;
};

}  // namespace

std::shared_ptr<const Attention> Kernels::planAttention(AttentionLayout layout, const HeadFormat&) const {
  return std::make_shared<UnpreparedAttention>(*this, std::move(layout));
}

AttentionResult Kernels::attend(const Qkv& inputs, const AttentionLayout& layout) const {
  const Tensor& q = inputs.q;
  AttentionResult result{at::empty(q.sizes(), q.options()),
                         at::empty({q.size(0), q.size(1)}, q.options().dtype(at::kFloat))};
  forEachChunk(inputs, layout, [&](const QueryChunk& chunk) {
    const Tensor scores = chunk.scores();
    chunk.queryView(result.logSumExp).copy_(scores.logsumexp(-1));
    chunk.queryView(result.output).copy_(at::matmul(scores.softmax(-1), chunk.v));
  });
  return result;
}

void Kernels::attendBackward(const Tensor& gradOutput, const Qkv& inputs, const AttentionResult&,
                             const AttentionLayout& layout, const Qkv& gradients) const {
  forEachChunk(inputs, layout, [&](const QueryChunk& chunk) {
    const Tensor weights = chunk.scores().softmax(-1);
    const Tensor grad = chunk.queryRows(gradOutput);
    const Tensor gradWeights = at::matmul(grad, chunk.v.mT());
    const Tensor gradScores = weights * (gradWeights - (weights * gradWeights).sum(-1, true)) * chunk.scale;
    chunk.queryView(gradients.q).add_(at::matmul(gradScores, chunk.k));
    chunk.addToKeys(gradients.k, at::matmul(gradScores.mT(), chunk.q));
    chunk.addToKeys(gradients.v, at::matmul(weights.mT(), grad));
  });
}

}  // namespace cohort
