// The narrow float types, one value at a time. Conversions round to nearest, ties to even.
#pragma once

#include <cstdint>

namespace tailrace {

enum class Half : uint16_t {};
enum class Bfloat : uint16_t {};
enum class E4m3 : uint8_t {};

constexpr float HALF_MAX = 65504.f;

// Static, so that a copy compiled for one instruction set is never linked into another's code.
static inline float float_from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
static inline uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }

static inline float to_float(float value) { return value; }
static inline float to_float(Bfloat value) { return float_from_bits(uint32_t(value) << 16); }

static inline float to_float(Half value) {
  uint32_t sign = (uint32_t(value) & 0x8000) << 16, magnitude = uint32_t(value) & 0x7fff;
  uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 255 - 31 : 127 - 15) << 23);
  return float_from_bits(sign | (magnitude < 0x400 ? bits_of(magnitude * 0x1p-24f) : normal));
}

// An E4M3 number's bits make a half that is this much of its value, subnormal or not.
constexpr float E4M3_UNIT = 0x1p-8f;

// Not for NaN, which is refused at load.
static inline float to_float(E4m3 value) {
  return to_float(Half((uint8_t(value) & 0x80) << 8 | (uint8_t(value) & 0x7f) << 7)) / E4M3_UNIT;
}

static inline Bfloat to_bfloat(float value) {
  uint32_t bits = bits_of(value);
  return Bfloat(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline Half to_half(float value) {
  uint32_t sign = bits_of(value) >> 16 & 0x8000, magnitude = bits_of(value) & 0x7fffffff;
  if (magnitude >= bits_of(65536.f)) return Half(sign | (value != value ? 0x7e00 : 0x7c00));
  // Floats from 0.5 to 1 are 2^-24 apart, as subnormal halves are: the addition does the rounding.
  if (magnitude < bits_of(0x1p-14f))
    return Half(sign | (bits_of(float_from_bits(magnitude) + 0.5f) - bits_of(0.5f)));
  return Half(sign | (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

static constexpr int smaller(int a, int b) { return a < b ? a : b; }

template <class Integer>
static constexpr Integer ceil_div(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
static constexpr Integer round_up(Integer value, Integer multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace tailrace
