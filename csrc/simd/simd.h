// The vector primitives of the instruction set being compiled, and what is built on them alone.
//
// Sources are compiled without contraction or reassociation, so each rounding is one written here.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/formats.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for lambdas
#define NEVER_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

namespace tailrace::TAILRACE_ISA {

#if defined(TAILRACE_SIMD_AVX512)
constexpr int LANES = 16;
#define ISA_HEADER "simd/avx512.h"
#elif defined(TAILRACE_SIMD_AVX2)
constexpr int LANES = 8;
#define ISA_HEADER "simd/avx2.h"
#elif defined(TAILRACE_SIMD_NEON)
constexpr int LANES = 4;
#define ISA_HEADER "simd/neon.h"
#else
constexpr int LANES = 4;
#define ISA_HEADER "simd/portable.h"
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = int16_t __attribute__((vector_size(4 * LANES)));

// What add_byte_products does with the four weights and four signed inputs of a lane.
enum class ByteProduct {
  signed_quads,    // adds them to a 32-bit sum
  unsigned_quads,  // the same, for unsigned weights
  unsigned_pairs,  // adds two to each 16-bit half, modulo 2^16; byte_sums joins the halves
};

template <class Vector = Floats>
ALWAYS_INLINE Vector load(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

}  // namespace tailrace::TAILRACE_ISA

#include ISA_HEADER

namespace tailrace::TAILRACE_ISA {

constexpr float INF = __builtin_inff();

ALWAYS_INLINE void store(float* to, Floats vector) { memcpy(to, &vector, sizeof vector); }

ALWAYS_INLINE Floats widen(const float* from) { return load(from); }
ALWAYS_INLINE void narrow(float* to, Floats vector) { store(to, vector); }

// Lanes from `count` on are `fill`, and their memory is not touched.
ALWAYS_INLINE Floats load_first(const float* from, int count, float fill = 0) {
  if (count >= LANES) return load(from);
  float lanes[LANES];
  for (int i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

ALWAYS_INLINE void store_first(float* to, Floats vector, int count) {
  if (count >= LANES) return store(to, vector);
  float lanes[LANES];
  store(lanes, vector);
  for (int i = 0; i < count; i++) to[i] = lanes[i];
}

ALWAYS_INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

ALWAYS_INLINE Floats to_floats(Ints vector) { return __builtin_convertvector(vector, Floats); }

// Lane i of the result is lane i ^ bit.
template <class Vector>
ALWAYS_INLINE Vector swap_lanes(Vector vector, int bit) {
  Vector swapped;
  UNROLL for (int i = 0; i < LANES; i++) swapped[i] = vector[i ^ bit];
  return swapped;
}

// Makes the compiler load again what `pointer` leads to, where keeping it would cause spills.
ALWAYS_INLINE void forget(const uint8_t*& pointer) { asm volatile("" : "+r"(pointer)); }

template <class Combine>
ALWAYS_INLINE float fold(Floats vector, Combine combine) {
  UNROLL for (int bit = LANES / 2; bit; bit /= 2) vector = combine(vector, swap_lanes(vector, bit));
  return vector[0];
}

ALWAYS_INLINE float sum_of(Floats vector) {
  return fold(vector, [](Floats a, Floats b) { return a + b; });
}

ALWAYS_INLINE float max_of(Floats vector) {
  return fold(vector, [](Floats a, Floats b) { return max(a, b); });
}

// Adding it rounds a float to an integer, which is then in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

struct Rounded {
  Ints codes[GROUP / LANES];
  float scale;  // not finite if a value is not
};

// Scales a group so that its largest magnitude is `largest_code`.
ALWAYS_INLINE Rounded round_group(const Floats (&values)[GROUP / LANES], int largest_code) {
  // Compared as integers, which puts NaN above everything.
  auto higher = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints top{};
  UNROLL for (Floats vector : values) top = higher(top, Ints(vector) & 0x7fffffff);
  UNROLL for (int bit = LANES / 2; bit; bit /= 2) top = higher(top, swap_lanes(top, bit));
  float magnitude = Floats(top)[0];
  bool is_usable = magnitude > 1e-30f && magnitude < INF;
  Floats inverse = splat(is_usable ? largest_code / magnitude : 0);
  Rounded rounded{.scale = magnitude / largest_code};
  UNROLL for (int i = 0; i < GROUP / LANES; i++) rounded.codes[i] =
      Ints(Words(fma(values[i], inverse, splat(ROUNDER))) - bits_of(ROUNDER));
  if (!is_usable) memset(rounded.codes, 0, sizeof rounded.codes);
  return rounded;
}

// For x <= 0, to 3 parts in 10^7. Exactly 1 at 0, and exactly 0 below -87.
ALWAYS_INLINE Floats exp_negative(Floats x) {
  Floats shifted = fma(x, splat(1.44269504f), splat(ROUNDER));
  Floats twos = shifted - ROUNDER;
  Floats rest = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), x));  // x - twos * ln 2
  Floats series = splat(1.f / 720);
  series = fma(series, rest, splat(1.f / 120));
  series = fma(series, rest, splat(1.f / 24));
  series = fma(series, rest, splat(1.f / 6));
  series = fma(series, rest, splat(0.5f));
  series = fma(series, rest, splat(1.f));
  series = fma(series, rest, splat(1.f));
  Floats power = Floats((Words(shifted) + 127) << 23);
  return Floats(Ints(series * power) & ~(x < -87.f));
}

ALWAYS_INLINE Floats silu(Floats x) {
  Floats small = exp_negative(Floats(Words(x) | 0x80000000u));
  return (x < 0.f ? x * small : x) / (small + 1.f);
}

}  // namespace tailrace::TAILRACE_ISA
