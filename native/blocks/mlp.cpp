// The dense feed-forward: SwiGLU, or tanh GELU.
#include "native/blocks/linear.h"

namespace cohort {
namespace {

class Mlp final : public Block {
 public:
  Mlp(const MlpSpec& spec, int64_t width)
      : spec_(spec),
        up_("up", std::vector(spec.gated ? 2 : 1, spec.width), width, spec.bias, 2),
        down_("down", {width}, spec.width, spec.bias, 3) {}

  Declaration declare() const override {
    Declaration declared{.parameters = {},
                         .saved = {{{up_.outputs()}}},
                         .forwardScratch = spec_.width,
                         .backwardScratch = up_.outputs() + spec_.width};
    for (const Linear* linear : {&up_, &down_}) linear->declare(declared.parameters);
    return declared;
  }

  Activations activations(const BlockPass& pass, const Tensor& input) const override {
    return {up_.forward(pass, input)};
  }

  Tensor output(const BlockPass& pass, std::span<const Tensor> saved, const Tensor& residual) const override {
    return down_.forward(pass, activate(pass, saved[0]), residual);
  }

  Tensor backward(const BlockPass& pass, std::span<const Tensor> saved, const LazyInput& input,
                  const Tensor& gradOutput, const Bucket& gradients) const override {
    const Tensor& up = saved[0];
    Tensor grad = down_.backward(pass, [&] { return activate(pass, up); }, gradOutput, gradients);
    grad = spec_.gated ? pass.kernels.swigluBackward(grad, up) : pass.kernels.geluBackward(grad, up);
    return up_.backward(pass, input, grad, gradients);
  }

 private:
  Tensor activate(const BlockPass& pass, const Tensor& up) const {
    return spec_.gated ? pass.kernels.swiglu(up) : pass.kernels.gelu(up);
  }

  MlpSpec spec_;
  Linear up_, down_;
};

}  // namespace

std::unique_ptr<const Block> makeBlock(const MlpSpec& spec, int64_t width, const NormSpec&) {
  requireSizes({spec.width});
  return std::make_unique<Mlp>(spec, width);
}

}  // namespace cohort
