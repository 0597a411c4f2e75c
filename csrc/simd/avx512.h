// AVX-512 (F, BW, DQ, VL), with its dot products if TAILRACE_SIMD_VNNI is set.
#pragma once

#ifdef TAILRACE_EMULATE
#include "tests/avx512_emulation.h"
#else
#include <immintrin.h>
#endif

namespace tailrace::TAILRACE_ISA {

constexpr int ACCUMULATORS = 24;  // of 32 registers

ALWAYS_INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
ALWAYS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
ALWAYS_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
ALWAYS_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }

// Has the value computed here and in a register: compilers reorder a tile's work until it spills.
template <class Vector>
ALWAYS_INLINE void settle([[maybe_unused]] Vector& vector) {
#ifndef TAILRACE_EMULATE
  asm volatile("" : "+v"(vector));
#endif
}

// Written out, for the same reason.
#ifndef TAILRACE_EMULATE
#define ACCUMULATE(instruction, sum, a, b) \
  asm volatile(#instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif

ALWAYS_INLINE void add_product(Floats& sum, Floats a, Floats b) { ACCUMULATE(vfmadd231ps, sum, a, b); }

// The second bfloat16 of each lane.
ALWAYS_INLINE Floats widen_second(const uint8_t* pairs) { return Floats(load<Words>(pairs) & 0xffff0000u); }

ALWAYS_INLINE Floats widen(const Half* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

// The first or second half of the vector, as float16 numbers.
ALWAYS_INLINE Floats widen_halves(Shorts halves, int half) {
  __m512i bits = __m512i(halves);
  return _mm512_cvtph_ps(half ? _mm512_extracti64x4_epi64(bits, 1) : _mm512_castsi512_si256(bits));
}

ALWAYS_INLINE void narrow(Half* to, Floats vector) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
}

ALWAYS_INLINE Floats widen(const int8_t* from) {
  return __builtin_convertvector(Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))), Floats);
}

ALWAYS_INLINE void narrow_group(int8_t* to, const Ints (&codes)[2]) {
  __m128i bytes[2] = {_mm512_cvtepi32_epi8(__m512i(codes[0])), _mm512_cvtepi32_epi8(__m512i(codes[1]))};
  memcpy(to, bytes, sizeof bytes);
}

// Each byte of `indices` picks one of the table's 16.
ALWAYS_INLINE Words look_up(const uint8_t* table, Words indices) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
}

// Each 16-bit half gets the sum of two products, of an unsigned and a signed byte.
ALWAYS_INLINE Ints byte_products(Words weights, Ints inputs) {
  return Ints(_mm512_maddubs_epi16(__m512i(weights), __m512i(inputs)));
}

#ifdef TAILRACE_SIMD_VNNI

constexpr ByteProduct BYTE_PRODUCT = ByteProduct::unsigned_quads;

ALWAYS_INLINE void add_byte_products(Ints& sums, Words weights, Ints inputs) {
  ACCUMULATE(vpdpbusd, sums, weights, inputs);
}
ALWAYS_INLINE Ints byte_sums(Ints sums, Ints) { return sums; }

// Without VNNI these would be no faster than floats.
#define HAS_INT16_PRODUCTS
ALWAYS_INLINE void add_int16_products(Ints& sums, Ints a, Ints b) { ACCUMULATE(vpdpwssd, sums, a, b); }

#else

constexpr ByteProduct BYTE_PRODUCT = ByteProduct::unsigned_pairs;

ALWAYS_INLINE void add_byte_products(Ints& sums, Words weights, Ints inputs) {
  Shorts pairs = Shorts(byte_products(weights, inputs));
  sums = Ints(_mm512_add_epi16(__m512i(sums), __m512i(pairs)));
  settle(sums);
}

ALWAYS_INLINE Ints byte_sums(Ints sums, Ints multipliers) {
  return Ints(_mm512_madd_epi16(__m512i(sums), __m512i(multipliers)));
}

#endif

}  // namespace tailrace::TAILRACE_ISA
