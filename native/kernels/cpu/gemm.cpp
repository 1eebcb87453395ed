#include <ATen/core/dispatch/Dispatcher.h>

#include "native/kernels/cpu/cpu_kernels.h"
#include "native/kernels/cpu/parallel.h"

namespace cohort::cpu {
namespace {

/// Below this depth, as in LoRA's second product, the small-M GEMM would spend most of its time transposing results.
constexpr int64_t kLeastSmallMDepth = 64;
/// The least work that is worth a thread, in multiply-adds. Reading a weight costs about as much as 8.
constexpr int64_t kWorkPerThread = 1 << 20, kReadCost = 8;

/// `forEachRange`, with ranges that start at a multiple of `block`.
template <typename Body>
void forEachBlockRange(int64_t count, int64_t block, int64_t grain, Body body) {
  forEachRange(divideUp(count, block), divideUp(grain, block), [&](Span blocks) {
    body(Span{blocks.start * block, std::min(blocks.end() * block, count) - blocks.start * block});
  });
}

template <typename T>
Matrix<T> matrixOf(const Tensor& tensor) {
  return {firstOf<T>(tensor), tensor.stride(0)};
}

/// output = a b + bias + residual, where b may be a transposed view.
template <typename T, typename Output = T>
MatrixProduct<T, Output> productOf(const Tensor& output, const Tensor& a, const Tensor& b, const Tensor& bias,
                                   const Tensor& residual) {
  const bool isTransposed = b.stride(0) == 1;
  TORCH_INTERNAL_ASSERT(!residual.defined() || residual.size(0) == 1 || residual.stride(0) == output.stride(0));
  return {.a = matrixOf<const T>(a),
          .b = matrixOf<const T>(isTransposed ? b.t() : b),
          .bIsTransposed = isTransposed,
          .depth = a.size(1),
          .output = matrixOf<Output>(output),
          .bias = elements<T>(bias),
          .residual = residual.defined() ? firstOf<Output>(residual) : nullptr};
}

template <typename T>
int64_t wordsOf(int64_t elements) {
  return divideUp(elements * sizeof(T), sizeof(float));
}

/// Gives each thread one range of the weights, so that it reads one stream.
void forEachWeightRange(at::IntArrayRef shape, int64_t depth, const auto& body) {
  forEachBlockRange(shape[1], kSmallMBlock, divideUp(kWorkPerThread, std::max(shape[0], kReadCost) * depth), body);
}

template <typename T>
void runSmallM(const TypedRoutines<T>& routines, const MatrixProduct<T>& product, at::IntArrayRef shape,
               int64_t lanes) {
  constexpr int64_t kPiece = 64;
  const int64_t rows = shape[0], depth = product.depth;
  const Tensor packed =
      rows > lanes / 2 ? at::empty({wordsOf<T>(depth) * divideUp(rows, lanes) * lanes}, at::kFloat) : Tensor();
  float* panels = floats(packed);
  if (panels) {
    forEachBlockRange(depth, kPiece, divideUp(kWorkPerThread, 2 * kReadCost * rows),
                      [&](Span range) { routines.packInput(product, rows, range, panels); });
  }
  forEachWeightRange(shape, depth, [&](Span range) { routines.smallMGemm(product, rows, range, panels); });
}

/// Divides the output into tasks for `gemm`, each with a range of rows and some panels of columns.
template <typename T, typename Output>
void runPacked(void (*gemm)(const MatrixProduct<T, Output>&, Span, Span, float*),
               const MatrixProduct<T, Output>& product, at::IntArrayRef shape, int64_t panel) {
  // Each range of rows packs its panels again, so it should not be short. Both are whole numbers of any tile.
  constexpr int64_t kFewestRows = 192, kRowUnit = 24;
  const int64_t rows = shape[0], columns = shape[1], panels = divideUp(columns, panel), threads = at::get_num_threads();
  const int64_t enoughTasks = 8 * threads, words = wordsOf<T>(product.depth);
  if (rows == 0) return;
  int64_t ranges = divideUp(rows, kPackedRows);
  while (ranges * panels < enoughTasks && ranges * panels % threads != 0 && rows / (ranges + 1) >= kFewestRows)
    ++ranges;
  const int64_t length = divideUp(rows, ranges * kRowUnit) * kRowUnit;
  // A shallow product takes many panels at once, so that it writes long runs of each row.
  const int64_t grain = divideUp(kWorkPerThread, length * panel * product.depth);
  const int64_t together =
      std::max<int64_t>(1, std::min(std::max(grain, ranges * panels / enoughTasks), kPackedWords / words));
  const int64_t width = together * panel, across = divideUp(columns, width);
  const Tensor scratch = at::empty({threads, (kPackedRows + kPackedWords) * panel}, at::kFloat);
  const Matrix<float> space = matrixOf<float>(scratch);
  const auto run = [&](int64_t task) {
    const int64_t row = task / across * length, column = task % across * width;
    gemm(product, {row, std::min(length, rows - row)}, {column, std::min(width, columns - column)},
         space.data + at::get_thread_num() * space.stride);
  };
  forEachTask(divideUp(rows, length) * across, run, divideUp(grain, together));
}

}  // namespace

Tensor oneDnnLinear(const Tensor& x, const Tensor& w, const Tensor& bias) {
  static const auto linear = c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  const c10::IValue optionalBias = bias.defined() ? c10::IValue(bias) : c10::IValue();
  std::vector<c10::IValue> stack{x, w, optionalBias, "none", c10::List<std::optional<at::Scalar>>(), ""};
  linear.callBoxed(stack);
  return stack.front().toTensor();
}

void CpuKernels::multiply(const Tensor& output, const Tensor& a, const Tensor& b, const Tensor& bias,
                          const Tensor& residual) const {
  withRoutinesFor(a, [&]<typename T>(const TypedRoutines<T>& routines) {
    const MatrixProduct<T> product = productOf<T>(output, a, b, bias, residual);
    const bool streams = product.bIsTransposed && product.b.stride == product.depth;
    if (streams && a.size(0) <= kMaxSmallM && product.depth >= kLeastSmallMDepth) {
      runSmallM(routines, product, output.sizes(), routines_.lanes);
    } else {
      runPacked(routines.packedGemm, product, output.sizes(), routines_.panel);
    }
  });
}

Tensor CpuKernels::linear(const Tensor& x, const Tensor& w, const Tensor& bias, const Tensor& residual) const {
  const GemmBackend backend = x.size(0) <= kMaxSmallM ? GemmBackend::Packed : backendFor(w);
  if (backend == GemmBackend::Blas) return Kernels::linear(x, w, bias, residual);
  if (backend == GemmBackend::OneDnn) {
    Tensor output = oneDnnLinear(x, w, bias);
    return residual.defined() ? output.add_(residual) : output;
  }
  const Tensor output = at::empty({x.size(0), w.size(0)}, x.options());
  multiply(output, x, w.t(), bias, residual);
  return output;
}

void CpuKernels::linearInto(const Tensor& output, const Tensor& x, const WeightMatrix& w, const Tensor& bias,
                            const Tensor& residual) const {
  const bool isSmall = x.size(0) <= kMaxSmallM;
  if (!isSmall || w.format() == WeightFormat::Plain) {
    const Tensor values = dequantize(w, x.scalar_type());
    if (isSmall || backendFor(x) == GemmBackend::Packed) return multiply(output, x, values.t(), bias, residual);
    return void(output.copy_(linear(x, values, bias, residual)));
  }
  withRoutinesFor(x, [&]<typename T>(const TypedRoutines<T>& routines) {
    const MatrixProduct<T> product{matrixOf<const T>(x), {nullptr, w.columns}, true, w.columns, matrixOf<T>(output),
                                   elements<T>(bias),    elements<T>(residual)};
    const WeightData data = w.data();
    forEachWeightRange(output.sizes(), w.columns, [&](Span range) {
      const Tensor scratch = at::empty({kSmallMBlock * wordsOf<T>(w.columns)}, at::kFloat);
      routines.quantizedGemm(product, data, output.size(0), range, static_cast<T*>(scratch.data_ptr()));
    });
  });
}

Tensor CpuKernels::quantizedLinear(const Tensor& x, const WeightMatrix& w, const Tensor& bias,
                                   const Tensor& residual) const {
  const Tensor output = x.new_empty({x.size(0), w.rows()});
  linearInto(output, x, w, bias, residual);
  return output;
}

void CpuKernels::addLinear(const Tensor& output, const Tensor& x, const Tensor& w) const {
  if (x.size(0) > kMaxSmallM && backendFor(w) != GemmBackend::Packed) return Kernels::addLinear(output, x, w);
  multiply(output, x, w.t(), {}, output);
}

Tensor CpuKernels::linearInputGradient(const Tensor& gradOutput, const Tensor& w) const {
  if (backendFor(w) == GemmBackend::Blas) return Kernels::linearInputGradient(gradOutput, w);
  if (backendFor(w) == GemmBackend::OneDnn) return oneDnnLinear(gradOutput, w.t());
  const Tensor gradInput = at::empty({gradOutput.size(0), w.size(1)}, gradOutput.options());
  multiply(gradInput, gradOutput, w, {}, {});
  return gradInput;
}

void CpuKernels::addLinearWeightGradient(const Tensor& gradW, const Tensor& gradOutput, const Tensor& x) const {
  const GemmBackend backend = backendFor(x);
  const int64_t tokens = x.size(0), outputs = gradW.size(0);
  if (tokens == 0) return;
  // The left operand has to be transposed, and a library's result cannot be added to float32 as it is made. Working on
  // a band of rows at a time keeps both the copy and the result in cache.
  constexpr int64_t kBand = 2 * kPackedRows, kStrip = 32;
  for (int64_t first = 0; first < outputs; first += kBand) {
    const int64_t band = std::min(kBand, outputs - first);
    const Tensor sums = gradW.narrow(0, first, band), grad = gradOutput.narrow(1, first, band);
    if (backend == GemmBackend::Blas) {
      Kernels::addLinearWeightGradient(sums, grad, x);
      continue;
    }
    withRoutinesFor(x, [&]<typename T>(const TypedRoutines<T>& routines) {
      // An odd number of cache lines keeps neighbouring rows in different cache sets.
      constexpr int64_t kLine = 64 / sizeof(T);
      const int64_t stride = backend == GemmBackend::Packed ? (divideUp(tokens, kLine) | 1) * kLine : tokens;
      const Tensor transposed = at::empty({band, stride}, x.options()).narrow(1, 0, tokens);
      const Matrix<const T> from = matrixOf<const T>(grad);
      const Matrix<T> to = matrixOf<T>(transposed);
      forEachBlockRange(band, kStrip, divideUp(kWorkPerThread, kReadCost * tokens), [&](Span columns) {
        routines.transpose({from.data + columns.start, from.stride}, tokens, columns.length,
                           {to.data + columns.start * to.stride, to.stride});
      });
      if (backend == GemmBackend::OneDnn) return void(sums.add_(oneDnnLinear(transposed, x.t())));
      runPacked(routines.packedGemmToFloat, productOf<T, float>(sums, transposed, x, {}, sums), sums.sizes(),
                routines_.panel);
    });
  }
}

}  // namespace cohort::cpu
