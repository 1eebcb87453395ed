// What the microbenchmarks share: the setting they run in, a clock, and one row of results.
#pragma once

#include <functional>
#include <optional>

#include "native/engine.h"

namespace cohort::bench {

/// The most that this machine was seen to do, in this run.
struct Limits {
  double flops = 0, largeProductFlops = 0;
  /// Bytes a second: reading alone, and reading and writing together.
  double reads = 0, updates = 0;
};

/// The least that a job needs. `bytes` go to or from main memory.
struct Work {
  double flops = 0, bytes = 0;
  bool writes = false;
};

struct Row {
  std::string name;
  Work work;
  double seconds = 0;
  std::optional<double> plainSeconds = {};
  bool isAgainstLargeProduct = false;
};

struct Bench {
  Placement placement;
  /// SmolLM2-135M's shape, or on a GPU Qwen2.5-0.5B's.
  ModelSpec spec;
  std::shared_ptr<const Kernels> tuned, plain;
  /// Only rows whose names hold this are measured.
  std::string only;
  std::vector<Row> rows = {};

  bool wants(const std::string& name) const { return name.find(only) != std::string::npos; }
  Tensor values(at::IntArrayRef shape) const { return random(shape, placement.activationType()); }
  Tensor weights(at::IntArrayRef shape) const { return random(shape, placement.dtype); }
  Tensor random(at::IntArrayRef shape, at::ScalarType type) const;

  double secondsOf(const std::function<void()>& job) const;
  /// Of several runs: whatever else the machine does can only add time.
  double fastestOf(const std::function<void()>& job) const;
  /// Adds a row for `job` with the tuned kernels. libtorch's time is that with the portable ones, or that of `builtIn`,
  /// its own operator for the same result, if that is faster.
  void compare(const std::string& name, Work work, const std::function<void(const Kernels&)>& job,
               const std::function<void()>& builtIn = {});
};

/// Larger than any cache, so that data of this size has to come from main memory.
inline constexpr int64_t kUncachedBytes = 512 << 20;

Limits measureLimits(const Bench& bench);
void measureProducts(Bench& bench);
void measureAttention(Bench& bench);
void measureSweeps(Bench& bench);
void measureCollectives(Bench& bench);
void measureDecode(Bench& bench);
void measureUpdate(Bench& bench);

}  // namespace cohort::bench
