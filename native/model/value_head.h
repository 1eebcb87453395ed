// One number for each hidden state: PPO's estimate of the return, or a reward model's score. It computes in float32.
#pragma once

#include "native/model/buckets.h"

namespace cohort {

/// `outer` is bucket 0 of the weights.
Tensor valuesOf(const Bucket& outer, const Tensor& hidden);
/// Adds to the head's `gradients`, and to `gradHidden`.
void valuesBackward(const Bucket& outer, const Tensor& hidden, const Tensor& gradValues, const Bucket& gradients,
                    const Tensor& gradHidden);

/// PyTorch's start for a linear layer: uniform within 1 / sqrt(inputs). It does not depend on how `masters` is sharded.
void drawValueHead(const Buckets& masters, uint64_t seed);

}  // namespace cohort
