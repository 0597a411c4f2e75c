// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

namespace tailrace::TAILRACE_ISA {

constexpr int LANES = 8;
constexpr int ACCUMULATORS = 12;  // of 16 registers
using Floats = float __attribute__((vector_size(32)));

ALWAYS_INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
ALWAYS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
ALWAYS_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
ALWAYS_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }

ALWAYS_INLINE Floats widen(const Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

ALWAYS_INLINE void narrow(Half* to, Floats vector) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace tailrace::TAILRACE_ISA
