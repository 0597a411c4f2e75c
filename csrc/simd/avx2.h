// AVX2 with FMA and F16C, and with AVX-VNNI's dot products if TAILRACE_SIMD_VNNI is set.
#pragma once

#ifdef TAILRACE_EMULATE
#include "tests/avx512_emulation.h"
#else
#include <immintrin.h>
#endif

namespace tailrace::TAILRACE_ISA {

constexpr int ACCUMULATORS = 12;  // of 16 registers

ALWAYS_INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
ALWAYS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
ALWAYS_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
ALWAYS_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }

// Written out, because compilers move a tile's sums between registers until they spill.
ALWAYS_INLINE void add_product(Floats& sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

// Has the value computed here and in a register, for the same reason.
template <class Vector>
ALWAYS_INLINE void settle(Vector& vector) {
  asm volatile("" : "+x"(vector));
}

// The second bfloat16 of each lane; reads two bytes past them. On Zen 2 a shift runs beside the
// multiply-adds for free, where a mask costs a third of their rate.
ALWAYS_INLINE Floats widen_second(const uint8_t* pairs) {
  return Floats(_mm256_slli_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(pairs + 2)), 16));
}

ALWAYS_INLINE Floats widen(const Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

// The first or second half of the vector, as float16 numbers.
ALWAYS_INLINE Floats widen_halves(Shorts halves, int half) {
  __m256i bits = __m256i(halves);
  return _mm256_cvtph_ps(half ? _mm256_extracti128_si256(bits, 1) : _mm256_castsi256_si128(bits));
}

ALWAYS_INLINE void narrow(Half* to, Floats vector) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
}

ALWAYS_INLINE Floats widen(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

ALWAYS_INLINE void narrow_group(int8_t* to, const Ints (&codes)[4]) {
  __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(codes[0]), __m256i(codes[1])),
                                     _mm256_packs_epi32(__m256i(codes[2]), __m256i(codes[3])));
  bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  memcpy(to, &bytes, sizeof bytes);
}

// Each byte of `indices` picks one of the table's 16.
ALWAYS_INLINE Words look_up(const uint8_t* table, Words indices) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
}

// Each 16-bit half gets the sum of two products, of an unsigned and a signed byte.
ALWAYS_INLINE Ints byte_products(Words weights, Ints inputs) {
  return Ints(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
}

// add_int16_products adds to each lane of `sums` the products of both pairs of 16-bit integers in that lane.
#define HAS_INT16_PRODUCTS

#ifdef TAILRACE_SIMD_VNNI

#ifndef TAILRACE_EMULATE
#define ACCUMULATE(instruction, sum, a, b) \
  asm volatile("%{vex%} " #instruction " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

constexpr ByteProduct BYTE_PRODUCT = ByteProduct::unsigned_quads;

ALWAYS_INLINE void add_byte_products(Ints& sums, Words weights, Ints inputs) {
  ACCUMULATE(vpdpbusd, sums, weights, inputs);
}
ALWAYS_INLINE Ints byte_sums(Ints sums, Ints) { return sums; }

ALWAYS_INLINE void add_int16_products(Ints& sums, Ints a, Ints b) { ACCUMULATE(vpdpwssd, sums, a, b); }

#else

constexpr ByteProduct BYTE_PRODUCT = ByteProduct::unsigned_pairs;

// kernels/integer_scales.h needs the next three.
#define HAS_INTEGER_SCALES

// a * b / 2^15, rounded to the nearest.
ALWAYS_INLINE Shorts multiply_fractions(Shorts a, Shorts b) {
  return Shorts(_mm256_mulhrs_epi16(__m256i(a), __m256i(b)));
}

// Of the low 16 bits of each lane of both.
ALWAYS_INLINE Ints join_halves(Ints low, Ints high) {
  return Ints(_mm256_blend_epi16(__m256i(low), __m256i(Words(high) << 16), 0xaa));
}

ALWAYS_INLINE Ints widen_bytes(const int8_t* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

ALWAYS_INLINE void add_byte_products(Ints& sums, Words weights, Ints inputs) {
  Shorts pairs = Shorts(byte_products(weights, inputs));
  asm volatile("vpaddw %1, %0, %0" : "+x"(sums) : "x"(pairs));
}

ALWAYS_INLINE Ints byte_sums(Ints sums, Ints multipliers) {
  return Ints(_mm256_madd_epi16(__m256i(sums), __m256i(multipliers)));
}

ALWAYS_INLINE void add_int16_products(Ints& sums, Ints a, Ints b) {
  asm volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(byte_sums(a, b)));
}

#endif

}  // namespace tailrace::TAILRACE_ISA
