// Grouped-query self-attention, with RoPE if the batch has its tables, and optionally a norm on each query and key and
// a gate on each head's output.
#include "native/blocks/linear.h"
#include "native/blocks/norm.h"

namespace cohort {
namespace {

class SelfAttention final : public Block {
 public:
  SelfAttention(const AttentionSpec& spec, int64_t width, const NormSpec& norm)
      : spec_(spec),
        qkv_("qkv",
             {(1 + spec.gated) * spec.heads * spec.headSize, spec.keyHeads * spec.headSize,
              spec.keyHeads * spec.headSize},
             width, spec.qkvBias, 0),
        output_("output", {width}, spec.heads * spec.headSize, spec.outputBias, 1),
        queryNorm_("queryNorm", spec.headSize, {norm.epsilon, false, norm.zeroCentred}),
        keyNorm_("keyNorm", spec.headSize, {norm.epsilon, false, norm.zeroCentred}) {}

  Declaration declare() const override {
    const PerToken queries{{spec_.heads, spec_.headSize}}, keys{{spec_.keyHeads, spec_.headSize}};
    Declaration declared{.parameters = {},
                         .saved = {{{qkv_.outputs()}}, queries, {{spec_.heads}, true}},
                         .cached = {keys, keys},
                         .forwardScratch = spec_.gated * spec_.heads * spec_.headSize,
                         .backwardScratch = qkv_.outputs() + (1 + spec_.gated) * spec_.heads * spec_.headSize,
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
    const Tensor heads = allHeads(saved[kQkv]);
    if (spec_.queryKeyNorm && !pass.tokens.isInference) {
      saved[kUnnormedQueries] = heads.new_empty({heads.size(0), spec_.heads, spec_.headSize});
      saved[kUnnormedKeys] = heads.new_empty({heads.size(0), spec_.keyHeads, spec_.headSize});
    }
    const HeadTransform transform = transformOf(pass, saved);
    const std::optional<CachePools> cache =
        pass.tokens.cache ? std::optional(pass.tokens.cache(pass.layer)) : std::nullopt;
    pass.kernels.transformHeads(heads, transform, cache ? &*cache : nullptr);
    const Attention& attention = *pass.tokens.attention;
    const AttentionResult attended =
        cache ? attention.forwardCached(transform.split(heads).q, *cache) : attention.forward(transform.split(heads));
    saved[kAttended] = attended.output, saved[kLogSumExp] = attended.logSumExp;
    return saved;
  }

  Tensor output(const BlockPass& pass, std::span<const Tensor> saved, const Tensor& residual) const override {
    return output_.forward(pass, gated(pass, saved), residual);
  }

  Tensor backward(const BlockPass& pass, std::span<const Tensor> saved, const LazyInput& input,
                  const Tensor& gradOutput, const Bucket& gradients) const override {
    const Tensor& attended = saved[kAttended];
    Tensor gradAttended =
        output_.backward(pass, [&] { return gated(pass, saved); }, gradOutput, gradients).view(attended.sizes());
    const Tensor gradQkv = at::empty_like(saved[kQkv]), gradHeads = allHeads(gradQkv);
    const HeadTransform transform = transformOf(pass, saved);
    if (spec_.gated) {
      gradAttended = pass.kernels.gateBackward(gradAttended, attended, transform.gates(allHeads(saved[kQkv])),
                                               GateKind::Sigmoid, transform.gates(gradHeads));
    }
    pass.tokens.attention->backward(gradAttended, transform.split(allHeads(saved[kQkv])), {attended, saved[kLogSumExp]},
                                    transform.split(gradHeads));
    const auto gradientOf = [&](const Norm& norm) {
      return spec_.queryKeyNorm ? norm.weightGradient(pass.weights, gradients) : Tensor();
    };
    pass.kernels.transformHeadsBackward(gradHeads, transform, gradientOf(queryNorm_), gradientOf(keyNorm_));
    return qkv_.backward(pass, input, gradQkv, gradients);
  }

 private:
  /// Indexes of the saved tensors.
  enum { kQkv, kAttended, kLogSumExp, kUnnormedQueries, kUnnormedKeys };

  Tensor allHeads(const Tensor& qkv) const { return qkv.view({qkv.size(0), -1, spec_.headSize}); }

  /// The input of the output projection.
  Tensor gated(const BlockPass& pass, std::span<const Tensor> saved) const {
    if (!spec_.gated) return saved[kAttended].flatten(1);
    const Tensor gates = transformOf(pass, saved).gates(allHeads(saved[kQkv]));
    return pass.kernels.gate(saved[kAttended], gates, GateKind::Sigmoid).flatten(1);
  }

  HeadTransform transformOf(const BlockPass& pass, std::span<const Tensor> saved) const {
    HeadTransform transform{spec_.heads, spec_.keyHeads, pass.tokens.cos, pass.tokens.sin};
    transform.hasGates = spec_.gated;
    if (!spec_.queryKeyNorm) return transform;
    transform.queryNorm = queryNorm_.weight(pass.weights), transform.keyNorm = keyNorm_.weight(pass.weights);
    transform.norm = queryNorm_.settings();
    transform.unnormedQueries = saved[kUnnormedQueries], transform.unnormedKeys = saved[kUnnormedKeys];
    return transform;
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
