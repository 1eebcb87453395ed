// DeltaNet's convolution and sweeps. See delta_rule_tasks.h.
#pragma once

#include "native/kernels/cpu/simd/elementwise.h"

namespace cohort::cpu {
namespace {

constexpr int kMaxSize = Sweep::kMaxSize;

/// Calls `body(first channel, size, length)` for each head. `length` is what it is normalised to, or 0 for a value.
template <typename Body>
COHORT_INLINE void forEachHead(const DeltaNetSizes& sizes, Body body) {
  const float queryLength = 1 / __builtin_sqrtf(sizes.keySize);
  for (int64_t head = 0, first = 0; head < 2 * sizes.keyHeads + sizes.valueHeads; ++head) {
    const int64_t size = head < 2 * sizes.keyHeads ? sizes.keySize : sizes.valueSize;
    body(first, size, head < sizes.keyHeads ? queryLength : head < 2 * sizes.keyHeads ? 1.0f : 0.0f);
    first += size;
  }
}

/// The rows that one token's convolution reads.
template <typename T>
struct Taps {
  const T *rows[kTaps], *weight;
  int64_t channels;

  Taps(const Convolution& task, int64_t token) : weight(static_cast<const T*>(task.weight)), channels(task.channels) {
    for (int tap = 0; tap < kTaps; ++tap) {
      const int64_t entry = tap < kHistory ? task.history[token * kHistory + tap] : token;
      rows[tap] = entry >= 0          ? static_cast<const T*>(task.input) + entry * task.inputStride
                  : entry == kNoToken ? nullptr
                                      : static_cast<const T*>(task.cached) + COHORT_CACHED_ROW(entry) * channels;
    }
  }

  COHORT_INLINE Floats sumAt(int64_t channel, int64_t n) const {
    Floats sum{};
#pragma GCC unroll 4
    for (int tap = 0; tap < kTaps; ++tap) {
      if (rows[tap]) sum += load(rows[tap] + channel, n) * load(weight + tap * channels + channel, n);
    }
    return sum;
  }
};

template <typename T>
void convolve(const Convolution& task, int64_t token) {
  const Taps<T> taps(task, token);
  T* const output = static_cast<T*>(task.output) + token * task.channels;
  forEachHead(task.sizes, [&](int64_t first, int64_t size, float length) {
    Floats activated[kMaxSize / kLanes], squares{};
    forEachVector(size, [&](int64_t i, int64_t n) {
      const Floats sum = taps.sumAt(first + i, n), value = activated[i / kLanes] = sum * sigmoid(sum);
      squares += value * value;
    });
    const float scale = length > 0 ? length / __builtin_sqrtf(sumOf(squares) + kUnitEpsilon) : 1;
    forEachVector(size, [&](int64_t i, int64_t n) { store(output + first + i, activated[i / kLanes] * scale, n); });
  });
  const int64_t heads = task.sizes.valueHeads;
  const T *gates = static_cast<const T*>(task.gates) + 2 * token * heads,
          *timeBias = static_cast<const T*>(task.timeBias);
  for (int64_t head = 0; head < heads; ++head) {
    const float logit = toFloat(gates[heads + head]) + toFloat(timeBias[head]);
    const float step = logit > 20 ? logit : __builtin_log1pf(__builtin_expf(logit));
    task.logDecay[token * heads + head] = -__builtin_expf(toFloat(static_cast<const T*>(task.logRate)[head])) * step;
    task.beta[token * heads + head] = 1 / (1 + __builtin_expf(-toFloat(gates[head])));
  }
}

template <typename T>
void convolveBackward(const Convolution& task, int64_t token) {
  const Taps<T> taps(task, token);
  T* const grad = static_cast<T*>(task.output) + token * task.channels;
  forEachHead(task.sizes, [&](int64_t first, int64_t size, float length) {
    Floats activated[kMaxSize / kLanes], slopes[kMaxSize / kLanes], squares{}, along{};
    forEachVector(size, [&](int64_t i, int64_t n) {
      const Floats sum = taps.sumAt(first + i, n), open = sigmoid(sum), value = activated[i / kLanes] = sum * open;
      slopes[i / kLanes] = open + value * (1 - open);
      squares += value * value, along += value * load(grad + first + i, n);
    });
    const float total = sumOf(squares) + kUnitEpsilon;
    const float scale = length > 0 ? length / __builtin_sqrtf(total) : 1, share = length > 0 ? sumOf(along) / total : 0;
    forEachVector(size, [&](int64_t i, int64_t n) {
      store(grad + first + i, (load(grad + first + i, n) - activated[i / kLanes] * share) * scale * slopes[i / kLanes],
            n);
    });
  });
}

template <typename T>
void tapsBackward(const Convolution& task, int64_t token, float* gradWeight) {
  const int64_t channels = task.channels;
  const T *gradSums = static_cast<const T*>(task.output), *weight = static_cast<const T*>(task.weight);
  const T* input = static_cast<const T*>(task.input) + token * task.inputStride;
  T* gradInput = static_cast<T*>(task.gradInput) + token * task.inputStride;
  const int32_t *offsets = task.readerOffsets + token * kHistory, *readers = task.readers;
  forEachVector(channels, [&](int64_t i, int64_t n) {
    const Floats x = load(input + i, n);
    Floats total{};
#pragma GCC unroll 4
    for (int tap = 0; tap < kTaps; ++tap) {
      Floats grad = tap == kHistory ? load(gradSums + token * channels + i, n) : Floats{};
      for (int32_t j = offsets[tap]; tap < kHistory && j < offsets[tap + 1]; ++j)
        grad += load(gradSums + readers[j] * channels + i, n);
      total += grad * load(weight + tap * channels + i, n);
      store(gradWeight + tap * channels + i, load(gradWeight + tap * channels + i, n) + grad * x, n);
    }
    store(gradInput + i, total, n);
  });
}

/// One head's sweep over a strip of `kVectors` vectors of columns, the last of which has `lanes`. The strip stays in
/// the L1 cache. Each token passes over it once: the read that the next token starts with is done on the way.
template <typename T, bool kReverse, int kVectors>
void sweepStrip(const Sweep& sweep, const StateRun& run, int64_t head, int64_t column, int64_t lastLanes) {
  constexpr int64_t kWidth = kVectors * kLanes;
  const int64_t lanes = kVectors > 1 ? kLanes : lastLanes, size = sweep.innerSize, slotSize = size * sweep.outerSize;
  const auto tokenAt = [&](int64_t step) { return run.start + (kReverse ? run.length - 1 - step : step); };
  const auto slotAt = [&](int64_t slot) { return sweep.states + (slot * sweep.heads + head) * slotSize + column; };
  const auto at = [&](const SweepOperand& operand, int64_t token, int64_t width) {
    return static_cast<const T*>(operand.data) + token * operand.tokenStride + head / operand.sharedBy * width;
  };
  const auto widen = [&](int which, int64_t token, float* to) {
    const T* from = at(sweep.inner[which], token, size);
    prefetchRange(from, (kReverse ? -2 : 2) * sweep.inner[which].tokenStride * int64_t{sizeof(T)}, size * sizeof(T));
    forEachVector(size, [&](int64_t i, int64_t n) { store(to + i, load(from + i, n)); });
  };
  const auto outerAt = [&](int which, int64_t token, int j) {
    return load(at(sweep.outer[which], token, sweep.outerSize) + column + j * kLanes, lanes);
  };
  // Returns the value as it was stored.
  const auto write = [&](int which, int64_t token, int j, Floats value) {
    const int64_t place = token * sweep.outputStride + head * sweep.outerSize + column + j * kLanes;
    if (!sweep.outputs[which]) return value;
    if (!sweep.solves) return store(static_cast<float*>(sweep.outputs[which]) + place, value, lanes), value;
    T* target = static_cast<T*>(sweep.outputs[which]) + place;
    return store(target, value, lanes), load(target, lanes);
  };

  alignas(64) float strip[kMaxSize * kWidth], reader[kMaxSize], first[kMaxSize], second[kMaxSize];
  Matrix<const float> from{strip, kWidth};
  if (run.sources == 1) from = {slotAt(run.from), sweep.outerSize};
  for (int64_t i = 0; run.sources != 1 && i < size * kVectors; ++i) {
    Floats sum{};
    for (int source = 0; source < run.sources; ++source)
      sum += load(slotAt(run.from + source) + i / kVectors * sweep.outerSize + i % kVectors * kLanes, lanes);
    store(strip + i * kLanes, sum);
  }
  Floats read[kVectors] = {};
  widen(kReverse, tokenAt(0), reader);
  for (int64_t i = 0; i < size; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) read[j] += load(from.data + i * from.stride + j * kLanes, lanes) * reader[i];
  }
  // In a decode step the states come from main memory, one strip after another.
  const int64_t nextStrip = sizeof(float) * (column + kWidth < sweep.outerSize ? kWidth : slotSize - column);

  for (int64_t step = 0; step < run.length; ++step) {
    const int64_t token = tokenAt(step);
    const bool isLast = step + 1 == run.length;
    const float beta = sweep.beta[token * sweep.heads + head];
    // A decay that is this small changes nothing, and its products would be slow subnormals.
    const float logDecay = sweep.logDecay[token * sweep.heads + head],
                decay = logDecay < -50 ? 0 : __builtin_expf(logDecay);
    widen(!kReverse, token, first), widen(2, token, second);
    Floats added[kVectors], other[kVectors] = {}, overlap{};
    if constexpr (kReverse)
      forEachVector(size, [&](int64_t i, int64_t) { overlap += load(first + i) * load(reader + i); });
    const float direct = kReverse ? sumOf(overlap) : 0;
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      const Floats given = outerAt(0, token, j);
      if constexpr (kReverse) {
        const Floats result = write(0, token, j, beta * (read[j] + direct * given));
        added[j] = decay * given, other[j] = -decay * (sweep.solves ? result : outerAt(1, token, j));
      } else {
        const Floats held = decay * read[j], residual = sweep.solves ? given - held : given;
        write(0, token, j, sweep.solves ? residual : held);
        added[j] = beta * residual;
      }
      read[j] = Floats{};
    }
    if (!isLast) widen(kReverse, tokenAt(step + 1), reader);
    const Matrix<float> to =
        isLast && run.to >= 0 ? Matrix<float>{slotAt(run.to), sweep.outerSize} : Matrix<float>{strip, kWidth};
    const bool prefetches = step == 0 && run.sources == 1;
    for (int64_t i = 0; i < size; ++i) {
      if (prefetches) prefetchRange(from.data + i * from.stride, nextStrip, kWidth * sizeof(float));
      const float a = first[i], b = second[i], c = reader[i];
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        Floats x = load(from.data + i * from.stride + j * kLanes, lanes) * decay + a * added[j];
        if constexpr (kReverse)
          x += b * other[j];
        else
          other[j] += x * b;
        read[j] += x * c;
        store(to.data + i * to.stride + j * kLanes, x, lanes);
      }
    }
    from = {strip, kWidth};
#pragma GCC unroll 4
    for (int j = 0; j < kVectors && !kReverse; ++j) write(1, token, j, other[j]);
  }
}

template <typename T>
void sweep(const Sweep& task, const StateRun& run, int64_t head) {
  int64_t column = 0;
  for (; column + kPanel <= task.outerSize; column += kPanel) {
    (task.isReverse ? sweepStrip<T, true, kPanelVectors> : sweepStrip<T, false, kPanelVectors>)(task, run, head, column,
                                                                                                kLanes);
  }
  for (; column < task.outerSize; column += kLanes) {
    (task.isReverse
         ? sweepStrip<T, true, 1>
         : sweepStrip<T, false, 1>)(task, run, head, column, smaller<int64_t>(kLanes, task.outerSize - column));
  }
}

template <typename T>
void sumSweeps(const SweepSums& task, int64_t token) {
  const auto [keyHeads, valueHeads, keySize, valueSize] = task.sizes;
  const int64_t keys = keyHeads * keySize, values = valueHeads * valueSize, shared = valueHeads / keyHeads,
                size = keySize;
  const T* qkv = static_cast<const T*>(task.qkv) + token * (2 * keys + values);
  T* grad = static_cast<T*>(task.gradQkv) + token * (2 * keys + values);
  Floats gradQ[kMaxSize / kLanes] = {}, gradK[kMaxSize / kLanes] = {};
  for (int64_t head = 0; head < valueHeads; ++head) {
    const int64_t own = token * valueHeads + head, key = head / shared * keySize;
    Floats term{}, along{};
    forEachVector(size, [&](int64_t i, int64_t n) {
      const Floats ofQuery = load(task.ofQuery + own * size + i, n), ofWrite = load(task.ofWrite + own * size + i, n),
                   ofRead = load(task.ofRead + own * size + i, n);
      term += load(qkv + key + i, n) * ofQuery - load(qkv + keys + key + i, n) * (ofWrite + ofRead);
      Floats &q = gradQ[i / kLanes], &k = gradK[i / kLanes];
      q += ofQuery, k += ofWrite - ofRead;
      if ((head + 1) % shared > 0) return;
      store(grad + key + i, q, n), store(grad + keys + key + i, k, n);
      q = k = Floats{};
    });
    const T *residual = static_cast<const T*>(task.residual) + own * valueSize,
            *gradV = grad + 2 * keys + head * valueSize;
    forEachVector(valueSize, [&](int64_t i, int64_t n) { along += load(gradV + i, n) * load(residual + i, n); });
    task.decayTerms[head * task.tokens + token] = sumOf(term), task.gradLogBeta[own] = sumOf(along);
  }
}

}  // namespace
}  // namespace cohort::cpu
