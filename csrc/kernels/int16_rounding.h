// Rounds floats to 16-bit integers whose dot products are exact in 32 bits.
#pragma once

#include "kernels/rounding.h"

namespace tailrace::TAILRACE_ISA {

// A lane holds a pair of codes: those of numbers i and i + PAIRS of a group.
constexpr int PAIRS = GROUP / 2;
// By Cauchy-Schwarz, the dot product of two vectors of this Euclidean norm fits 32 bits, rounding included.
constexpr float LARGEST_NORM = 46300;

// The scale that keeps the values' codes within `largest`, and their norm within LARGEST_NORM.
// It is not finite if a value is not.
ALWAYS_INLINE float int16_scale(const float* values, int count, int largest) {
  Floats tops{}, squares[2] = {};
  for (int i = 0; i < count; i += 2 * LANES) {
    UNROLL for (int v = 0; v < 2; v++) {
      Floats vector = load_first(values + i + v * LANES, count - i - v * LANES);
      tops = larger_magnitude(tops, magnitude(vector));
      squares[v] = fma(vector, vector, squares[v]);
    }
  }
  const float top = fold(tops, larger_magnitude);
  // Outside this range the squares may overflow or vanish, so the norm is only bounded.
  const float norm = top > 0x1p-50f && top < 0x1p50f
                         ? __builtin_sqrtf(sum_of(squares[0] + squares[1])) * (1 / LARGEST_NORM)
                         : top * (1 / LARGEST_NORM) * __builtin_sqrtf(count);
  const float by_top = top * (1.f / largest);
  return norm > by_top ? norm : by_top;
}

// Values that are too small for a scale, or not finite, get the code 0.
ALWAYS_INLINE float inverse_of(float scale) { return scale > 0x1p-126f && scale < INF ? 1 / scale : 0; }

// Writes one group's pairs. Values from `count` on are taken as 0.
ALWAYS_INLINE void round_to_pairs(const float* group, int count, float inverse, int32_t* pairs) {
  auto rounded = [&](int at) INLINED {
    return Words(fma(load_first(group + at, count - at), splat(inverse), splat(ROUNDER)));
  };
  UNROLL for (int at = 0; at < PAIRS; at += LANES)
      store(pairs + at, Ints((rounded(at) & 0xffff) | rounded(PAIRS + at) << 16));
}

}  // namespace tailrace::TAILRACE_ISA
