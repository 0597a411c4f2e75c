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

ALWAYS_INLINE Floats magnitude(Floats values) { return Floats(Ints(values) & 0x7fffffff); }

// Magnitudes are compared as integers, which puts NaN above everything.
constexpr auto larger_magnitude = [](Floats a, Floats b)
                                      INLINED { return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); };

ALWAYS_INLINE Ints to_codes(Floats values, Floats inverse) {
  return Ints(Words(fma(values, inverse, splat(ROUNDER))) - bits_of(ROUNDER));
}

// value = scale * code
struct Rounded {
  Ints codes[GROUP_VECTORS];
  float scale;  // not finite if a value is not
};

// Codes reach LARGEST.
template <int LARGEST = 127>
ALWAYS_INLINE Rounded round_group(const Floats (&values)[GROUP_VECTORS]) {
  Floats tops{};
  UNROLL for (Floats vector : values) tops = larger_magnitude(tops, magnitude(vector));
  const float top = fold(tops, larger_magnitude);
  Rounded result{.scale = top / LARGEST};
  if (!(top > 1e-24f && top < INF)) return result;
  UNROLL for (int i = 0; i < GROUP_VECTORS; i++) result.codes[i] = to_codes(values[i], splat(LARGEST / top));
  return result;
}

// A scale may fall short of top / 127 by this factor, and the codes still round to 127 at most.
constexpr float SCALE_SLACK = 127 / 127.49f;

// The most that the magnitudes of `count` codes may sum to before rounding, for their products with such
// weights to sum within 16 bits.
constexpr float largest_sum(int largest_weight, int count) {
  return (INT16_MAX / largest_weight - count / 2) * SCALE_SLACK;
}

// For blocks of values that share a float scale, and each have an integer multiplier of it. A block is a
// lane.
struct Multiplied {
  float scale;  // not finite if a value is not
  Ints multipliers;
  Floats
      inverses;  // of scale * multiplier. They are 0 if the values are too small for a scale, or not finite
};

// Each block's scale is about `least`, and at least SCALE_SLACK of it. `top` is the largest of those.
ALWAYS_INLINE Multiplied with_multipliers(Floats least, float top, int largest_multiplier) {
  const float scale = top * (1.f / largest_multiplier);
  const Ints ones = Ints{} + 1;
  if (!(top > 1e-30f && top < INF)) return {scale, ones, Floats{}};
  const Floats ratios = least * (largest_multiplier / top);
  const Ints multipliers =
      __builtin_convertvector(max(ratios + 0.5f, fma(ratios, splat(SCALE_SLACK), splat(1))), Ints);
  return {scale, multipliers, 1.f / (to_floats(multipliers) * scale)};
}

// Each lane gets its own number in its low half, and that of lane ^ bit in its high half.
ALWAYS_INLINE Ints in_halves(Ints numbers, int bit) {
  return Ints((Words(numbers) & 0xffff) | Words(swap_lanes(numbers, bit)) << 16);
}

}  // namespace tailrace::TAILRACE_ISA
