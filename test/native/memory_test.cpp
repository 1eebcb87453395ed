#include <random>
#include <set>

#include "native/memory/free_list.h"
#include "native/memory/host_arena.h"
#include "test/native/check.h"
#include "test/native/models.h"

namespace cohort::test {
namespace {

TEST("a free list never allocates a slot twice, and merges freed ranges") {
  std::mt19937 random(11);
  FreeList list;
  list.release(0, 500);
  std::vector<Span> taken;
  std::vector<bool> used(500);
  for (int step = 0; step < 3000 || !taken.empty(); ++step) {
    const int64_t length = 1 + random() % 40;
    const auto start = step < 3000 && random() % 2 ? list.allocate(length) : std::nullopt;
    if (start) {
      for (int64_t slot = *start; slot < *start + length; ++slot) EXPECT(!used.at(slot));
      std::fill_n(used.begin() + *start, length, true);
      taken.push_back({*start, length});
    } else if (!taken.empty()) {
      std::swap(taken[random() % taken.size()], taken.back());
      std::fill_n(used.begin() + taken.back().start, taken.back().length, false);
      list.release(taken.back().start, taken.back().length);
      taken.pop_back();
    }
  }
  EXPECT((list.ranges() == std::map<int64_t, int64_t>{{0, 500}}));
}

TEST("tensors that are freed and made again take the memory that they had, and no fresh pages") {
  // Never written, so this is only address space. It is more than one of the arena's segments.
  const auto addresses = [] {
    std::vector<Tensor> tensors;
    std::set<const void*> all;
    for (int i = 0; i < 100; ++i) all.insert(tensors.emplace_back(at::empty({6 << 20})).const_data_ptr());
    return all;
  };
  const std::set<const void*> first = addresses();
  for (const void* address : addresses()) {
    const auto next = first.upper_bound(address);
    const auto isNear = [&](const void* other) {
      return std::abs(static_cast<const char*>(other) - static_cast<const char*>(address)) < 48 << 20;
    };
    EXPECT((next != first.end() && isNear(*next)) || (next != first.begin() && isNear(*std::prev(next))));
  }
}

TEST("trimming the arena leaves live tensors alone") {
  std::vector<Tensor> tensors;
  for (int i = 0; i < 9; ++i) tensors.push_back(at::full({100003}, i + 1.0));
  for (int i = 0; i < 9; i += 2) tensors[i].reset();
  trimHostArena();
  for (int i = 1; i < 9; i += 2) EXPECT((tensors[i] == i + 1.0).all().item<bool>());
}

TEST("no micro-batch holds the logits of all its tokens") {
  ModelSpec spec = rotarySpec();
  spec.vocabulary = 40000;
  spec.context = 2048;
  EngineOptions options;
  options.microBatch.headSlice = 32;
  const auto engine = randomEngine(spec, options);
  engine->part(Part::Gradients);
  Batch batch;
  addPrompt(batch, randomTokens(4), {randomTokens(1500)});
  LossTargets targets;
  targets.advantages = targets.weights = {1};
  const int64_t before = takeHostArenaUse().current;
  engine->score(batch, 1, false);
  engine->forwardBackward(batch, targets, {}, 1);
  engine->forwardBackward(batch, targets, {.ratioLevel = RatioLevel::RowMean}, 1);
  const int64_t extra = takeHostArenaUse().peak - before, allLogits = 1500 * spec.vocabulary * sizeof(float);
  EXPECT(extra > 0 && extra < allLogits / 5);
}

}  // namespace
}  // namespace cohort::test
