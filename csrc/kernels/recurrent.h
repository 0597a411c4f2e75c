// Causal conv1d and the gated delta rule. They take one token at a time, in prefill too.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace tailrace::TAILRACE_ISA {

inline void convolve(const float* const* inputs, const float* taps, int tap_count, int stride, int count,
                     bool has_silu, float* y) {
  for (int i = 0, left = count; left > 0; i += LANES, left -= LANES) {
    Floats sum[1] = {};
    for (int tap = 0; tap < tap_count; tap++)
      if (inputs[tap])
        sum[0] = fma(load_first(inputs[tap] + i, left), load_first(taps + tap * stride + i, left), sum[0]);
    if (has_silu) silu(sum);
    store_first(y + i, sum[0], left);
  }
}

inline void delta_rule(const DeltaTask& task, float* state) {
  constexpr int VECTORS = STRIP / LANES;
  for (int token = 0; token < task.tokens; token++) {
    const float *q = task.q.row(token), *k = task.k.row(token);
    const Floats decay = splat(task.decays[token]);
    Floats change[VECTORS] = {}, out[VECTORS] = {};
    for (int i = 0; i < task.k.columns; i++) {
      UNROLL for (int v = 0; v < VECTORS; v++) change[v] =
          fma(load(state + i * STRIP + v * LANES), splat(k[i]), change[v]);
    }
    UNROLL for (int v = 0; v < VECTORS; v++) {
      Floats value = load_first(task.v.row(token) + v * LANES, task.v.columns - v * LANES);
      change[v] = (value - change[v] * decay) * task.gains[token];
    }
    for (int i = 0; i < task.k.columns; i++) {
      const Floats key = splat(k[i]), query = splat(q[i]);
      UNROLL for (int v = 0; v < VECTORS; v++) {
        Floats updated = fma(change[v], key, load(state + i * STRIP + v * LANES) * decay);
        store(state + i * STRIP + v * LANES, updated);
        out[v] = fma(updated, query, out[v]);
      }
    }
    UNROLL for (int v = 0; v < VECTORS; v++)
        store_first(task.out.row(token) + v * LANES, out[v], task.v.columns - v * LANES);
  }
}

}  // namespace tailrace::TAILRACE_ISA
