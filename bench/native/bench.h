// What the microbenchmarks share: their settings, timing helpers and result rows.
#pragma once

#include <functional>
#include <optional>

#include "native/engine.h"

namespace cohort::bench {

/// The roofline: peak FLOP/s and memory bandwidth as measured in this run.
struct Limits {
  double flops = 0, largeGemmFlops = 0;
  /// Memory bandwidth in bytes per second: read-only, and read plus write.
  double reads = 0, updates = 0;
};

/// The minimum work that a job requires. `bytes` counts main-memory traffic.
struct Work {
  double flops = 0, bytes = 0;
  bool writes = false;
};

struct Row {
  std::string name;
  Work work;
  double seconds = 0;
  std::optional<double> portableSeconds = {};
  bool isAgainstLargeGemm = false;
};

struct Bench {
  Placement placement;
  /// SmolLM2-135M's shape, or on a GPU Qwen3-1.7B's.
  ModelSpec spec;
  std::shared_ptr<const Kernels> tuned, plain;
  /// Only rows whose names contain this are measured.
  std::string only;
  std::vector<Row> rows = {};

  bool wants(const std::string& name) const { return name.find(only) != std::string::npos; }
  Tensor values(at::IntArrayRef shape) const { return random(shape, placement.dtype); }
  Tensor weights(at::IntArrayRef shape) const { return random(shape, placement.dtype); }
  Tensor random(at::IntArrayRef shape, at::ScalarType type) const;

  double secondsOf(const std::function<void()>& job) const;
  /// The minimum over several runs, since other load on the machine can only add time.
  double fastestOf(const std::function<void()>& job) const;
  /// Adds a row that times `job` with the tuned kernels. The libtorch baseline is the faster of the portable kernels
  /// and `builtIn`, libtorch's own operator for the same result.
  void compare(const std::string& name, Work work, const std::function<void(const Kernels&)>& job,
               const std::function<void()>& builtIn = {});
};

/// Larger than any cache, so that data of this size has to come from main memory.
inline constexpr int64_t kUncachedBytes = 512 << 20;

Limits measureLimits(const Bench& bench);
void measureGemms(Bench& bench);
void measureAttention(Bench& bench);
void measureRowKernels(Bench& bench);
void measureBlocks(Bench& bench);
void measureCollectives(Bench& bench);
void measureDecode(Bench& bench);
void measureUpdate(Bench& bench);

}  // namespace cohort::bench
