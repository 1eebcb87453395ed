// Grouped-query self-attention, with RoPE if the batch has its tables, and optionally a norm on each query and key.
#include "native/blocks/linear.h"
#include "native/blocks/norm.h"

namespace cohort {
namespace {

/// A contiguous copy of [T, heads, d] as [T * heads, d].
Tensor headRows(const Tensor& heads) { return heads.clone(at::MemoryFormat::Contiguous).flatten(0, 1); }

class SelfAttention final : public Block {
 public:
  SelfAttention(const AttentionSpec& spec, int64_t width, const NormSpec& norm)
      : spec_(spec),
        qkv_("qkv", {spec.heads * spec.headSize, spec.keyHeads * spec.headSize, spec.keyHeads * spec.headSize}, width,
             spec.qkvBias, 0),
        output_("output", {width}, spec.heads * spec.headSize, spec.outputBias, 1),
        queryNorm_("queryNorm", spec.headSize, {norm.epsilon}),
        keyNorm_("keyNorm", spec.headSize, {norm.epsilon}) {}

  Declaration declare() const override {
    const PerToken queries{{spec_.heads, spec_.headSize}}, keys{{spec_.keyHeads, spec_.headSize}};
    Declaration declared{.parameters = {},
                         .saved = {{{qkv_.outputs()}}, queries, {{spec_.heads}, true}},
                         .cached = {keys, keys},
                         .backwardScratch = qkv_.outputs() + spec_.heads * spec_.headSize,
                         .flopsPerKey = 4 * spec_.heads * spec_.headSize};
    for (const Linear* linear : {&qkv_, &output_}) linear->declare(declared.parameters);
    if (!spec_.queryKeyNorm) return declared;
    for (const Norm* norm : {&queryNorm_, &keyNorm_}) norm->declare(declared.parameters);
    declared.saved.insert(declared.saved.end(), {queries, keys});
    return declared;
  }

  Activations activations(const BlockPass& pass, const Tensor& input) const override {
    Activations saved(spec_.queryKeyNorm ? kUnnormedKeys + 1 : kLogSumExp + 1);
    saved[kQkv] = qkv_.forward(pass, input);
    Qkv heads = splitHeads(saved[kQkv]);
    if (spec_.queryKeyNorm) {
      const auto normalize = [&](const Tensor& part, const Norm& norm) {
        const Tensor rows = headRows(part);
        part.copy_(norm.forward(pass.kernels, pass.weights, rows).view(part.sizes()));
        return rows.view(part.sizes());
      };
      saved[kUnnormedQueries] = normalize(heads.q, queryNorm_);
      saved[kUnnormedKeys] = normalize(heads.k, keyNorm_);
    }
    applyRope(pass, saved[kQkv], false);
    if (const auto& updateCache = pass.tokens.updateCache) {
      heads = {heads.q, updateCache(pass.layer, 0, heads.k), updateCache(pass.layer, 1, heads.v)};
    }
    const AttentionResult attended = pass.tokens.attention->forward(heads);
    saved[kAttended] = attended.output, saved[kLogSumExp] = attended.logSumExp;
    return saved;
  }

  Tensor output(const BlockPass& pass, std::span<const Tensor> saved, const Tensor& residual) const override {
    return output_.forward(pass, saved[kAttended].flatten(1), residual);
  }

  Tensor backward(const BlockPass& pass, std::span<const Tensor> saved, const LazyInput& input,
                  const Tensor& gradOutput, const Bucket& gradients) const override {
    const Tensor& attended = saved[kAttended];
    const Tensor gradAttended =
        output_.backward(pass, [&] { return attended.flatten(1); }, gradOutput, gradients).view(attended.sizes());
    const Tensor gradQkv = at::zeros_like(saved[kQkv]);
    const Qkv gradHeads = splitHeads(gradQkv);
    pass.tokens.attention->backward(gradAttended, splitHeads(saved[kQkv]), {attended, saved[kLogSumExp]}, gradHeads);
    applyRope(pass, gradQkv, true);
    if (spec_.queryKeyNorm) {
      const auto throughNorm = [&](const Tensor& grad, const Tensor& unnormed, const Norm& norm) {
        grad.copy_(
            norm.backward(pass.kernels, pass.weights, gradients, unnormed.flatten(0, 1), headRows(grad)).view_as(grad));
      };
      throughNorm(gradHeads.q, saved[kUnnormedQueries], queryNorm_);
      throughNorm(gradHeads.k, saved[kUnnormedKeys], keyNorm_);
    }
    return qkv_.backward(pass, input, gradQkv, gradients);
  }

 private:
  /// Indexes of the saved tensors.
  enum { kQkv, kAttended, kLogSumExp, kUnnormedQueries, kUnnormedKeys };

  Tensor allHeads(const Tensor& qkv) const { return qkv.view({qkv.size(0), -1, spec_.headSize}); }

  Qkv splitHeads(const Tensor& qkv) const {
    const auto parts = allHeads(qkv).split_with_sizes({spec_.heads, spec_.keyHeads, spec_.keyHeads}, 1);
    return {parts[0], parts[1], parts[2]};
  }

  void applyRope(const BlockPass& pass, const Tensor& qkv, bool backward) const {
    if (!pass.tokens.cos.defined()) return;
    const Tensor queriesAndKeys = allHeads(qkv).narrow(1, 0, spec_.heads + spec_.keyHeads);
    pass.kernels.applyRope(queriesAndKeys, pass.tokens.cos, pass.tokens.sin, backward);
  }

  AttentionSpec spec_;
  Linear qkv_, output_;
  Norm queryNorm_, keyNorm_;
};

}  // namespace

std::unique_ptr<const Block> makeBlock(const AttentionSpec& spec, int64_t width, const NormSpec& norm) {
  requireSizes({spec.heads, spec.keyHeads, spec.headSize});
  require(spec.heads % spec.keyHeads == 0, "the query heads must be a multiple of the key heads");
  return std::make_unique<SelfAttention>(spec, width, norm);
}

}  // namespace cohort
