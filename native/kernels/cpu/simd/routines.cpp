// Compiled once for each instruction set, which the build names in COHORT_ISA.
#include "native/kernels/cpu/simd/attention.h"
#include "native/kernels/cpu/simd/elementwise.h"
#include "native/kernels/cpu/simd/products.h"
#include "native/kernels/cpu/simd/vocabulary.h"

namespace cohort::cpu::COHORT_ISA {

constinit const Routines routines{
    .name = COHORT_ISA_NAME,
    .lanes = kLanes,
    .queryTile = kPanel,
    .transpose = transpose<false>,
    .packInput = packInput,
    .thinProduct = thinProduct,
    .attend = attend,
    .attendBackward = attendBackward,
    .rmsNorm = rmsNorm,
    .rmsNormBackward = rmsNormBackward,
    .rotate = rotate,
    .swiglu = swiglu,
    .swigluBackward = swigluBackward,
    .dropout = dropout,
    .summarize = summarize,
    .logitGradient = logitGradient,
    .draw = draw,
    .sumOfSquares = sumOfSquares,
    .adamw = adamw,
};

}  // namespace cohort::cpu::COHORT_ISA
