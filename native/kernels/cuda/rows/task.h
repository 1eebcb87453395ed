#pragma once

#include <variant>

#include "native/kernels/cuda/rows/layers.h"
#include "native/kernels/cuda/rows/logits.h"
#include "native/kernels/cuda/rows/paged.h"

namespace cohort::cuda {

using RowTask = std::variant<NormTask, NormBackwardTask, NormWeightTask, RopeTask, SwigluTask, SwigluBackwardTask,
                             DropoutTask, ScoreTask, ScoreBackwardTask, SampleTask, DecodeAttentionTask, MergeTask>;

}  // namespace cohort::cuda
