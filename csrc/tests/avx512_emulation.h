// The AVX-512 intrinsics that simd/avx512.h uses, made of AVX2, so that tests can run the
// 16-lane kernels on a processor without them. Never part of a release build.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "kernels/numbers.h"

namespace tailrace::emulation {

using Wide = float __attribute__((vector_size(64)));

struct Halves {
  __m256 low, high;
};

inline Halves split(Wide vector) { return __builtin_bit_cast(Halves, vector); }
inline Wide join(__m256 low, __m256 high) { return __builtin_bit_cast(Wide, Halves{low, high}); }

inline Wide set1(float value) { return join(_mm256_set1_ps(value), _mm256_set1_ps(value)); }

inline Wide fmadd(Wide a, Wide b, Wide c) {
  return join(_mm256_fmadd_ps(split(a).low, split(b).low, split(c).low),
              _mm256_fmadd_ps(split(a).high, split(b).high, split(c).high));
}

inline Wide vfmadd231ps(Wide sum, Wide a, Wide b) { return fmadd(a, b, sum); }

inline Wide max(Wide a, Wide b) { return a > b ? a : b; }
inline Wide min(Wide a, Wide b) { return a < b ? a : b; }

inline Wide cvtph(__m256i halves) {
  return join(_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
              _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)));
}

inline __m256i cvtps_ph(Wide vector) {
  return _mm256_set_m128i(_mm256_cvtps_ph(split(vector).high, _MM_FROUND_TO_NEAREST_INT),
                          _mm256_cvtps_ph(split(vector).low, _MM_FROUND_TO_NEAREST_INT));
}

// Lane i of the result, of type Out, is make(i).
template <class Out, int BYTES = 64, class Make>
inline auto lanes(Make make) {
  typedef long long Result __attribute__((vector_size(BYTES)));
  Out out[BYTES / sizeof(Out)];
  for (size_t i = 0; i < BYTES / sizeof(Out); i++) out[i] = make(i);
  return __builtin_bit_cast(Result, out);
}

template <class Lane, class Vector>
inline Lane lane(const Vector& vector, int index) {
  Lane value;
  memcpy(&value, reinterpret_cast<const char*>(&vector) + index * sizeof value, sizeof value);
  return value;
}

// An instruction that works within 128 bits is its AVX2 form on each half.
template <__m256i (*NARROW)(__m256i, __m256i)>
inline __m512i doubled(__m512i a, __m512i b) {
  __m256i halves[2];
  for (int i = 0; i < 2; i++) halves[i] = NARROW(lane<__m256i>(a, i), lane<__m256i>(b, i));
  return __builtin_bit_cast(__m512i, halves);
}

inline __m256i add_epi16(__m256i a, __m256i b) { return _mm256_add_epi16(a, b); }
inline __m256i madd_epi16(__m256i a, __m256i b) { return _mm256_madd_epi16(a, b); }
inline __m256i maddubs_epi16(__m256i a, __m256i b) { return _mm256_maddubs_epi16(a, b); }
inline __m256i shuffle_epi8(__m256i a, __m256i b) { return _mm256_shuffle_epi8(a, b); }

inline __m512i broadcast_i32x4(__m128i a) {
  return lanes<int32_t>([&](int i) { return lane<int32_t>(a, i % 4); });
}
inline __m512i cvtepi8_epi32(__m128i a) {
  return lanes<int32_t>([&](int i) { return lane<int8_t>(a, i); });
}
inline __m128i cvtepi32_epi8(__m512i a) {
  return lanes<int8_t, 16>([&](int i) { return lane<int32_t>(a, i); });
}

// These two serve AVX-VNNI as well. Their sums wrap.
template <class Sums, class A, class B>
inline Sums vpdpwssd(Sums sums, A a, B b) {
  __m256i halves[sizeof sums / 32];
  for (size_t i = 0; i < sizeof sums / 32; i++)
    halves[i] =
        _mm256_add_epi32(lane<__m256i>(sums, i), madd_epi16(lane<__m256i>(a, i), lane<__m256i>(b, i)));
  return __builtin_bit_cast(Sums, halves);
}

// Unsigned bytes of `a` times signed bytes of `b`.
template <class Sums, class A, class B>
inline Sums vpdpbusd(Sums sums, A a, B b) {
  typedef int16_t Words __attribute__((vector_size(sizeof sums)));
  typedef uint16_t Unsigned __attribute__((vector_size(sizeof sums)));
  sums = vpdpwssd(sums, Unsigned(a) & 255, Words(Unsigned(b) << 8) >> 8);
  return vpdpwssd(sums, Unsigned(a) >> 8, Words(b) >> 8);
}

}  // namespace tailrace::emulation

#undef _mm512_cvtps_ph
#undef _mm512_extracti64x4_epi64
#define _mm512_extracti64x4_epi64 tailrace::emulation::lane<__m256i>
#define _mm512_castsi512_si256(vector) tailrace::emulation::lane<__m256i>(vector, 0)
#define _mm512_set1_ps tailrace::emulation::set1
#define _mm512_fmadd_ps tailrace::emulation::fmadd
#define _mm512_max_ps tailrace::emulation::max
#define _mm512_min_ps tailrace::emulation::min
#define _mm512_cvtph_ps tailrace::emulation::cvtph
#define _mm512_cvtps_ph(vector, rounding) tailrace::emulation::cvtps_ph(vector)
#define ACCUMULATE(instruction, sum, a, b) sum = tailrace::emulation::instruction(sum, a, b)
#define _mm512_broadcast_i32x4 tailrace::emulation::broadcast_i32x4
#define _mm512_cvtepi8_epi32 tailrace::emulation::cvtepi8_epi32
#define _mm512_cvtepi32_epi8 tailrace::emulation::cvtepi32_epi8
#define _mm512_add_epi16 tailrace::emulation::doubled<tailrace::emulation::add_epi16>
#define _mm512_madd_epi16 tailrace::emulation::doubled<tailrace::emulation::madd_epi16>
#define _mm512_maddubs_epi16 tailrace::emulation::doubled<tailrace::emulation::maddubs_epi16>
#define _mm512_shuffle_epi8 tailrace::emulation::doubled<tailrace::emulation::shuffle_epi8>
