// The vector primitives of the instruction set being compiled, and what is built on them alone.
//
// Sources are compiled without contraction or reassociation, so each rounding is one written here.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/numbers.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NEVER_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

namespace tailrace::TAILRACE_ISA {

#if defined(TAILRACE_SIMD_AVX512)
constexpr int LANES = 16;
#define ISA_HEADER "simd/avx512.h"
#elif defined(TAILRACE_SIMD_AVX2)
constexpr int LANES = 8;
#define ISA_HEADER "simd/avx2.h"
#else
constexpr int LANES = 4;
#define ISA_HEADER "simd/portable.h"
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));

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

template <class Combine>
ALWAYS_INLINE float fold(Floats vector, Combine combine) {
  UNROLL for (int half = LANES / 2; half; half /= 2) {
    Floats swapped;
    UNROLL for (int i = 0; i < LANES; i++) swapped[i] = vector[i ^ half];
    vector = combine(vector, swapped);
  }
  return vector[0];
}

ALWAYS_INLINE float sum_of(Floats vector) {
  return fold(vector, [](Floats a, Floats b) { return a + b; });
}

ALWAYS_INLINE float max_of(Floats vector) {
  return fold(vector, [](Floats a, Floats b) { return max(a, b); });
}

// For x <= 0, to 3 parts in 10^7. Exactly 1 at 0, and exactly 0 below -87.
ALWAYS_INLINE Floats exp_negative(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer, which is then in the low bits.
  Floats shifted = fma(x, splat(1.44269504f), splat(12582912.f));
  Floats twos = shifted - 12582912.f;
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
