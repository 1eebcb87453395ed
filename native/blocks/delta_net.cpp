// Gated DeltaNet: a short causal convolution, the gated delta rule, and a gated norm on each head.
#include "native/blocks/linear.h"
#include "native/blocks/norm.h"

namespace cohort {
namespace {

constexpr const char *kConvolution = "convolution", *kLogRate = "logRate", *kTimeBias = "timeBias";

class DeltaNet final : public Block {
 public:
  DeltaNet(const DeltaNetSpec& spec, int64_t width, const NormSpec& norm)
      : spec_(spec),
        values_(int64_t{spec.valueHeads} * spec.valueSize),
        channels_(int64_t{2} * spec.keyHeads * spec.keySize + values_),
        input_("deltaInput", {channels_, values_}, width, false, 4),
        // Apart from the others, because quantised files leave these two as they are.
        gates_("deltaGates", {spec.valueHeads, spec.valueHeads}, width, false, 5),
        output_("deltaOutput", {width}, values_, false, 6),
        norm_("deltaNorm", spec.valueSize, {norm.epsilon}) {}

  Declaration declare() const override {
    const PerToken heads{{spec_.valueHeads, spec_.valueSize}};
    // The sweeps' three float32 results are as large as six bfloat16 ones.
    const int64_t sweeps = int64_t{6} * spec_.valueHeads * spec_.keySize;
    Declaration declared{
        // transformers decays the weights of `A_log`, so it counts as a matrix.
        .parameters = {{kConvolution, ParameterKind::Matrix, {kTaps, channels_}},
                       {kLogRate, ParameterKind::Matrix, {spec_.valueHeads, 1}},
                       {kTimeBias, ParameterKind::Vector, {spec_.valueHeads}}},
        .saved = {{{input_.outputs()}}, {{gates_.outputs()}}, heads, heads},
        .state = {{{kHistory, channels_}}, {{spec_.valueHeads, int64_t{spec_.keySize} * spec_.valueSize}, true}},
        .forwardScratch = std::max(channels_, 2 * values_),
        .backwardScratch = input_.outputs() + values_ + 2 * channels_ + sweeps};
    for (const Linear* linear : {&input_, &gates_, &output_}) linear->declare(declared.parameters);
    norm_.declare(declared.parameters);
    return declared;
  }

  bool canBeCaptured(const Kernels& kernels) const override { return kernels.capturesDeltaNet(spec_); }

  Activations activations(const BlockPass& pass, const Tensor& input) const override {
    Activations saved{input_.forward(pass, input), gates_.forward(pass, input)};
    const std::optional<CachePools> pools =
        pass.tokens.state ? std::optional(pass.tokens.state(pass.layer)) : std::nullopt;
    const CachePools* cache = pools ? &*pools : nullptr;
    const Recurrence& plan = *pass.tokens.recurrence;
    const DeltaRuleInputs inputs = pass.kernels.convolve(convolutionInputs(pass, saved), plan, cache);
    const auto [output, residual] = pass.kernels.deltaRule(inputs, plan, cache, !pass.tokens.isInference);
    saved.insert(saved.end(), {output, residual});
    return saved;
  }

  Tensor output(const BlockPass& pass, std::span<const Tensor> saved, const Tensor& residual) const override {
    return output_.forward(pass, gated(pass, saved, normed(pass, saved)), residual);
  }

  Tensor backward(const BlockPass& pass, std::span<const Tensor> saved, const LazyInput& input,
                  const Tensor& gradOutput, const Bucket& gradients) const override {
    const Kernels& kernels = pass.kernels;
    const Tensor gradProjected = at::empty_like(saved[kProjected]);
    const Tensor gradHeads = outputBackward(pass, saved, gradOutput, gradients, outputGates(gradProjected));
    const Recurrence& plan = *pass.tokens.recurrence;
    const ConvolutionInputs raw = convolutionInputs(pass, saved);
    const DeltaRuleInputs inputs = kernels.convolve(raw, plan, nullptr);
    const DeltaRuleGradients grad = kernels.deltaRuleBackward(gradHeads, inputs, saved[kResidual], plan);
    kernels.convolveBackward(
        grad.qkv, raw, plan, gradProjected.narrow(1, 0, channels_),
        gradients[kConvolution].defined() ? gradients[kConvolution] : at::zeros_like(raw.weight, at::kFloat));
    Tensor x;
    const LazyInput once = [&] { return x.defined() ? x : x = input(); };
    const Tensor gradInput = input_.backward(pass, once, gradProjected, gradients);
    return gradInput.add_(gates_.backward(pass, once, gatesBackward(raw, inputs, grad, gradients), gradients));
  }

 private:
  /// Indexes of the saved tensors.
  enum { kProjected, kGates, kHeads, kResidual };

  ConvolutionInputs convolutionInputs(const BlockPass& pass, std::span<const Tensor> saved) const {
    return {spec_,
            saved[kProjected].narrow(1, 0, channels_),
            pass.weights[kConvolution],
            saved[kGates],
            pass.weights[kLogRate],
            pass.weights[kTimeBias]};
  }
  Tensor outputGates(const Tensor& projected) const {
    return projected.narrow(1, channels_, values_).unflatten(1, {spec_.valueHeads, -1});
  }
  Tensor normed(const BlockPass& pass, std::span<const Tensor> saved) const {
    return norm_.forward(pass.kernels, pass.weights, saved[kHeads].flatten(0, 1)).view_as(saved[kHeads]);
  }
  Tensor gated(const BlockPass& pass, std::span<const Tensor> saved, const Tensor& heads) const {
    return pass.kernels.gate(heads, outputGates(saved[kProjected]), GateKind::Silu).flatten(1);
  }

  /// Returns the gradient of the delta rule's output, and writes that of the output gates.
  Tensor outputBackward(const BlockPass& pass, std::span<const Tensor> saved, const Tensor& gradOutput,
                        const Bucket& gradients, const Tensor& gradGates) const {
    const Tensor heads = normed(pass, saved);
    Tensor grad =
        output_.backward(pass, [&] { return gated(pass, saved, heads); }, gradOutput, gradients).view_as(heads);
    grad = pass.kernels.gateBackward(grad, heads, outputGates(saved[kProjected]), GateKind::Silu, gradGates);
    return norm_.backward(pass.kernels, pass.weights, gradients, saved[kHeads].flatten(0, 1), grad.flatten(0, 1))
        .view_as(heads);
  }

  /// beta = sigmoid(b), and the log decay is -exp(logRate) softplus(a + timeBias). Returns the gradient of b and a.
  static Tensor gatesBackward(const ConvolutionInputs& raw, const DeltaRuleInputs& inputs,
                              const DeltaRuleGradients& grad, const Bucket& gradients) {
    const std::vector<Tensor> logits = raw.gates.to(at::kFloat).chunk(2, 1);
    const Tensor rate = raw.logRate.flatten().to(at::kFloat).exp();
    const Tensor gradStep = (logits[1] + raw.timeBias).sigmoid_().mul_(grad.logDecay).mul_(-rate);
    if (gradients[kTimeBias].defined()) gradients[kTimeBias].add_(gradStep.sum(0));
    if (gradients[kLogRate].defined()) gradients[kLogRate].flatten().add_((grad.logDecay * inputs.logDecay).sum(0));
    return at::cat({(-logits[0]).sigmoid_().mul_(grad.logBeta), gradStep}, 1).to(raw.gates.scalar_type());
  }

  DeltaNetSpec spec_;
  int64_t values_, channels_;
  Linear input_, gates_, output_;
  Norm norm_;
};

}  // namespace

std::unique_ptr<const Block> makeBlock(const DeltaNetSpec& spec, int64_t width, const NormSpec& norm) {
  requireSizes({spec.keyHeads, spec.valueHeads, spec.keySize, spec.valueSize, int64_t{spec.valueHeads} * spec.keySize,
                int64_t{spec.valueHeads} * spec.valueSize});
  require(spec.valueHeads % spec.keyHeads == 0, "DeltaNet's value heads must be a multiple of its key heads");
  return std::make_unique<DeltaNet>(spec, width, norm);
}

}  // namespace cohort
