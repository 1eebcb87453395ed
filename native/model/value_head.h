// A scalar head on the hidden states: PPO's value estimate, or a reward model's score. It computes in float32.
#pragma once

#include "native/model/buckets.h"

namespace cohort {

void addValueHead(BucketLayout& root, int64_t width);
bool hasValueHead(const Bucket& root);

/// `root` is bucket 0 of the weights, and `hidden` is [T, D]. Returns [T].
Tensor valuesOf(const Bucket& root, const Tensor& hidden);
/// Adds to the head's `gradients`, and to `gradHidden`.
void valuesBackward(const Bucket& root, const Tensor& hidden, const Tensor& gradValues, const Bucket& gradients,
                    const Tensor& gradHidden);

/// nn.Linear's initialization: uniform in ±1 / sqrt(inputs). It does not depend on the sharding.
void initValueHeadWeights(const Buckets& masterWeights, uint64_t seed);

}  // namespace cohort
