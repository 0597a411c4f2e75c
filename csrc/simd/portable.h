// The compiler's own 128-bit vectors, which every 64-bit processor has.
#pragma once

namespace tailrace::TAILRACE_ISA {

constexpr int ACCUMULATORS = 8;

ALWAYS_INLINE Floats splat(float value) { return Floats{value, value, value, value}; }
ALWAYS_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
// As on x86, a NaN on either side gives `b`.
ALWAYS_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
ALWAYS_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

ALWAYS_INLINE void add_product(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }

template <class Vector>
ALWAYS_INLINE void settle(Vector&) {}

// The second bfloat16 of each lane.
ALWAYS_INLINE Floats widen_second(const uint8_t* pairs) { return Floats(load<Words>(pairs) & 0xffff0000u); }

ALWAYS_INLINE Floats widen(const Half* from) {
  return Floats{to_float(from[0]), to_float(from[1]), to_float(from[2]), to_float(from[3])};
}

ALWAYS_INLINE void narrow(Half* to, Floats vector) {
  for (int i = 0; i < LANES; i++) to[i] = to_half(vector[i]);
}

}  // namespace tailrace::TAILRACE_ISA
