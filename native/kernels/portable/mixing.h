#pragma once

#include "native/kernels/arguments.h"
#include "native/torch.h"

namespace cohort {

/// The 32-bit mixer of `kMixFirst`, on int64 elements below 2^32.
inline Tensor mix(Tensor bits) {
  constexpr int64_t kLow32 = 0xffffffff;
  bits = (bits.bitwise_xor(bits.bitwise_right_shift(16)) * int64_t{kMixFirst}).bitwise_and(kLow32);
  bits = (bits.bitwise_xor(bits.bitwise_right_shift(15)) * int64_t{kMixSecond}).bitwise_and(kLow32);
  return bits.bitwise_xor(bits.bitwise_right_shift(15));
}

}  // namespace cohort
