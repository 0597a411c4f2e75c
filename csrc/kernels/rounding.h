// Rounds floats to fewer bits.
#pragma once

#include "simd/simd.h"

namespace tailrace::TAILRACE_ISA {

constexpr int GROUP_VECTORS = GROUP / LANES;

// A key or value that float16 cannot hold becomes NaN, which fails its request. Saturating would change
// the answer silently, and so could an infinite key, whose position might only get the weight 0.
ALWAYS_INLINE Floats nan_beyond_half(Floats values) {
  Ints is_beyond = (Ints(values) & 0x7fffffff) > int32_t(bits_of(HALF_MAX));
  return Floats(Ints(values) | (is_beyond & 0x7fc00000));
}

// value = scale * multiplier * code
struct Rounded {
  Ints codes[GROUP_VECTORS];
  float scale;  // not finite if a value is not
  Ints multipliers;
};

// Codes reach LARGEST, and the multipliers are 1.
//
// With BY_PAIRS, the sum of each pair of codes stays within 128 too. That coarsens them, so the first
// pairs and the second pairs of every four each get a multiplier, in lanes 0 and 2, which more than
// makes up for it.
template <bool BY_PAIRS = false, int LARGEST = 127>
ALWAYS_INLINE Rounded round_group(const Floats (&values)[GROUP_VECTORS]) {
  constexpr int LARGEST_MULTIPLIER = BY_PAIRS ? 1 << 14 : 1;
  // Magnitudes are compared as integers, which puts NaN above everything.
  auto higher = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints tops{};
  UNROLL for (Floats vector : values) {
    tops = higher(tops, Ints(vector) & 0x7fffffff);
    if (BY_PAIRS) tops = higher(tops, Ints(vector + swap_lanes(vector, 1)) & 0x7fffffff);
  }
  UNROLL for (int bit = 1; bit < LANES; bit *= 2) if (bit != 2) tops = higher(tops, swap_lanes(tops, bit));
  Floats top = Floats(higher(tops, swap_lanes(tops, 2)));

  Rounded rounded{.scale = top[0] / (LARGEST * LARGEST_MULTIPLIER), .multipliers = Ints{} + 1};
  if (!(top[0] > 1e-24f && top[0] < INF)) return rounded;
  Floats inverse = float(LARGEST * LARGEST_MULTIPLIER) / top;
  if (BY_PAIRS) {
    rounded.multipliers += __builtin_convertvector(Floats(tops) * inverse * (1.f / 127), Ints);
    inverse /= to_floats(rounded.multipliers);
  }
  UNROLL for (int i = 0; i < GROUP_VECTORS; i++) rounded.codes[i] =
      Ints(Words(fma(values[i], inverse, splat(ROUNDER))) - bits_of(ROUNDER));
  return rounded;
}

}  // namespace tailrace::TAILRACE_ISA
