#include "runtime/row_formats.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace tailrace {
namespace {

size_t block_bytes(Format format) {
  switch (format) {
    case Format::q8_0:
      return 34;
    case Format::q4_1:
      return 20;
    case Format::q5_0:
      return 22;
    case Format::q5_1:
      return 24;
    case Format::q4_k:
      return 144;
    case Format::q5_k:
      return 176;
    case Format::q6_k:
      return 210;
    case Format::mxfp4:
      return 17;
    default:
      return 18;
  }
}

template <class T>
T take(const uint8_t*& bytes) {
  T value;
  memcpy(&value, bytes, sizeof value);
  bytes += sizeof value;
  return value;
}

Half checked_half(float value) {
  if (std::abs(value) > HALF_MAX) throw std::runtime_error("a weight is too large for float16");
  return to_half(value);
}

// A block of one group: the scale, the offset, the fifth bits, then the rest of the codes.
CodedGroup read_small_block(const Coding& coding, const uint8_t* block) {
  // MXFP4's scale is a power of two, halved here for the table's doubled values.
  Half scale = coding.table == MXFP4_VALUES ? checked_half(std::ldexp(1.f, take<uint8_t>(block) - 128))
                                            : take<Half>(block);
  CodedGroup group{.scale = scale, .steps = {1, 1}};
  if (coding.has_offset) group.offset = take<Half>(block);
  if (coding.bits == 8) {
    for (int i = 0; i < GROUP; i++) group.codes[i] = block[i] ^ 0x80;
    return group;
  }
  uint32_t fifth_bits = coding.bits == 5 ? take<uint32_t>(block) : 0;
  for (int i = 0; i < GROUP / 2; i++) group.codes[i] = block[i] & 15;
  for (int i = 0; i < GROUP / 2; i++) group.codes[GROUP / 2 + i] = block[i] >> 4;
  if (fifth_bits)
    for (int i = 0; i < GROUP; i++) group.codes[i] |= (fifth_bits >> i & 1) << 4;
  return group;
}

// Q4_K and Q5_K: scale, negated offset, eight pairs of 6-bit steps, fifth bits, nibbles.
CodedGroup read_offset_run(const Coding& coding, const uint8_t* block, int index) {
  CodedGroup group{.scale = take<Half>(block), .offset = Half(take<uint16_t>(block) ^ 0x8000)};
  for (int kind = 0; kind < 2; kind++) {
    // The last four steps have their low bits in a third word, and their high bits above the first four.
    uint8_t early = block[4 * kind + index % 4], late = block[8 + index % 4] >> 4 * kind;
    group.steps[kind] = index < 4 ? early & 63 : (late & 15) | early >> 6 << 4;
  }
  const uint8_t *fifth_bits = block + 12, *nibbles = fifth_bits + (coding.bits - 4 + index / 2) * GROUP;
  for (int i = 0; i < GROUP; i++) group.codes[i] = nibbles[i] >> index % 2 * 4 & 15;
  if (coding.bits == 5)
    for (int i = 0; i < GROUP; i++) group.codes[i] |= (fifth_bits[i] >> index & 1) << 4;
  return group;
}

// Q6_K: 128 bytes of nibbles, 64 of high bits, 16 steps, the scale.
CodedGroup read_six_bit_run(const uint8_t* block, int index) {
  int half = index / 4, quarter = index % 4;
  const uint8_t *nibbles = block + (2 * half + quarter % 2) * GROUP, *high_bits = block + 128 + half * GROUP;
  const uint8_t *steps = block + 192 + 2 * index, *scale = block + 208;
  CodedGroup group{.scale = take<Half>(scale), .steps = {int8_t(steps[0]), int8_t(steps[1])}};
  for (int i = 0; i < GROUP; i++)
    group.codes[i] = (nibbles[i] >> quarter / 2 * 4 & 15) | (high_bits[i] >> 2 * quarter & 3) << 4;
  return group;
}

template <class Visit>
void for_each_group(Format format, const uint8_t* stored, int inputs, Visit visit) {
  const Coding coding = coding_of(format);
  for (int first = 0; first < inputs / GROUP; first += coding.run, stored += block_bytes(format)) {
    if (coding.run == 1) {
      visit(first, read_small_block(coding, stored));
    } else {
      for (int i = 0; i < coding.run; i++)
        visit(first + i,
              coding.has_offset ? read_offset_run(coding, stored, i) : read_six_bit_run(stored, i));
    }
  }
}

void to_floats(Format format, const uint8_t* stored, int inputs, float* out) {
  if (is_integer(format)) {
    const Coding coding = coding_of(format);
    return for_each_group(format, stored, inputs, [&](int index, const CodedGroup& group) {
      float scale = to_float(group.scale), offset = to_float(group.offset) * group.steps[1];
      for (int i = 0; i < GROUP; i++) {
        int value = coding.table ? coding.table[group.codes[i]] : group.codes[i] - coding.zero;
        out[index * GROUP + i] = scale * group.steps[i * coding.parts / GROUP] * value + offset;
      }
    });
  }
  if (format == Format::f32) memcpy(out, stored, inputs * sizeof(float));
  if (format == Format::f16)
    for (int i = 0; i < inputs; i++) out[i] = to_float(take<Half>(stored));
  if (format == Format::bf16)
    for (int i = 0; i < inputs; i++) out[i] = to_float(take<Bfloat>(stored));
}

// Gives the codes that llama.cpp's quantizer does, so that a conversion at load equals its file.
CodedGroup quantize(Format format, const float* values) {
  uint32_t largest = 0;
  for (int i = 0; i < GROUP; i++) largest = std::max(largest, bits_of(values[i]) & 0x7fffffff);
  float magnitude = float_from_bits(largest), scale = magnitude / 127;
  if (!std::isfinite(magnitude)) throw std::runtime_error("a weight is not finite");
  // In q4_0, the value of largest magnitude maps to -8.
  if (format == Format::q4_0)
    scale =
        *std::find_if(values, values + GROUP, [&](float value) { return std::abs(value) == magnitude; }) / -8;
  CodedGroup group{.scale = checked_half(scale), .steps = {1, 1}};
  float inverse = std::abs(scale) > 1e-30f ? 1 / scale : 0;
  if (format == Format::q4_0) {
    for (int i = 0; i < GROUP; i++) group.codes[i] = std::min(15, int(values[i] * inverse + 8.5f));
  } else {
    for (int i = 0; i < GROUP; i++) {
      float scaled = values[i] * inverse;
      group.codes[i] = 128 + int(scaled + std::copysign(0.49999997f, scaled));  // ties away from zero
    }
  }
  return group;
}

}  // namespace

size_t stored_row_bytes(Format format, int inputs) {
  if (is_integer(format)) return inputs / (GROUP * coding_of(format).run) * block_bytes(format);
  return size_t(inputs) * (format == Format::f32 ? 4 : 2);
}

size_t unpacked_row_bytes(Format format, int inputs) {
  return ceil_div(inputs, GROUP) *
         (is_integer(format) ? sizeof(CodedGroup) : stored_row_bytes(format, GROUP));
}

bool can_convert(Format from, Format to) {
  return from == to || !is_integer(to) || to == Format::q8_0 || to == Format::q4_0;
}

void convert_row(Format from, const uint8_t* stored, int inputs, Format to, uint8_t* out, float* floats) {
  auto* groups = reinterpret_cast<CodedGroup*>(out);
  if (from == to && is_integer(to))
    return for_each_group(from, stored, inputs,
                          [&](int index, const CodedGroup& group) { groups[index] = group; });
  if (from == to) return void(memcpy(out, stored, stored_row_bytes(to, inputs)));
  if (to == Format::f32) return to_floats(from, stored, inputs, reinterpret_cast<float*>(out));

  to_floats(from, stored, inputs, floats);
  if (to == Format::bf16) {
    std::transform(floats, floats + inputs, reinterpret_cast<Bfloat*>(out), to_bfloat);
  } else if (to == Format::f16) {
    std::transform(floats, floats + inputs, reinterpret_cast<Half*>(out), checked_half);
  } else {
    std::fill(floats + inputs, floats + round_up(inputs, GROUP), 0.f);
    for (int i = 0; i < ceil_div(inputs, GROUP); i++) groups[i] = quantize(to, floats + i * GROUP);
  }
}

}  // namespace tailrace
