// Compiled once for each instruction set, which the build names in COHORT_ISA.
#include "native/kernels/cpu/simd/attention.h"
#include "native/kernels/cpu/simd/delta_net.h"
#include "native/kernels/cpu/simd/elementwise.h"
#include "native/kernels/cpu/simd/experts.h"
#include "native/kernels/cpu/simd/gemm.h"
#include "native/kernels/cpu/simd/logits.h"
#include "native/kernels/cpu/simd/quantized_gemm.h"

namespace cohort::cpu::COHORT_ISA {
namespace {

template <typename T>
constexpr TypedRoutines<T> kTyped{
    .transpose = transpose<T>,
    .packInput = packInput<T>,
    .smallMGemm = smallMGemm<T>,
    .packedGemm = packedGemm<T, T>,
    .packedGemmToFloat = packedGemm<T, float>,
    .attend = attend<T>,
    .attendBackward = attendBackward<T>,
    .add = add<T>,
    .rmsNorm = rmsNorm<T>,
    .rmsNormBackward = rmsNormBackward<T>,
    .applyRope = applyRope<T>,
    .swiglu = swiglu<T>,
    .swigluBackward = swigluBackward<T>,
    .gelu = gelu<T>,
    .geluBackward = geluBackward<T>,
    .gate = gate<T>,
    .gateBackward = gateBackward<T>,
    .dropout = dropout<T>,
    .dequantize = dequantize<T>,
    .quantizedGemm = quantizedGemm<T>,
    .quantizeNf4 = quantizeNf4<T>,
    .convolve = convolve<T>,
    .convolveBackward = convolveBackward<T>,
    .tapsBackward = tapsBackward<T>,
    .sweep = sweep<T>,
    .sumSweeps = sumSweeps<T>,
    .route = route<T>,
    .combineExperts = combineExperts<T>,
    .scoreToken = scoreToken<T>,
    .logitGradient = logitGradient<T>,
    .sampleToken = sampleToken<T>,
};

}  // namespace

constinit const Routines routines{
    .name = COHORT_ISA_NAME,
    .lanes = kLanes,
    .panel = kPanel,
    .hasBfloat16Dot = kHasBfloat16Dot,
    .float32 = kTyped<float>,
    .bfloat16 = kTyped<Bfloat16>,
    .sumOfSquares = sumOfSquares,
    .adamw = adamw,
};

}  // namespace cohort::cpu::COHORT_ISA
