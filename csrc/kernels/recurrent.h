// Causal conv1d, the gated delta rule and Mamba-2. They take one token at a time, in prefill too.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace tailrace::TAILRACE_ISA {

inline void convolve(const float* const* inputs, const float* taps, int tap_count, int stride,
                     const float* bias, int count, bool has_silu, float* y) {
  auto convolve_at = [&]<int VECTORS>(int i, int left) INLINED {
    Floats sums[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) sums[v] =
        bias ? load_first(bias + i + v * LANES, left) : Floats{};
    for (int tap = 0; tap < tap_count; tap++) {
      if (!inputs[tap]) continue;
      const float *input = inputs[tap] + i, *weights = taps + tap * stride + i;
      UNROLL for (int v = 0; v < VECTORS; v++) sums[v] =
          fma(load_first(input + v * LANES, left), load_first(weights + v * LANES, left), sums[v]);
    }
    if (has_silu) silu(sums);
    UNROLL for (int v = 0; v < VECTORS; v++) store_first(y + i + v * LANES, sums[v], left);
  };
  // SiLU is a long chain of dependent steps, so four vectors go through it together.
  int i = 0;
  for (; i + 4 * LANES <= count; i += 4 * LANES) convolve_at.template operator()<4>(i, LANES);
  for (; i < count; i += LANES) convolve_at.template operator()<1>(i, count - i);
}

constexpr int STRIP_VECTORS = STRIP / LANES;

// Sets `total` to the sum over a state's rows of weights[i] * row_of(i). Consecutive rows go to different
// accumulators, since one set alone would wait for the latency of each multiply-add.
template <int ACCUMULATED, class Row>
ALWAYS_INLINE void sum_rows(const float* weights, int count, Floats (&total)[STRIP_VECTORS], Row row_of) {
  constexpr int WAYS = ceil_div(ACCUMULATED, STRIP_VECTORS);
  Floats sums[WAYS][STRIP_VECTORS] = {};
  auto accumulate = [&](ptrdiff_t i, int way) INLINED {
    const Floats weight = splat(weights[i]);
    row_of(i, [&](int v, Floats values) INLINED { sums[way][v] = fma(values, weight, sums[way][v]); });
  };
  ptrdiff_t i = 0;
  for (; i + WAYS <= count; i += WAYS) {
    UNROLL for (int way = 0; way < WAYS; way++) accumulate(i + way, way);
  }
  for (; i < count; i++) accumulate(i, 0);
  UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
    total[v] = sums[0][v];
    UNROLL for (int way = 1; way < WAYS; way++) total[v] += sums[way][v];
  }
}

// One token. If it `FETCHES`, it prefetches the strip that follows `from`, which is the next to be read.
template <bool FETCHES>
ALWAYS_INLINE void advance_state(const DeltaTask& task, int token, const float* from, float* to) {
  const float* k = task.k.row(token);
  const int rows = task.k.columns, width = task.v.columns;
  const Floats decay = splat(task.decays[token]);
  auto value = [&](int v) INLINED { return load_first(task.v.row(token) + v * LANES, width - v * LANES); };
  Floats change[STRIP_VECTORS] = {}, out[STRIP_VECTORS];
  if (task.corrects) {
    sum_rows<8>(k, rows, change, [&](ptrdiff_t i, auto take) INLINED {
      UNROLL for (int v = 0; v < STRIP_VECTORS; v++) take(v, load(from + i * STRIP + v * LANES));
    });
  }
  UNROLL for (int v = 0; v < STRIP_VECTORS; v++) change[v] =
      (value(v) - change[v] * decay) * task.gains[token];
  sum_rows<4>(task.q.row(token), rows, out, [&](ptrdiff_t i, auto take) INLINED {
    const Floats key = splat(k[i]);
    UNROLL for (int line = 0; FETCHES && line < STRIP; line += 16)
        __builtin_prefetch(from + (rows + i) * STRIP + line, 0, 2);
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
      Floats updated = fma(change[v], key, load(from + i * STRIP + v * LANES) * decay);
      store(to + i * STRIP + v * LANES, updated);
      take(v, updated);
    }
  });
  UNROLL for (int v = 0; v < STRIP_VECTORS; v++)
      store_first(task.out.row(token) + v * LANES,
                  task.skip ? fma(value(v), splat(task.skip), out[v]) : out[v], width - v * LANES);
}

inline void delta_rule(const DeltaTask& task, const float* from, float* to) {
  advance_state<true>(task, 0, from, to);
  for (int token = 1; token < task.tokens; token++) {
    // A strip's rows of v and of the output lie far apart, which the processor's prefetcher does not follow.
    UNROLL for (int line = 0; line < STRIP; line += 16) {
      __builtin_prefetch(task.v.row(token + 2) + line);
      __builtin_prefetch(task.out.row(token + 2) + line, 1);
    }
    advance_state<false>(task, token, to, to);
  }
}

}  // namespace tailrace::TAILRACE_ISA
