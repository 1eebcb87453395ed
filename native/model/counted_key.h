#pragma once

#include <cstdint>

namespace cohort {

/// Folds `value` into `key` with SplitMix64's finaliser. Keys made this way take the place of a generator's state.
inline uint64_t absorb(uint64_t key, uint64_t value) {
  uint64_t bits = (key ^ value) + 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace cohort
