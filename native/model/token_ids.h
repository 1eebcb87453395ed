// Checks on flat arrays that come from outside the engine, made before anything indexes with them.
#pragma once

#include <algorithm>

#include "native/model/spec.h"
#include "native/torch.h"

namespace cohort {

inline void requireTokenIds(std::span<const int32_t> ids, const ModelSpec& spec) {
  require(std::ranges::all_of(ids, [&](int32_t id) { return id >= 0 && id < spec.vocabulary; }),
          "a token id is outside the model's vocabulary");
}

/// `offsets` must cut an array of `total` elements into consecutive pieces.
inline void requireOffsets(std::span<const int32_t> offsets, size_t total) {
  require(!offsets.empty() && offsets.front() == 0 && std::ranges::is_sorted(offsets) &&
              static_cast<size_t>(offsets.back()) == total,
          "offsets do not match their array");
}

}  // namespace cohort
