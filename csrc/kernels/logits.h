// The passes over a whole row of logits that sampling is made of.
#pragma once

#include "simd/simd.h"

namespace tailrace::TAILRACE_ISA {

inline float maximum(const float* x, int count) {
  Floats top = splat(-INF);
  Ints invalid{};
  for (int i = 0; i < count; i += LANES) {
    Floats values = load_first(x + i, count - i, -INF);
    top = max(top, values);
    invalid |= values != values;
  }
  return max_of(Floats(invalid & Ints(splat(1)))) > 0 ? __builtin_nanf("") : max_of(top);
}

inline int find_at_least(const float* x, int begin, int count, float floor) {
  constexpr int STRIDE = 4 * LANES;
  int i = begin;
  for (; i + STRIDE <= count; i += STRIDE) {
    const float* at = x + i;
    Floats top = max(max(load(at), load(at + LANES)), max(load(at + 2 * LANES), load(at + 3 * LANES)));
    if (max_of(top) >= floor) break;
  }
  while (i < count && !(x[i] >= floor)) i++;
  return i;
}

inline int count_above(const float* x, int count, float value) {
  Ints counts{};
  for (int i = 0; i < count; i += LANES) counts -= load_first(x + i, count - i, -INF) > value;
  int total = 0;
  for (int i = 0; i < LANES; i++) total += counts[i];
  return total;
}

inline double exponentials(const float* x, int count, float top, float scale, float* terms) {
  constexpr int RUN = 1024;  // summed in single precision, before small terms start to vanish
  double total = 0;
  for (int start = 0; start < count; start += RUN) {
    Floats sum{};
    for (int i = start; i < count && i < start + RUN; i += 4 * LANES) {
      Floats values[4];
      UNROLL for (int v = 0, at = i; v < 4; v++, at += LANES) values[v] =
          (load_first(x + at, count - at, -INF) - top) * scale;
      exp_negative(values);
      UNROLL for (int v = 0, at = i; terms && v < 4; v++, at += LANES)
          store_first(terms + at, values[v], count - at);
      sum += (values[0] + values[1]) + (values[2] + values[3]);
    }
    total += sum_of(sum);
  }
  return total;
}

}  // namespace tailrace::TAILRACE_ISA
