// AVX-512 (F, BW, DQ, VL), and with TAILRACE_SIMD_BF16 its bfloat16 dot product.
#pragma once

#ifdef TAILRACE_EMULATE_AVX512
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
#ifndef TAILRACE_EMULATE_AVX512
  asm volatile("" : "+v"(vector));
#endif
}

// Written out, for the same reason.
#ifndef TAILRACE_EMULATE_AVX512
#define ACCUMULATE(instruction, sum, a, b) \
  asm volatile(#instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif

ALWAYS_INLINE void add_product(Floats& sum, Floats a, Floats b) { ACCUMULATE(vfmadd231ps, sum, a, b); }

// The second bfloat16 of each lane.
ALWAYS_INLINE Floats widen_second(const uint8_t* pairs) { return Floats(load<Words>(pairs) & 0xffff0000u); }

ALWAYS_INLINE Floats widen(const Half* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

ALWAYS_INLINE void narrow(Half* to, Floats vector) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
}

#ifdef TAILRACE_SIMD_BF16
// Each lane of `a` and `b` holds two bfloat16 values; both products are added to that lane of `sum`.
ALWAYS_INLINE void add_pair_products(Floats& sum, Floats a, Floats b) { ACCUMULATE(vdpbf16ps, sum, a, b); }

ALWAYS_INLINE void narrow(Bfloat* to, Floats vector) {
  __m256bh rounded = _mm512_cvtneps_pbh(vector);
  memcpy(to, &rounded, sizeof rounded);
}
#endif

}  // namespace tailrace::TAILRACE_ISA
