// The compiler's own 128-bit vectors, which every 64-bit processor has.
#pragma once

namespace tailrace::TAILRACE_ISA {

constexpr int ACCUMULATORS = 8;
constexpr ByteProduct BYTE_PRODUCT = ByteProduct::signed_quads;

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

// The first or second half of the vector, as finite float16 numbers.
ALWAYS_INLINE Floats widen_halves(Shorts halves, int half) {
  const int at = LANES * half;
  Ints bits{halves[at], halves[at + 1], halves[at + 2], halves[at + 3]}, magnitude = bits & 0x7fff;
  Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return Floats((bits & INT32_MIN) |
                (magnitude < 0x400 ? subnormal : (magnitude << 13) + ((127 - 15) << 23)));
}

ALWAYS_INLINE void narrow(Half* to, Floats vector) {
  for (int i = 0; i < LANES; i++) to[i] = to_half(vector[i]);
}

ALWAYS_INLINE Floats widen(const int8_t* from) {
  return Floats{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
}

ALWAYS_INLINE void narrow_group(int8_t* to, const Ints (&codes)[GROUP / LANES]) {
  for (int i = 0; i < GROUP; i++) to[i] = codes[i / LANES][i % LANES];
}

// Each byte of `indices` picks one of the table's 16.
inline Words look_up(const uint8_t* table, Words indices) {
  uint8_t bytes[sizeof indices];
  memcpy(bytes, &indices, sizeof bytes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
}

// Inputs are never -128, so two products fit 16 bits.
ALWAYS_INLINE void add_byte_products(Ints& sums, Words weights, Ints inputs) {
  Shorts even = (Shorts(weights << 8) >> 8) * (Shorts(Words(inputs) << 8) >> 8);
  Words pairs = Words(even + (Shorts(weights) >> 8) * (Shorts(inputs) >> 8));
  sums += (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16);
}

ALWAYS_INLINE Ints byte_sums(Ints sums, Ints) { return sums; }

}  // namespace tailrace::TAILRACE_ISA
