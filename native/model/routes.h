// The experts that tokens use, as bytes outside the engine and as a tensor within it. See `RouteShape`.
#pragma once

#include "native/model/spec.h"

namespace cohort {

/// The routes of consecutive tokens.
using RouteBytes = std::vector<uint8_t>;

/// Throws unless `bytes` is empty, or has experts for so many tokens.
void requireRoutes(const RouteBytes& bytes, int64_t tokens, const RouteShape& shape);

/// [layers, T, perToken] as int32, from the address of each token's bytes. A token with null gets -1.
std::vector<int32_t> decodeRoutes(std::span<const uint8_t* const> tokens, const RouteShape& shape);
/// Writes one token's bytes, from `routes` [layers, T, perToken].
void encodeRoutes(std::span<const int32_t> routes, int64_t token, const RouteShape& shape, uint8_t* bytes);

}  // namespace cohort
