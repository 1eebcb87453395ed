#pragma once

#include <variant>

#include "native/kernels/cuda/rows/layers.h"
#include "native/kernels/cuda/rows/vocabulary.h"

namespace cohort::cuda {

using RowTask = std::variant<NormTask, NormBackwardTask, NormWeightTask, RotationTask, SwigluTask, SwigluBackwardTask,
                             DropoutTask, ScoreTask, ScoreBackwardTask, DrawTask>;

}  // namespace cohort::cuda
