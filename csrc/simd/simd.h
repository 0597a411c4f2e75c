// The vector primitives of the instruction set being compiled, and what is built on them alone.
//
// Sources are compiled without contraction or reassociation, so each rounding is one written here.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/formats.h"

#define NEVER_INLINE __attribute__((noinline))
#ifdef TAILRACE_EMULATE  // unrolled, the emulation takes many minutes to compile
#define INLINED
#define UNROLL _Pragma("GCC unroll 1")
#else
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define ALWAYS_INLINE inline INLINED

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
using Bytes = uint8_t __attribute__((vector_size(4 * LANES)));
using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * LANES)));

// What add_byte_products does with the four weights and four signed inputs of a lane.
enum class ByteProduct {
  signed_quads,    // adds them to a 32-bit sum
  unsigned_quads,  // the same, for unsigned weights
  unsigned_pairs,  // adds two to each 16-bit half; byte_sums weighs and joins them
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
ALWAYS_INLINE void store(int32_t* to, Ints vector) { memcpy(to, &vector, sizeof vector); }

ALWAYS_INLINE Floats widen(const float* from) { return load(from); }
ALWAYS_INLINE void narrow(float* to, Floats vector) { store(to, vector); }

// `pairs` has two E4M3 numbers for each lane of two vectors. Gives the first or second, times E4M3_UNIT.
ALWAYS_INLINE Floats widen_e4m3(const uint8_t* pairs, bool second, int vector) {
  auto bytes = load<UnsignedShorts>(pairs);
  return widen_halves(Shorts(second ? bytes : bytes << 8) >> 1 & int16_t(0xbf80), vector);
}

// Replaces each index by its entry. Gather instructions are no faster, and on some processors far slower.
inline NEVER_INLINE void look_up_entries(const uint16_t* codebook, uint16_t* indices, int count) {
  for (uint16_t* end = indices + count; indices < end; indices += 16) {
    UNROLL for (int i = 0; i < 16; i++) {
      uint32_t entry = codebook[indices[i]];
      asm("" : "+r"(entry));  // keeps the compiler from building vectors lane by lane
      indices[i] = entry;
    }
  }
}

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
template <class Target>
ALWAYS_INLINE void forget(Target*& pointer) {
  asm volatile("" : "+r"(pointer));
}

template <class Vector, class Combine>
ALWAYS_INLINE auto fold(Vector vector, Combine combine) {
  UNROLL for (int bit = LANES / 2; bit; bit /= 2) vector = combine(vector, swap_lanes(vector, bit));
  return +vector[0];
}

constexpr auto plus = [](auto a, auto b) INLINED { return a + b; };

// Combines each lane with lane ^ bit. The lanes that lack the bit get those of `a`, and the others those of
// `b`.
template <class Vector, class Combine>
ALWAYS_INLINE Vector fold_across(Vector a, Vector b, int bit, Combine combine) {
  const Ints takes_b = (lane_numbers() & bit) != 0;
  return combine(takes_b ? b : a, swap_lanes(takes_b ? a : b, bit));
}

// Lane i of the result is the fold of vectors[i], which are overwritten.
template <class Vector, class Combine>
ALWAYS_INLINE Vector fold_each(Vector (&vectors)[LANES], Combine combine) {
  UNROLL for (int bit = 1; bit < LANES; bit *= 2) {
    UNROLL for (int first = 0; first < LANES; first += 2 * bit) vectors[first] =
        fold_across(vectors[first], vectors[first + bit], bit, combine);
  }
  return vectors[0];
}

template <class Vector>
ALWAYS_INLINE auto sum_of(Vector vector) {
  return fold(vector, plus);
}

ALWAYS_INLINE float max_of(Floats vector) {
  return fold(vector, [](Floats a, Floats b) { return max(a, b); });
}

// Adding it rounds a float to an integer, which is then in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

// Replaces each x <= 0 by exp(x), to 3 parts in 10^7: exactly 1 at 0, and exactly 0 from -88 down.
// One is a long chain of dependent steps, so several go through each step together.
template <int COUNT>
ALWAYS_INLINE void exp_negative(Floats (&x)[COUNT]) {
  Floats shifted[COUNT], series[COUNT];
  auto each = [](Floats(&out)[COUNT], auto step)
                  INLINED { UNROLL for (int i = 0; i < COUNT; i++) settle(out[i] = step(i)); };
  each(x, [&](int i) { return max(splat(-88.f), x[i]); });  // keeps NaN
  // The low bits become the exponent field of the nearest power of two: all zero at -88.
  each(shifted, [&](int i) { return fma(x[i], splat(1.44269504f), splat(ROUNDER + 127)); });
  each(series, [&](int i) { return shifted[i] - (ROUNDER + 127); });
  each(x, [&](int i) { return fma(series[i], splat(-0.693359375f), x[i]); });  // ln 2, in two parts
  each(x, [&](int i) { return fma(series[i], splat(2.12194440e-4f), x[i]); });
  each(series, [&](int i) { return fma(x[i], splat(1.f / 720), splat(1.f / 120)); });
  constexpr float COEFFICIENTS[] = {1.f / 24, 1.f / 6, 0.5f, 1, 1};
  UNROLL for (float coefficient : COEFFICIENTS)
      each(series, [&](int i) { return fma(series[i], x[i], splat(coefficient)); });
  each(x, [&](int i) { return series[i] * Floats(Words(shifted[i]) << 23); });
}

template <int COUNT>
ALWAYS_INLINE void silu(Floats (&x)[COUNT]) {
  Floats small[COUNT];
  UNROLL for (int i = 0; i < COUNT; i++) small[i] = Floats(Words(x[i]) | 0x80000000u);
  exp_negative(small);
  UNROLL for (int i = 0; i < COUNT; i++) x[i] = (x[i] < 0.f ? x[i] * small[i] : x[i]) / (small[i] + 1.f);
}

// x times the normal distribution's mass below x, to 2 parts in 10^7 of max(1, x).
template <int COUNT>
ALWAYS_INLINE void gelu(Floats (&x)[COUNT]) {
  // A fit to the logarithm of the mass beyond t, for t from 0 to 6.
  constexpr float COEFFICIENTS[] = {-5.03945281e-4f, 5.50360605e-3f, -3.68689969e-2f,
                                    -0.318112433f,   -0.797913492f,  -0.693146408f};
  Floats size[COUNT], tail[COUNT];
  UNROLL for (int i = 0; i < COUNT; i++) {
    size[i] = min(Floats(Words(x[i]) & 0x7fffffffu), splat(6.f));
    tail[i] = splat(1.96414167e-5f);
  }
  UNROLL for (float coefficient : COEFFICIENTS) {
    UNROLL for (int i = 0; i < COUNT; i++) settle(tail[i] = fma(tail[i], size[i], splat(coefficient)));
  }
  exp_negative(tail);
  UNROLL for (int i = 0; i < COUNT; i++) x[i] = fma(-size[i], tail[i], max(Floats{}, x[i]));  // keeps NaN
}

}  // namespace tailrace::TAILRACE_ISA
