// A whole model's buckets. Bucket 0, the root, holds the embeddings, the final norm and the heads. Bucket n + 1 holds
// layer n, and the stages of a vision tower follow as further layers.
#pragma once

#include "native/blocks/block.h"

namespace cohort {

/// What each bucket declares, without any adapter. Throws if `spec` is invalid.
std::vector<Declaration> declarationsOf(const ModelSpec& spec);

/// `dtype` matters only if the model is quantised.
Layouts layoutOf(const ModelSpec& spec, int64_t ranks = 1, at::ScalarType dtype = at::kFloat);
/// The layout of the trainable parameters: the adapter if there is one, otherwise the model. It omits a frozen vision
/// tower.
Layouts trainedLayoutOf(const ModelSpec& spec, int64_t ranks = 1);
/// Null if the bucket has none.
const AdapterSpec* adapterOf(const ModelSpec& spec, int64_t bucket);

}  // namespace cohort
