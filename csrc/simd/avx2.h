// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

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

ALWAYS_INLINE void narrow(Half* to, Floats vector) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace tailrace::TAILRACE_ISA
