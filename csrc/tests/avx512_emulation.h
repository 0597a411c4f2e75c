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

// The instruction adds the odd elements' product first.
inline Wide vdpbf16ps(Wide sum, Wide a, Wide b) {
  using Words = uint32_t __attribute__((vector_size(64)));
  sum = fmadd(Wide(Words(a) & 0xffff0000u), Wide(Words(b) & 0xffff0000u), sum);
  return fmadd(Wide(Words(a) << 16), Wide(Words(b) << 16), sum);
}

inline __m256i cvtneps_pbh(Wide vector) {
  Bfloat rounded[16];
  for (int i = 0; i < 16; i++) rounded[i] = to_bfloat(vector[i]);
  return __builtin_bit_cast(__m256i, rounded);
}

}  // namespace tailrace::emulation

#undef _mm512_cvtps_ph
#define __m256bh __m256i
#define _mm512_set1_ps tailrace::emulation::set1
#define _mm512_fmadd_ps tailrace::emulation::fmadd
#define _mm512_max_ps tailrace::emulation::max
#define _mm512_min_ps tailrace::emulation::min
#define _mm512_cvtph_ps tailrace::emulation::cvtph
#define _mm512_cvtps_ph(vector, rounding) tailrace::emulation::cvtps_ph(vector)
#define ACCUMULATE(instruction, sum, a, b) sum = tailrace::emulation::instruction(sum, a, b)
#define _mm512_cvtneps_pbh tailrace::emulation::cvtneps_pbh
