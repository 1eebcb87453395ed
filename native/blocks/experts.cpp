// A mixture of SwiGLU experts, optionally with a shared expert behind a sigmoid gate.
#include "native/blocks/grouped_linear.h"
#include "native/blocks/linear.h"

namespace cohort {
namespace {

constexpr const char* kRouter = "router";
constexpr int64_t kMostExperts = 1024;

/// The gate is applied before the down projection, where the rows are narrower and its gradient needs no output.
class SharedExpert {
 public:
  SharedExpert(int64_t own, int64_t width)
      : up_("sharedUp", {own, own}, width, false, 2),
        down_("sharedDown", {width}, own, false, 3),
        gate_("sharedGate", {1}, width, false, 7) {}

  void declare(Declaration& declared) const {
    for (const Linear* linear : {&up_, &down_, &gate_}) linear->declare(declared.parameters);
    declared.saved.insert(declared.saved.end(), {{{up_.outputs()}}, {{1}}});
  }

  void addActivations(const BlockPass& pass, const Tensor& input, Activations& saved) const {
    saved.insert(saved.end(), {up_.forward(pass, input), gate_.forward(pass, input)});
  }

  Tensor output(const BlockPass& pass, std::span<const Tensor> saved, const Tensor& residual) const {
    const Tensor hidden = pass.kernels.swiglu(saved[0]).unsqueeze(1);
    return down_.forward(pass, pass.kernels.gate(hidden, gatesOf(saved), GateKind::Sigmoid).flatten(1), residual);
  }

  Tensor backward(const BlockPass& pass, std::span<const Tensor> saved, const LazyInput& input,
                  const Tensor& gradOutput, const Bucket& gradients) const {
    const Kernels& kernels = pass.kernels;
    const Tensor hidden = kernels.swiglu(saved[0]).unsqueeze(1), gates = gatesOf(saved),
                 gradGates = at::empty_like(gates);
    const auto gated = [&] { return kernels.gate(hidden, gates, GateKind::Sigmoid).flatten(1); };
    Tensor grad = down_.backward(pass, gated, gradOutput, gradients).unsqueeze(1);
    grad = kernels.swigluBackward(kernels.gateBackward(grad, hidden, gates, GateKind::Sigmoid, gradGates).flatten(1),
                                  saved[0]);
    return up_.backward(pass, input, grad, gradients).add_(gate_.backward(pass, input, gradGates.sum(2), gradients));
  }

 private:
  Tensor gatesOf(std::span<const Tensor> saved) const {
    return saved[1].unsqueeze(2).expand({-1, 1, up_.outputs() / 2}).contiguous();
  }

  Linear up_, down_, gate_;
};

class Experts final : public Block {
 public:
  Experts(const ExpertsSpec& spec, int64_t width)
      : spec_(spec),
        width_(width),
        up_("expertsUp", spec.experts, {spec.width, spec.width}, width),
        down_("expertsDown", spec.experts, {width}, spec.width) {
    if (spec.sharedWidth > 0) shared_.emplace(spec.sharedWidth, width);
  }

  Declaration declare() const override {
    const int64_t k = spec_.perToken;
    Declaration declared{.parameters = {{kRouter, ParameterKind::Matrix, {spec_.experts, width_}}},
                         .saved = {{{spec_.experts}}, {{k}, true}, {{k}, true}, {{k * 2 * spec_.width}}},
                         .forwardScratch = k * (width_ + spec_.width),
                         .backwardScratch = k * (2 * width_ + 4 * spec_.width)};
    for (const GroupedLinear* linear : {&up_, &down_}) linear->declare(declared.parameters);
    if (shared_) shared_->declare(declared);
    return declared;
  }

  bool canBeCaptured(const Kernels& kernels) const override { return kernels.capturesExperts(); }

  Activations activations(const BlockPass& pass, const Tensor& input) const override {
    Activations saved{pass.kernels.linear(input, pass.weights[kRouter], {}, {}), pass.routes};
    saved.push_back(pass.kernels.route(saved[kLogits], pass.routes, spec_.renormalizes));
    const ExpertGroups groups = groupsOf(pass, saved);
    const Tensor up = up_.forward(pass, input.index_select(0, groups.tokens), groups);
    saved.push_back((pass.tokens.isKept ? up.index_select(0, groups.rows.flatten()) : up).view({input.size(0), -1}));
    if (shared_) shared_->addActivations(pass, input, saved);
    return saved;
  }

  Tensor output(const BlockPass& pass, std::span<const Tensor> saved, const Tensor& residual) const override {
    const ExpertGroups groups = groupsOf(pass, saved);
    const Tensor outputs = down_.forward(pass, pass.kernels.swiglu(upOf(pass, saved, groups)), groups);
    const Tensor sum = pass.kernels.combineExperts(outputs, groups, saved[kWeights], residual);
    return shared_ ? shared_->output(pass, saved.subspan(kShared), sum) : sum;
  }

  Tensor backward(const BlockPass& pass, std::span<const Tensor> saved, const LazyInput& input,
                  const Tensor& gradOutput, const Bucket& gradients) const override {
    const Kernels& kernels = pass.kernels;
    Tensor x;
    const LazyInput once = [&] { return x.defined() ? x : x = input(); };
    const ExpertGroups groups = groupsOf(pass, saved);
    const auto [gradUp, gradWeights] = downBackward(pass, saved, groups, gradOutput, gradients);
    const Tensor gradLogits = routerBackward(pass, saved, gradWeights);
    if (gradients[kRouter].defined()) kernels.addLinearWeightGradient(gradients[kRouter], gradLogits, once());
    const Tensor gradInput = kernels.linearInputGradient(gradLogits, pass.weights[kRouter]);
    if (shared_) gradInput.add_(shared_->backward(pass, saved.subspan(kShared), once, gradOutput, gradients));
    const auto gathered = [&] { return once().index_select(0, groups.tokens); };
    return kernels.combineExperts(up_.backward(pass, gathered, gradUp, groups, gradients), groups, {}, gradInput);
  }

 private:
  /// Indexes of the saved tensors. `kUp` has its rows in the order of the groups, unless they are kept.
  enum { kLogits, kRoutes, kWeights, kUp, kShared };

  ExpertGroups groupsOf(const BlockPass& pass, std::span<const Tensor> saved) const {
    ExpertGroups groups = pass.kernels.groupByExpert(saved[kRoutes], spec_.experts);
    groups.isInGraph = pass.tokens.isInGraph;
    return groups;
  }

  Tensor upOf(const BlockPass& pass, std::span<const Tensor> saved, const ExpertGroups& groups) const {
    const Tensor up = saved[kUp].view({-1, 2 * spec_.width});
    return pass.tokens.isKept ? up.index_select(0, groups.pairs) : up;
  }

  /// The gradients of the up projection's output and of the routes' weights. The projection is linear, so a weight can
  /// be taken to multiply its input.
  std::pair<Tensor, Tensor> downBackward(const BlockPass& pass, std::span<const Tensor> saved,
                                         const ExpertGroups& groups, const Tensor& gradOutput,
                                         const Bucket& gradients) const {
    const Tensor up = upOf(pass, saved, groups), hidden = pass.kernels.swiglu(up);
    const Tensor weights = saved[kWeights].flatten().index_select(0, groups.pairs).to(up.scalar_type()).unsqueeze(1);
    const Tensor grad = down_.backward(
        pass, [&] { return hidden * weights; }, gradOutput.index_select(0, groups.tokens), groups, gradients);
    const Tensor gradWeights = hidden.mul_(grad).sum(1, false, at::kFloat).index_select(0, groups.rows.flatten());
    return {pass.kernels.swigluBackward(grad.mul_(weights), up), gradWeights.view_as(saved[kWeights])};
  }

  /// Through the softmax, for the routes' weights and for the balancing loss.
  Tensor routerBackward(const BlockPass& pass, std::span<const Tensor> saved, const Tensor& gradWeights) const {
    const Tensor &weights = saved[kWeights], &balancing = pass.tokens.balancing;
    const Tensor probabilities = saved[kLogits].softmax(1, at::kFloat);
    Tensor weighted = weights * gradWeights;
    if (spec_.renormalizes) weighted = weighted - weights * weighted.sum(1, true);
    const Tensor grad = balancing.defined() ? probabilities * balancing : at::zeros_like(probabilities);
    if (balancing.defined()) pass.tokens.balancingLoss.add_(grad.sum());
    grad.scatter_add_(1, saved[kRoutes].to(at::kLong), weighted);
    return grad.addcmul_(probabilities, grad.sum(1, true), -1).to(saved[kLogits].scalar_type());
  }

  ExpertsSpec spec_;
  int64_t width_;
  GroupedLinear up_, down_;
  std::optional<SharedExpert> shared_;
};

}  // namespace

std::unique_ptr<const Block> makeBlock(const ExpertsSpec& spec, int64_t width, const NormSpec&) {
  requireSizes({spec.experts, spec.perToken, spec.width, spec.sharedWidth + 1});
  require(spec.perToken <= spec.experts && spec.experts <= kMostExperts,
          "there may be up to 1024 experts, and a token cannot use more than there are");
  return std::make_unique<Experts>(spec, width);
}

}  // namespace cohort
