// The CUDA back end's attention on random layouts, compared with the portable kernel on the CPU.
#include <numeric>
#include <random>

#include "native/kernels/cuda/cuda_kernels.h"
#include "native/kernels/cuda/tree_plan.h"
#include "test/native/check.h"
#include "test/native/cuda/traffic.h"

namespace cohort::test {
namespace {

using cuda::TileKind;

class RandomLayouts {
 public:
  explicit RandomLayouts(unsigned seed) : random_(seed) { at::manual_seed(seed); }

  int64_t between(int64_t least, int64_t most) { return least + random_() % (most - least + 1); }

  /// `rows` sequences under shared pages of any depth. One in three has up to `maxQueries` queries, the rest one.
  AttentionLayout paged(int64_t rows, int64_t pageSize, int64_t maxQueries, int64_t maxKeys) {
    layout_ = {{}, {}, pageSize};
    queries_ = 0;
    addRows(rows, maxQueries, maxKeys);
    std::iota(layout_.pages.begin(), layout_.pages.end(), 1);
    std::ranges::shuffle(layout_.pages, random_);
    return layout_;
  }

  /// A forest of prefix trees, as training packs them.
  AttentionLayout trees(int64_t depth, int64_t longestNode) {
    longestNode_ = longestNode;
    layout_ = {};
    queries_ = 0;
    for (int64_t roots = between(1, 3); roots > 0; --roots) addNode(roots == 1 ? depth : between(0, depth));
    return layout_;
  }

 private:
  Span takePages(int64_t keys) {
    const Span span{std::ssize(layout_.pages) * layout_.pageSize, keys};
    layout_.pages.resize((span.end() + layout_.pageSize - 1) / layout_.pageSize);
    return span;
  }

  /// Adds a shared segment over the queries that `addChildren` adds.
  void addShared(Span keys, const std::function<void()>& addChildren) {
    const size_t index = layout_.segments.size();
    layout_.segments.push_back({{queries_, 0}, keys});
    addChildren();
    Span& queries = layout_.segments[index].queries;
    queries.length = queries_ - queries.start;
  }

  void addLeaf(int64_t queries, Span keys) {
    layout_.segments.push_back({{queries_, queries}, keys, true});
    queries_ += queries;
  }

  void addRows(int64_t rows, int64_t maxQueries, int64_t maxKeys) {
    while (rows > 0) {
      const int64_t some = between(1, rows), sharedKeys = between(1, 130) / layout_.pageSize * layout_.pageSize;
      if (sharedKeys > 0 && sharedKeys + maxQueries < maxKeys && between(0, 3) > 0) {
        addShared(takePages(sharedKeys), [&] { addRows(some, maxQueries, maxKeys - sharedKeys); });
        rows -= some;
      } else {
        const int64_t queries = between(0, 2) > 0 ? 1 : between(1, maxQueries);
        addLeaf(queries, takePages(between(queries, between(0, 2) > 0 ? std::min(maxKeys, queries + 20) : maxKeys)));
        --rows;
      }
    }
  }

  void addNode(int64_t depth) {
    const Span tokens{queries_, between(0, 2) > 0 ? between(1, longestNode_) : 1};
    addLeaf(tokens.length, tokens);
    if (depth == 0) return;
    addShared(tokens, [&] {
      for (int64_t left = between(1, 3); left > 0; --left) addNode(left == 1 ? depth - 1 : between(0, depth - 1));
    });
  }

  std::mt19937 random_;
  AttentionLayout layout_;
  int64_t queries_ = 0, longestNode_ = 0;
};

Tensor onCpu(const Tensor& tensor) { return tensor.cpu().to(at::kFloat); }
Qkv onCpu(const Qkv& inputs) { return {onCpu(inputs.q), onCpu(inputs.k), onCpu(inputs.v)}; }

/// Queries among other heads, and head-major pools of `pages` pages in which every slot outside the layout is NaN.
Qkv pagedInputs(const AttentionLayout& layout, const HeadFormat& heads, int64_t pages) {
  const std::vector<int64_t> slots = layout.slotsOf(layout.segments);
  const auto pool = [&] {
    return at::full({heads.keyHeads, pages * layout.pageSize, heads.size}, NAN)
        .index_copy_(1, toTensor(slots, at::kCPU), at::randn({heads.keyHeads, std::ssize(slots), heads.size}))
        .to(testDevice(), heads.dtype)
        .transpose(0, 1);
  };
  const Tensor q = 2 * at::randn({layout.queries(), heads.heads + 2, heads.size});
  return {q.to(testDevice(), heads.dtype).narrow(1, 0, heads.heads), pool(), pool()};
}

void checkForward(const AttentionResult& actual, const Qkv& inputs, const AttentionLayout& layout) {
  const bool exact = inputs.q.scalar_type() == at::kFloat;
  const AttentionResult expected = Kernels().attend(onCpu(inputs), layout);
  checkClose(onCpu(actual.output), expected.output, exact ? 2e-5 : 1e-2);
  checkClose(onCpu(actual.logSumExp), expected.logSumExp, exact ? 2e-5 : 1e-3);
}

void checkPaged(const Kernels& kernels, const HeadFormat& heads, const AttentionLayout& layout) {
  const Qkv inputs = pagedInputs(layout, heads, std::ssize(layout.pages) + 1);
  checkForward(kernels.planAttention(layout, heads)->forward(inputs), inputs, layout);
}

/// The test GPU's kernels, with counts of their launches.
struct CountedKernels {
  std::array<int64_t, cuda::kTileKinds> flashInfer = {};
  /// By the index of the task.
  std::array<int64_t, std::variant_size_v<cuda::Task>> ours = {};
  cuda::Runtime runtime = cuda::runtimeOf(testDevice());

  CountedKernels() {
    runtime.launchFlashInfer = [this, launch = runtime.launchFlashInfer](TileKind kind, const cuda::PagedCall& call) {
      ++flashInfer[static_cast<int>(kind)];
      launch(kind, call);
    };
    runtime.launch = [this, launch = runtime.launch](const cuda::Task& task) {
      const auto* sum = std::get_if<cuda::TreeSumTask>(&task);
      ours[task.index()] += !sum || sum->tileCount > 0;
      launch(task);
    };
  }

  template <typename Kind>
  int64_t count() const {
    return ours[cuda::Task(Kind{}).index()];
  }
};

constexpr int64_t kPageSizes[] = {16, 1, 4, 32, 5};

GPU_TEST("FlashInfer's attention matches on random paged layouts") {
  CountedKernels counted;
  for (int trial = 0; trial < 42; ++trial) {
    const Context context("trial ", trial);
    RandomLayouts random(trial);
    const int64_t keyHeads = 1 + trial / 2 % 2, ratio = std::array{7, 1, 3, 2, 20, 4, 8}[trial % 7];
    counted.runtime.multiprocessors = trial % 4 == 3 ? 2 : 132;
    cuda::CudaKernels kernels(counted.runtime);
    for (const char* ours : {"decode-attention", "plain-decode-attention"}) kernels.disable(ours, "");
    checkPaged(kernels, {at::kBFloat16, 64 << trial % 3, ratio * keyHeads, keyHeads},
               random.paged(random.between(1, 9), kPageSizes[trial % 5], trial % 2 ? 45 : 4, 400));
  }
  for (const TileKind kind : {TileKind::Shared, TileKind::Causal})
    EXPECT(counted.flashInfer[static_cast<int>(kind)] >= 10);
}

GPU_TEST("decode attention on tensor cores matches on random paged layouts") {
  CountedKernels counted;
  for (int trial = 0; trial < 42; ++trial) {
    const Context context("trial ", trial);
    RandomLayouts random(trial);
    const int64_t keyHeads = 1 + trial / 2 % 2, ratio = std::array{7, 1, 3, 2, 20, 4, 8}[trial % 7];
    counted.runtime.multiprocessors = trial % 4 == 3 ? 1 : 132;
    checkPaged(cuda::CudaKernels(counted.runtime), {at::kBFloat16, 64 << trial % 3, ratio * keyHeads, keyHeads},
               random.paged(random.between(1, 12), kPageSizes[trial % 5], 1, 400));
  }
  EXPECT(counted.count<cuda::DecodeTask>() == 42);
}

GPU_TEST("plain decode attention matches on random paged layouts") {
  CountedKernels counted;
  counted.runtime.hasBfloat16 = false;
  for (int trial = 0; trial < 30; ++trial) {
    const Context context("trial ", trial);
    RandomLayouts random(trial);
    const int64_t keyHeads = 1 + trial / 2 % 2, size = std::array{16, 64, 12, 80, 256}[trial % 5];
    checkPaged(cuda::CudaKernels(counted.runtime),
               {trial % 2 ? at::kBFloat16 : at::kFloat, size, (1 + trial % 3) * keyHeads, keyHeads},
               random.paged(random.between(1, 6), kPageSizes[trial % 5], 1, 300));
  }
  EXPECT(counted.count<cuda::PlainDecodeTask>() == 30);
}

GPU_TEST("gathered attention matches on random paged layouts") {
  cuda::Runtime runtime = cuda::runtimeOf(testDevice());
  runtime.launch = nullptr;
  const TrafficCounter counter;
  for (int trial = 0; trial < 20; ++trial) {
    const Context context("trial ", trial);
    RandomLayouts random(trial);
    const int64_t before = traffic.flashCalls, keyHeads = 1 + trial / 2 % 2;
    checkPaged(cuda::CudaKernels(runtime),
               {trial % 2 ? at::kBFloat16 : at::kFloat, 32, (1 + trial % 3) * keyHeads, keyHeads},
               random.paged(random.between(1, 12), kPageSizes[trial % 5], trial < 4 ? 1 : 300, 600));
    EXPECT((traffic.flashCalls > before) == (trial % 2 == 1));
  }
}

GPU_TEST("a captured decode step is replayed with other paged layouts") {
  const cuda::CudaKernels kernels(cuda::runtimeOf(testDevice()));
  const DecodeBounds bounds{8, 320, 16};
  const int64_t pages = bounds.rows * bounds.keys / bounds.pageSize + 1;
  for (const HeadFormat& heads : {HeadFormat{at::kBFloat16, 64, 6, 2}, {at::kFloat, 16, 4, 2}}) {
    const Context context(heads.dtype);
    RandomLayouts random(1);
    const auto capturer = kernels.graphCapturer(heads);
    const auto attention = capturer->planDecode(bounds);
    const auto nextLayout = [&] { return random.paged(bounds.rows, bounds.pageSize, 1, bounds.keys); };
    const AttentionLayout first = nextLayout();
    const Qkv inputs = pagedInputs(first, heads, pages);
    attention->update(first);
    const AttentionResult result = attention->forward(inputs);
    const GraphReplay replay = capturer->capture([&] {
      const auto [output, logSumExp] = attention->forward(inputs);
      result.output.copy_(output), result.logSumExp.copy_(logSumExp);
    });

    std::vector<std::pair<AttentionLayout, Qkv>> steps;
    for (int step = 0; step < 8; ++step) {
      const AttentionLayout layout = nextLayout();
      steps.emplace_back(layout, pagedInputs(layout, heads, pages));
    }
    // Nothing waits between the steps, so a staging buffer that is reused too early gives a step the next one's plan.
    std::vector<AttentionResult> results;
    for (const auto& [layout, fresh] : steps) {
      inputs.q.copy_(fresh.q), inputs.k.copy_(fresh.k), inputs.v.copy_(fresh.v);
      attention->update(layout);
      replay();
      results.push_back({result.output.clone(), result.logSumExp.clone()});
    }
    for (size_t step = 0; step < steps.size(); ++step)
      checkForward(results[step], steps[step].second, steps[step].first);
  }
}

/// How many keys the tiles of one kind read.
int64_t keysRead(const cuda::PagedPlan& plan, TileKind kind) {
  int64_t keys = 0;
  for (const cuda::Tile& tile : plan.tiles[static_cast<int>(kind)]) keys += tile.keys;
  return keys;
}

GPU_TEST("a paged plan reads a long prefix once, and splits keys only to fill the GPU") {
  const cuda::PagedPlanner planner({at::kBFloat16, 128, 16, 8}, 132, cuda::PagedKernel::Decode);
  const auto groups = [](int64_t count, int64_t rows, int64_t promptKeys, int64_t ownKeys) {
    AttentionLayout layout{{}, std::vector<int32_t>(1000), 16};
    for (int64_t row = 0; row < count * rows; ++row) {
      if (row % rows == 0) layout.segments.push_back({{row, rows}, {0, promptKeys}});
      layout.segments.push_back({{row, 1}, {promptKeys, ownKeys}, true});
    }
    return layout;
  };
  const cuda::PagedPlan full = planner.plan(groups(64, 8, 512, 300));
  EXPECT(keysRead(full, TileKind::Decode) == 64 * 512 + 512 * 300);
  EXPECT(full.mergeRows.size() == 2 * 512);

  const cuda::PagedPlan flattened = planner.plan(groups(64, 8, 32, 300));
  EXPECT(keysRead(flattened, TileKind::Decode) == 512 * 332 && flattened.mergeRows.size() == 512);

  const cuda::PagedPlan split = planner.plan(groups(1, 1, 512, 12000));
  EXPECT(keysRead(split, TileKind::Decode) == 12512 && 8 * split.mergeRows.size() >= 8 * 132);

  // Eight rows still give every multiprocessor a block of four warps.
  const cuda::PagedPlan few = planner.plan(groups(1, 8, 256, 256));
  EXPECT(keysRead(few, TileKind::Decode) == 9 * 256 &&
         8 * few.tiles[static_cast<int>(TileKind::Decode)].size() >= 4 * 132);
}

GPU_TEST("the bounds of a decode graph hold the paged plan of any layout") {
  for (int trial = 0; trial < 2000; ++trial) {
    const Context context("trial ", trial);
    RandomLayouts random(trial);
    const int64_t keyHeads = random.between(1, 8);
    const cuda::PagedPlanner planner({at::kBFloat16, 128, keyHeads * random.between(1, 20), keyHeads},
                                     random.between(1, 150),
                                     trial % 4 > 0 ? cuda::PagedKernel::Decode : cuda::PagedKernel::PlainDecode);
    const DecodeBounds bounds{random.between(1, 70), random.between(1, trial % 2 ? 200 : 4000), kPageSizes[trial % 5]};
    const AttentionLayout layout = random.paged(bounds.rows, bounds.pageSize, 1, bounds.keys);
    EXPECT(planner.sizesFor(bounds).holds(cuda::PlanSizes::of(planner.plan(layout))));
  }
}

void checkTree(const Kernels& kernels, const HeadFormat& heads, const AttentionLayout& layout) {
  const auto randomHeads = [&](int64_t count) {
    return at::randn({layout.queries(), count + 1, heads.size}).to(testDevice(), heads.dtype).narrow(1, 0, count);
  };
  const auto randomQkv = [&] {
    return Qkv{randomHeads(heads.heads), randomHeads(heads.keyHeads), randomHeads(heads.keyHeads)};
  };
  const Qkv inputs = randomQkv(), gradients = randomQkv(), expected = onCpu(gradients);
  const Tensor grad = randomHeads(heads.heads).contiguous();

  const auto attention = kernels.planAttention(layout, heads);
  const AttentionResult attended = attention->forward(inputs);
  checkForward(attended, inputs, layout);
  attention->backward(grad, inputs, attended, gradients);
  expected.zero();
  Kernels().attendBackward(onCpu(grad), onCpu(inputs), Kernels().attend(onCpu(inputs), layout), layout, expected);
  for (const auto part : {&Qkv::q, &Qkv::k, &Qkv::v}) checkClose(onCpu(gradients.*part), expected.*part, 2e-2);
}

GPU_TEST("flash attention matches on random prefix trees, forward and backward") {
  const cuda::CudaKernels kernels(cuda::runtimeOf(testDevice()));
  const TrafficCounter counter;
  for (int trial = 0; trial < 18; ++trial) {
    const Context context("trial ", trial);
    const int64_t depth = trial % 6, keyHeads = 1 + trial % 2, before = traffic.flashCalls;
    checkTree(kernels, {at::kBFloat16, trial % 4 ? 16 : 40, keyHeads * (1 + trial / 6), keyHeads},
              RandomLayouts(trial).trees(depth, 40));
    EXPECT(traffic.flashCalls - before == depth + 1);
  }
}

GPU_TEST("tree attention matches on random prefix trees, forward and backward") {
  CountedKernels counted;
  for (int trial = 0; trial < 14; ++trial) {
    const Context context("trial ", trial);
    const int64_t keyHeads = 1 + trial % 3 / 2, ratio = std::array{1, 7, 2, 3, 5}[trial % 5];
    checkTree(cuda::CudaKernels(counted.runtime), {at::kBFloat16, 64 << trial % 2, keyHeads * ratio, keyHeads},
              RandomLayouts(trial).trees(trial % 4, 150));
  }
  EXPECT(counted.count<cuda::TreeKeyGradientTask>() == 14 && counted.count<cuda::TreeSumTask>() >= 3);
}

GPU_TEST("the backward pass over one long group fills the GPU") {
  AttentionLayout layout{{{{0, 512}, {0, 512}, true}, {{512, 8192}, {0, 512}}}};
  for (int64_t start = 512; start < 512 + 8192; start += 1024)
    layout.segments.push_back({{start, 1024}, {start, 1024}, true});
  const cuda::TreePlan plan = cuda::planKeyTiles(layout, 7, layout.queries(), 2 * 132 / 4);
  int64_t total = 0, longest = 0;
  for (const cuda::TreeTile& tile : plan.tiles) {
    int64_t rows = 0;
    for (int32_t i = tile.firstRange; i < tile.endRange; ++i) rows += plan.ranges[i].end - plan.ranges[i].first;
    total += rows, longest = std::max(longest, rows);
  }
  EXPECT(longest * 66 <= total && plan.sums.size() == 512 / cuda::kTreeTile);
}

}  // namespace
}  // namespace cohort::test
