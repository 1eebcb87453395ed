// One token's routing, and the sum of its experts' outputs.
#pragma once

#include "native/kernels/cpu/simd/bfloat16.h"

namespace cohort::cpu {
namespace {

template <typename T>
void route(const T* logits, int64_t experts, int64_t count, bool renormalizes, float* scratch, int32_t* routes,
           float* weights) {
  if (routes[0] < 0) {
    // An insertion sort of the best so far. A NaN displaces nothing, so the routes are always distinct experts.
    for (int64_t expert = 0; expert < experts; ++expert) {
      const float logit = toFloat(logits[expert]);
      int64_t place = smaller(expert, count);
      for (; place > 0 && logit > scratch[place - 1]; --place) {
        if (place < count) scratch[place] = scratch[place - 1], routes[place] = routes[place - 1];
      }
      if (place < count) scratch[place] = logit, routes[place] = expert;
    }
  }
  const int64_t size = renormalizes ? count : experts;
  float largest = -kInfinity;
  for (int64_t i = 0; i < size; ++i)
    largest = larger(scratch[i] = toFloat(logits[renormalizes ? routes[i] : i]), largest);
  Floats total{};
  forEachVector(size, [&](int64_t i, int64_t n) {
    const Floats power = filled(exponential(load(scratch + i, n) - largest), n, 0);
    store(scratch + i, power, n);
    total += power;
  });
  const float sum = sumOf(total);
  for (int64_t i = 0; i < count; ++i) weights[i] = scratch[renormalizes ? i : routes[i]] / sum;
}

template <typename T>
void combineExperts(const T* x, int64_t width, const int64_t* rows, const float* weights, int64_t count,
                    const T* residual, T* output) {
  forEachVector(width, [&](int64_t i, int64_t n) {
    Floats sum{};
    for (int64_t j = 0; j < count; ++j) sum += load(x + rows[j] * width + i, n) * (weights ? weights[j] : 1);
    store(output + i, residual ? sum + load(residual + i, n) : sum, n);
  });
}

}  // namespace
}  // namespace cohort::cpu
