#include "native/vision/patches.h"

namespace cohort {
namespace {

/// Bidirectional attention among the patches of a range of vision tokens.
AttentionSegment bidirectional(int64_t firstToken, int64_t endToken) {
  const Span patches{4 * firstToken, 4 * (endToken - firstToken)};
  return {patches, patches};
}

/// Returns the vision tokens' indexes, window by window. Windows are tiled from the top left, and those at the edges
/// are smaller.
std::vector<int64_t> orderByWindow(Grid grid, int64_t window, AttentionLayout& windows) {
  std::vector<int64_t> order;
  for (int64_t pair = 0; pair < grid.pairs; ++pair) {
    for (int64_t top = 0; top < grid.rows; top += window) {
      for (int64_t left = 0; left < grid.columns; left += window) {
        const int64_t first = std::ssize(order);
        for (int64_t row = top; row < std::min(top + window, grid.rows); ++row) {
          for (int64_t column = left; column < std::min(left + window, grid.columns); ++column) {
            order.push_back((pair * grid.rows + row) * grid.columns + column);
          }
        }
        windows.segments.push_back(bidirectional(first, std::ssize(order)));
      }
    }
  }
  return order;
}

}  // namespace

Patches::Patches(const Picture& picture, const TowerSpec& tower, const Kernels& kernels, at::TensorOptions activations)
    : picture_(picture), tower_(tower), grid_(picture, tower), activations_(activations) {
  AttentionLayout windows, frames;
  const std::vector<int64_t> order =
      orderByWindow(grid_, tower.window > 0 ? tower.window : std::max(grid_.rows, grid_.columns), windows);
  const int64_t perPair = grid_.rows * grid_.columns;
  for (int64_t pair = 0; pair < grid_.pairs; ++pair)
    frames.segments.push_back(bidirectional(pair * perPair, (pair + 1) * perPair));
  std::vector<float> rows, columns;
  for (const int64_t merged : order) {
    for (int64_t patch = 0; patch < 4; ++patch) {
      rows.push_back(2 * (merged % perPair / grid_.columns) + patch / 2);
      columns.push_back(2 * (merged % grid_.columns) + patch % 2);
    }
  }
  const at::Device device = activations.device();
  order_ = toTensor(order, device), rows_ = toTensor(rows, device), columns_ = toTensor(columns, device);

  const Tensor frequencies = toTensor(tower.frequencies, device);
  const Tensor angles = at::cat({at::outer(rows_, frequencies), at::outer(columns_, frequencies)}, 1);
  const HeadFormat heads = headFormatOf(tower.layers, activations.dtype().toScalarType());
  frames_ = {kernels.planAttention(std::move(frames), heads), angles.cos(), angles.sin(), {}};
  if (tower.window > 0) windows_ = {kernels.planAttention(std::move(windows), heads), frames_.cos, frames_.sin, {}};
}

Tensor Patches::pixels() const {
  const int64_t side = tower_.patch;
  const at::Device device = activations_.device();
  void* bytes = const_cast<uint8_t*>(picture_.pixels.data());
  Tensor frames = at::from_blob(bytes, {picture_.frames, picture_.height, picture_.width, 3}, at::kByte).to(device);
  if (picture_.frames % 2 == 1) frames = at::cat({frames, frames.narrow(0, picture_.frames - 1, 1)});
  // Permutes to [frame pair, token row, token column, patch row, patch column, channel, frame, y, x].
  const Tensor visionTokens = frames.view({grid_.pairs, 2, grid_.rows, 2, side, grid_.columns, 2, side, 3})
                                  .permute({0, 2, 5, 3, 6, 8, 1, 4, 7})
                                  .reshape({grid_.visionTokens(), 4, 3, -1});
  const auto perChannel = [&](const std::vector<float>& values) { return toTensor(values, device).view({3, 1}) * 255; };
  const Tensor scaled =
      fromPromptOrder(visionTokens).to(at::kFloat).sub_(perChannel(tower_.mean)).div_(perChannel(tower_.std));
  return scaled.view({4 * grid_.visionTokens(), -1}).to(activations_);
}

std::vector<std::pair<Tensor, Tensor>> Patches::corners() const {
  const int64_t last = tower_.positionSide - 1;
  const auto neighbours = [&](const Tensor& places, int64_t visionTokens) {
    const Tensor point = places * (static_cast<double>(last) / (2 * visionTokens - 1)),
                 low = point.floor().clamp_max(last);
    return std::array{std::pair{low, 1 - (point - low)}, std::pair{(low + 1).clamp_max(last), point - low}};
  };
  std::vector<std::pair<Tensor, Tensor>> all;
  for (const auto& [row, rowShare] : neighbours(rows_, grid_.rows)) {
    for (const auto& [column, columnShare] : neighbours(columns_, grid_.columns)) {
      all.emplace_back((row * tower_.positionSide + column).to(at::kLong), (rowShare * columnShare).unsqueeze(1));
    }
  }
  return all;
}

void Patches::addLearnedPositions(const Tensor& x, const Tensor& table) const {
  const Tensor sum = at::zeros_like(x, at::kFloat);
  for (const auto& [entries, shares] : corners()) sum.add_(table.index_select(0, entries) * shares);
  x.add_(sum);
}

void Patches::addLearnedPositionGradient(const Tensor& gradTable, const Tensor& gradX) const {
  for (const auto& [entries, shares] : corners()) gradTable.index_add_(0, entries, gradX * shares);
}

}  // namespace cohort
