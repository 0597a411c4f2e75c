// 64-bit Arm's NEON, with its dot product.
#pragma once

#include <arm_neon.h>

namespace tailrace::TAILRACE_ISA {

constexpr int ACCUMULATORS = 24;  // of 32 registers
constexpr ByteProduct BYTE_PRODUCT = ByteProduct::signed_quads;

ALWAYS_INLINE Floats splat(float value) { return vdupq_n_f32(value); }
ALWAYS_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// A NaN on either side gives a NaN.
ALWAYS_INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
ALWAYS_INLINE Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
ALWAYS_INLINE void add_product(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }

template <class Vector>
ALWAYS_INLINE void settle(Vector& vector) {
  asm volatile("" : "+w"(vector));
}

ALWAYS_INLINE Floats widen_second(const uint8_t* pairs) { return Floats(load<Words>(pairs) & 0xffff0000u); }
ALWAYS_INLINE Floats widen(const Half* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }

ALWAYS_INLINE Floats widen_halves(Shorts halves, int half) {
  return vcvt_f32_f16(vreinterpret_f16_s16(half ? vget_high_s16(halves) : vget_low_s16(halves)));
}

ALWAYS_INLINE Floats widen(const int8_t* from) {
  int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(load<int32_t>(from)));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}

ALWAYS_INLINE void narrow(Half* to, Floats vector) {
  float16x4_t halves = vcvt_f16_f32(vector);
  memcpy(to, &halves, sizeof halves);
}

ALWAYS_INLINE void narrow_group(int8_t* to, const Ints (&codes)[GROUP / LANES]) {
  UNROLL for (int i = 0; i < GROUP / LANES; i += 2)
      vst1_s8(to + i * LANES, vmovn_s16(vcombine_s16(vmovn_s32(codes[i]), vmovn_s32(codes[i + 1]))));
}

ALWAYS_INLINE Words look_up(const uint8_t* table, Words indices) {
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}

ALWAYS_INLINE void add_byte_products(Ints& sums, Words weights, Ints inputs) {
  sums = vdotq_s32(sums, int8x16_t(weights), int8x16_t(inputs));
}

ALWAYS_INLINE Ints byte_sums(Ints sums, Ints) { return sums; }

}  // namespace tailrace::TAILRACE_ISA
