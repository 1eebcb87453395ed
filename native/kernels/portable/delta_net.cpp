// DeltaNet in its chunked form (Yang et al., "Gated Delta Networks", 2025), batched over the runs of a level. All of it
// is in float32.
#include "native/kernels/kernels.h"

namespace cohort {
namespace {

constexpr int64_t kChunk = 64;

/// The tokens of a pass, then the cached rows that `entries` names, with `entries` as indexes of that.
std::pair<Tensor, Tensor> withHistory(const Tensor& qkv, const Tensor& entries, const CachePools* cache) {
  const int64_t tokens = qkv.size(0);
  const Tensor index = entries.flatten().to(at::kLong), zeros = qkv.new_zeros({1, qkv.size(1)});
  if (!cache) return {at::cat({qkv, zeros}), at::where(index < 0, tokens, index)};
  std::vector<int64_t> indexes = toVector<int64_t>(index), cached;
  for (int64_t& entry : indexes) {
    if (entry < kNoToken) cached.push_back(COHORT_CACHED_ROW(entry));
    if (entry < 0) entry = tokens + (entry == kNoToken ? 0 : std::ssize(cached));
  }
  const Tensor rows = cache->pools[0].flatten(0, 1).index_select(0, toTensor(cached, qkv.device()));
  return {at::cat({qkv, zeros, rows}), toTensor(indexes, qkv.device())};
}

/// What each tap reads, oldest first: [T, C] each.
std::vector<Tensor> tapsOf(const Tensor& qkv, const Recurrence& plan, const CachePools* cache) {
  const auto [rows, index] = withHistory(qkv, plan.history, cache);
  std::vector<Tensor> taps = rows.index_select(0, index).view({-1, kHistory, qkv.size(1)}).unbind(1);
  taps.push_back(qkv);
  return taps;
}

Tensor sumOf(const std::vector<Tensor>& taps, const Tensor& weight) {
  const Tensor sum = at::zeros_like(taps[0], at::kFloat, {}, {}, {}, at::MemoryFormat::Contiguous);
  for (int tap = 0; tap < kTaps; ++tap) sum.addcmul_(taps[tap].to(at::kFloat), weight[tap].to(at::kFloat));
  return sum;
}

void storeHistory(const Tensor& qkv, const Recurrence& plan, const CachePools& cache) {
  const std::vector<int32_t> stores = toVector<int32_t>(plan.stores);
  std::vector<int64_t> targets, sources;
  for (size_t i = 0; i < stores.size(); i += 2) {
    if (stores[i] >= 0) targets.push_back(stores[i]), sources.push_back(stores[i + 1]);
  }
  const auto [rows, index] = withHistory(qkv, toTensor(sources, at::kCPU), &cache);
  cache.pools[0].flatten(0, 1).index_copy_(0, toTensor(targets, qkv.device()), rows.index_select(0, index));
}

Tensor inverseLength(const Tensor& heads) { return (heads.square().sum(-1, true) + kUnitEpsilon).rsqrt(); }

/// One chunk of each of some runs. Tensors are [runs, nv, n, size]. A short run is padded with tokens whose beta and
/// log decay are 0, which leave the state alone.
class Chunks {
 public:
  Chunks(const DeltaRuleInputs& inputs, std::span<const StateRun> runs, int64_t offset)
      : heads_(inputs.sizes.valueHeads) {
    length_ = std::min(kChunk, runs.front().length - offset);
    std::vector<int64_t> index, places, tokens;
    for (; count < std::ssize(runs) && runs[count].length > offset; ++count) {
      for (int64_t i = offset; i < offset + length_; ++i) {
        if (i < runs[count].length) places.push_back(std::ssize(index)), tokens.push_back(runs[count].start + i);
        index.push_back(i < runs[count].length ? runs[count].start + i : -1);
      }
    }
    const at::Device device = inputs.qkv.device();
    index_ = toTensor(index, device), places_ = toTensor(places, device), tokens_ = toTensor(tokens, device);
    const Qkv parts = inputs.split(inputs.qkv);
    q = read(parts.q), k = read(parts.k), v = read(parts.v), beta = read(inputs.beta.unsqueeze(2));
    const Tensor logs = read(inputs.logDecay.unsqueeze(2)).cumsum(2), last = logs.narrow(2, length_ - 1, 1);
    fromStart = logs.exp(), toEnd = (last - logs).exp(), whole = last.exp();
    // Masked before the exponential, which would overflow above the diagonal.
    between = (logs - logs.mT()).tril().exp().tril();
  }

  /// From [T, heads, size], with each key head repeated for its value heads.
  Tensor read(const Tensor& values) const {
    const Tensor rows = values.index_select(0, index_.clamp_min(0)).to(at::kFloat);
    rows.masked_fill_((index_ < 0).view({-1, 1, 1}), 0);
    const Tensor repeated = rows.unsqueeze(2).expand({-1, -1, heads_ / rows.size(1), -1});
    return repeated.reshape({count, length_, heads_, -1}).transpose(1, 2);
  }
  /// Into [T, nv, size].
  void write(const Tensor& target, const Tensor& values) const {
    target.index_copy_(0, tokens_, values.transpose(1, 2).flatten(0, 1).index_select(0, places_).to(target.dtype()));
  }

  /// How each token's key reads what the earlier ones of the chunk have written, given their residuals.
  Tensor keyReads() const { return (at::matmul(k, k.mT()) * between).tril(-1); }
  Tensor stateAfter(const Tensor& state, const Tensor& written) const {
    return whole * state + at::matmul((k * toEnd).mT(), written);
  }

  /// The runs that reach this chunk, which are the first ones.
  int64_t count = 0;
  Tensor q, k, v, beta;
  /// Decays: from the chunk's start to each token, from each token to its end, over all of it, and between tokens.
  Tensor fromStart, toEnd, whole, between;

 private:
  int64_t heads_, length_;
  Tensor index_, places_, tokens_;
};

/// Solves (I + matrix) x = right, where `matrix` is strictly triangular.
Tensor solve(const Tensor& matrix, const Tensor& right, bool isUpper) {
  const int64_t size = right.size(2);
  if (size == 1) return right;
  if (right.is_cpu()) return at::linalg_solve_triangular(matrix, right, isUpper, true, /*unitriangular=*/true);
  // Not every device has that solver. This inverts diagonal blocks, and doubles their size in each round.
  const Tensor index = at::arange(size, at::device(right.device()).dtype(at::kLong));
  const Tensor distance = index.unsqueeze(1).bitwise_xor(index);
  const Tensor strict = isUpper ? matrix.triu(1) : matrix.tril(-1);
  Tensor inverse = (distance == 0).to(matrix.scalar_type());
  for (int64_t block = 1; block < size; block *= 2) {
    const Tensor between = strict.masked_fill((distance < block).logical_or(distance >= 2 * block), 0);
    inverse = inverse - inverse.matmul(between).matmul(inverse);
  }
  return inverse.matmul(right);
}

/// A level's runs, longest first.
std::vector<StateRun> byLength(const RunLevels& all, Span level) {
  std::vector<StateRun> runs(all.runs.begin() + level.start, all.runs.begin() + level.end());
  std::ranges::stable_sort(runs, std::greater(), &StateRun::length);
  return runs;
}

/// [runs, nv, dk, dv]
Tensor loadStates(const Tensor& slots, std::span<const StateRun> runs) {
  std::vector<int64_t> sources, targets;
  for (int64_t i = 0; i < std::ssize(runs); ++i) {
    for (int64_t j = 0; j < runs[i].sources; ++j) sources.push_back(runs[i].from + j), targets.push_back(i);
  }
  const Tensor states = slots.new_zeros({std::ssize(runs), slots.size(1), slots.size(2), slots.size(3)});
  if (sources.empty()) return states;
  return states.index_add_(0, toTensor(targets, slots.device()),
                           slots.index_select(0, toTensor(sources, slots.device())));
}

void storeStates(const Tensor& slots, std::span<const StateRun> runs, const Tensor& states) {
  std::vector<int64_t> sources, targets;
  for (int64_t i = 0; i < std::ssize(runs); ++i) {
    if (runs[i].to >= 0) sources.push_back(i), targets.push_back(runs[i].to);
  }
  if (sources.empty()) return;
  slots.index_copy_(0, toTensor(targets, slots.device()), states.index_select(0, toTensor(sources, slots.device())));
}

Tensor emptySlots(const DeltaRuleInputs& inputs, int64_t slots) {
  return inputs.beta.new_empty({slots, inputs.sizes.valueHeads, inputs.sizes.keySize, inputs.sizes.valueSize});
}

Tensor rowDot(const Tensor& a, const Tensor& b) { return (a * b).sum(3, true); }

}  // namespace

DeltaRuleInputs Kernels::convolve(const ConvolutionInputs& inputs, const Recurrence& plan,
                                  const CachePools* cache) const {
  const std::vector<Tensor> gates = inputs.gates.to(at::kFloat).chunk(2, 1);
  const Tensor step = at::softplus(gates[1] + inputs.timeBias.flatten());
  DeltaRuleInputs result{inputs.sizes, at::silu(sumOf(tapsOf(inputs.qkv, plan, cache), inputs.weight)),
                         gates[0].sigmoid(), -inputs.logRate.flatten().to(at::kFloat).exp() * step};
  const Qkv parts = result.split(result.qkv);
  parts.q.mul_(inverseLength(parts.q) / std::sqrt(inputs.sizes.keySize));
  parts.k.mul_(inverseLength(parts.k));
  result.qkv = result.qkv.to(inputs.qkv.scalar_type());
  if (cache) storeHistory(inputs.qkv, plan, *cache);
  return result;
}

void Kernels::convolveBackward(const Tensor& gradOutput, const ConvolutionInputs& inputs, const Recurrence& plan,
                               const Tensor& gradQkv, const Tensor& gradWeight) const {
  const std::vector<Tensor> taps = tapsOf(inputs.qkv, plan, nullptr);
  const Tensor sum = sumOf(taps, inputs.weight), grad = gradOutput.to(at::kFloat);
  const DeltaRuleInputs layout{inputs.sizes, {}, {}, {}};
  const Qkv activated = layout.split(at::silu(sum)), gradients = layout.split(grad);
  const auto throughNorm = [](const Tensor& gradUnit, const Tensor& heads, double scale) {
    const Tensor inverse = inverseLength(heads), unit = heads * inverse;
    gradUnit.sub_(unit * (gradUnit * unit).sum(-1, true)).mul_(inverse * scale);
  };
  throughNorm(gradients.q, activated.q, 1 / std::sqrt(inputs.sizes.keySize));
  throughNorm(gradients.k, activated.k, 1);
  const Tensor gradSum = at::silu_backward(grad, sum);
  const int64_t tokens = sum.size(0);
  // Its last row takes the gradient of the zeros before a sequence.
  const Tensor gradRows = sum.new_zeros({tokens + 1, sum.size(1)});
  const Tensor history = at::where(plan.history < 0, tokens, plan.history).to(at::kLong);
  for (int tap = 0; tap < kTaps; ++tap) {
    gradWeight[tap].add_((gradSum * taps[tap]).sum(0));
    const Tensor own = gradSum * inputs.weight[tap];
    tap < kHistory ? gradRows.index_add_(0, history.select(1, tap), own) : gradRows.narrow(0, 0, tokens).add_(own);
  }
  gradQkv.copy_(gradRows.narrow(0, 0, tokens));
}

DeltaRuleResult Kernels::deltaRule(const DeltaRuleInputs& inputs, const Recurrence& plan, const CachePools* cache,
                                   bool) const {
  const Tensor slots =
      cache ? cache->pools[1].unflatten(2, {inputs.sizes.keySize, -1}) : emptySlots(inputs, plan.forward.slots);
  const Tensor output = inputs.qkv.new_empty({inputs.qkv.size(0), inputs.sizes.valueHeads, inputs.sizes.valueSize});
  const DeltaRuleResult result{output, at::empty_like(output)};
  for (const Span level : plan.forward.levels) {
    const std::vector<StateRun> runs = byLength(plan.forward, level);
    const Tensor states = loadStates(slots, runs);
    for (int64_t offset = 0; offset < runs.front().length; offset += kChunk) {
      const Chunks c(inputs, runs, offset);
      const Tensor state = states.narrow(0, 0, c.count);
      const Tensor residual = solve(c.keyReads() * c.beta.mT(), c.v - c.fromStart * at::matmul(c.k, state), false);
      const Tensor written = c.beta * residual;
      c.write(result.residual, residual);
      c.write(output,
              c.fromStart * at::matmul(c.q, state) + at::matmul(at::matmul(c.q, c.k.mT()) * c.between, written));
      state.copy_(c.stateAfter(state, written));
    }
    storeStates(slots, runs, states);
  }
  return result;
}

DeltaRuleGradients Kernels::deltaRuleBackward(const Tensor& gradOutput, const DeltaRuleInputs& inputs,
                                              const Tensor& residual, const Recurrence& plan) const {
  // The state at the start of each chunk of each level.
  std::vector<Tensor> starts;
  Tensor slots = emptySlots(inputs, plan.forward.slots);
  for (const Span level : plan.forward.levels) {
    const std::vector<StateRun> runs = byLength(plan.forward, level);
    const Tensor states = loadStates(slots, runs);
    for (int64_t offset = 0; offset < runs.front().length; offset += kChunk) {
      const Chunks c(inputs, runs, offset);
      const Tensor state = states.narrow(0, 0, c.count);
      state.copy_(c.stateAfter(starts.emplace_back(state.clone()), c.beta * c.read(residual)));
    }
    storeStates(slots, runs, states);
  }

  const auto [keyHeads, valueHeads, keySize, valueSize] = inputs.sizes;
  const int64_t tokens = residual.size(0);
  const DeltaRuleGradients result{at::empty_like(inputs.qkv), at::empty_like(inputs.beta), at::empty_like(inputs.beta)};
  const Qkv gradients = inputs.split(result.qkv);
  const Tensor gradQ = inputs.beta.new_empty({tokens, valueHeads, keySize}), gradK = at::empty_like(gradQ);
  slots = emptySlots(inputs, plan.backward.slots);
  for (const Span level : plan.backward.levels) {
    const std::vector<StateRun> runs = byLength(plan.backward, level);
    const Tensor gradStates = loadStates(slots, runs);
    for (int64_t offset = (runs.front().length - 1) / kChunk * kChunk; offset >= 0; offset -= kChunk) {
      const Chunks c(inputs, runs, offset);
      const Tensor state = std::move(starts.back()), gradState = gradStates.narrow(0, 0, c.count);
      starts.pop_back();
      const Tensor grad = c.read(gradOutput), own = c.read(residual), written = c.beta * own;
      const Tensor direct =
          at::matmul((at::matmul(c.q, c.k.mT()) * c.between).mT(), grad) + c.toEnd * at::matmul(c.k, gradState);
      const Tensor gradV = c.beta * solve((c.beta * c.keyReads()).mT(), direct, true);
      const Tensor byQuery = at::matmul(grad, written.mT()) * c.between;
      const Tensor byKey = (at::matmul(gradV, written.mT()) * c.between).tril(-1);
      const Tensor ofQuery = c.fromStart * at::matmul(grad, state.mT()) + at::matmul(byQuery, c.k);
      const Tensor ofRead = c.fromStart * at::matmul(gradV, state.mT()) + at::matmul(byKey, c.k);
      const Tensor ofWrite =
          c.toEnd * at::matmul(written, gradState.mT()) + at::matmul(byQuery.mT(), c.q) - at::matmul(byKey.mT(), c.k);
      const Tensor terms = rowDot(c.q, ofQuery) - rowDot(c.k, ofWrite + ofRead);
      const Tensor afterChunk = (gradState * c.stateAfter(state, written)).sum({2, 3}, true);
      c.write(result.logDecay.unsqueeze(2), terms.flip(2).cumsum(2).flip(2) + afterChunk);
      c.write(result.logBeta.unsqueeze(2), rowDot(gradV, own));
      c.write(gradQ, ofQuery), c.write(gradK, ofWrite - ofRead), c.write(gradients.v, gradV);
      gradState.mul_(c.whole).add_(at::matmul((c.q * c.fromStart).mT(), grad) -
                                   at::matmul((c.k * c.fromStart).mT(), gradV));
    }
    storeStates(slots, runs, gradStates);
  }
  gradients.q.copy_(gradQ.unflatten(1, {keyHeads, -1}).sum(2));
  gradients.k.copy_(gradK.unflatten(1, {keyHeads, -1}).sum(2));
  return result;
}

}  // namespace cohort
