#include "runtime/row_formats.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "runtime/blocks.h"

namespace tailrace {
namespace {

bool is_scaled(Format format) { return has_row_scale(format) || format == Format::block_fp8; }

// The bytes of a stored row's codes and E4M3 scales, which its float scales follow.
size_t small_float_bytes(Format format, int inputs) {
  return format == Format::nvfp4 ? inputs / 2 + inputs / NVFP4_BLOCK : inputs;
}

void require_no_nan(const uint8_t* e4m3, int count) {
  uint8_t largest = 0;
  for (int i = 0; i < count; i++) largest = std::max<uint8_t>(largest, e4m3[i] & 0x7f);
  if (largest == 0x7f) throw std::runtime_error("a weight is not finite");
}

void scaled_to_floats(Format format, const uint8_t* stored, int inputs, float* out) {
  const uint8_t* scales = stored + small_float_bytes(format, inputs);
  const bool is_four_bit = format == Format::nvfp4;
  require_no_nan(is_four_bit ? stored + inputs / 2 : stored, is_four_bit ? inputs / NVFP4_BLOCK : inputs);
  for (int i = 0; i < inputs; i++) {
    float value = is_four_bit ? MXFP4_VALUES[stored[i / 2] >> i % 2 * 4 & 15] / 2.f *
                                    to_float(E4m3(stored[inputs / 2 + i / NVFP4_BLOCK]))
                              : to_float(E4m3(stored[i]));
    out[i] = value * read<float>(scales, format == Format::block_fp8 ? i / FP8_BLOCK : 0);
  }
}

void unpack_scaled(Format format, const uint8_t* stored, int inputs, uint8_t* out) {
  const uint8_t* scales = stored + small_float_bytes(format, inputs);
  if (format == Format::nvfp4) {
    const uint8_t* steps = stored + inputs / 2;
    require_no_nan(steps, inputs / NVFP4_BLOCK);
    for (int block = 0; block < inputs / NVFP4_BLOCK; block++) {
      CodedGroup& group = reinterpret_cast<CodedGroup*>(out)[block / 2];
      group.steps[block % 2] = steps[block];
      // Each nibble moves to a byte of its own.
      for (int i = 0; i < 2; i++) {
        uint64_t codes = read<uint32_t>(stored, 2 * block + i);
        codes = (codes | codes << 16) & 0x0000ffff0000ffff;
        codes = (codes | codes << 8) & 0x00ff00ff00ff00ff;
        codes = (codes | codes << 4) & 0x0f0f0f0f0f0f0f0f;
        memcpy(group.codes + block % 2 * NVFP4_BLOCK + 8 * i, &codes, sizeof codes);
      }
    }
  } else {
    require_no_nan(stored, inputs);
    if (format == Format::fp8) memcpy(out, stored, inputs);
  }
  if (has_row_scale(format))
    return void(memcpy(out + unpacked_row_bytes(format, inputs) - sizeof(float), scales, sizeof(float)));
  for (int first = 0; first < inputs; first += FP8_BLOCK, out += sizeof(float) + FP8_BLOCK) {
    memcpy(out, scales + first / FP8_BLOCK * sizeof(float), sizeof(float));
    memcpy(out + sizeof(float), stored + first, std::min(FP8_BLOCK, inputs - first));
  }
}

void to_floats(Format format, const uint8_t* stored, int inputs, float* out) {
  if (is_scaled(format)) return scaled_to_floats(format, stored, inputs, out);
  if (is_integer(format)) return blocks_to_floats(format, stored, inputs, out);
  if (format == Format::f32) memcpy(out, stored, inputs * sizeof(float));
  if (format == Format::f16)
    for (int i = 0; i < inputs; i++) out[i] = to_float(read<Half>(stored, i));
  if (format == Format::bf16)
    for (int i = 0; i < inputs; i++) out[i] = to_float(read<Bfloat>(stored, i));
}

// Gives the codes that llama.cpp's quantizer does, so that a conversion at load equals its file.
CodedGroup quantize(Format format, const float* values) {
  uint32_t largest = 0;
  for (int i = 0; i < GROUP; i++) largest = std::max(largest, bits_of(values[i]) & 0x7fffffff);
  float magnitude = float_from_bits(largest), scale = magnitude / 127;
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

int block_inputs(Format format) {
  return format == Format::nvfp4 ? NVFP4_BLOCK : is_integer(format) ? GROUP * coding_of(format).run : 1;
}

int padded_groups(Format format, int inputs) {
  // Some kernels take these formats two groups at a time.
  const Coding coding = coding_of(format);
  const bool is_in_twos =
      has_int16_codes(format) ||
      (coding.bits && coding.bits < 8 && format != Format::iq4_nl && coding.run * coding.parts == 1);
  const int unit = format == Format::block_fp8 ? FP8_BLOCK : GROUP * (is_in_twos ? 2 : coding.run);
  return round_up(inputs, unit) / GROUP;
}

size_t stored_row_bytes(Format format, int inputs) {
  if (is_scaled(format))
    return small_float_bytes(format, inputs) +
           sizeof(float) * (has_row_scale(format) ? 1 : ceil_div(inputs, FP8_BLOCK));
  if (is_integer(format)) return inputs / block_inputs(format) * block_bytes(format);
  return size_t(inputs) * (format == Format::f32 ? 4 : 2);
}

size_t unpacked_row_bytes(Format format, int inputs) {
  const int groups = padded_groups(format, inputs);
  if (has_int16_codes(format)) format = Format::f32;
  if (!is_integer(format)) return stored_row_bytes(format, groups * GROUP);
  return groups * (indexing_of(format).width ? sizeof(IndexedGroup) : sizeof(CodedGroup)) +
         has_row_scale(format) * sizeof(float);
}

bool can_convert(Format from, Format to) {
  if (to == Format::i12) return from == Format::bf16;
  return from < Format::mixed &&
         (from == to || to <= Format::bf16 || to == Format::i16 || to == Format::q8_0 || to == Format::q4_0 ||
          to == Format::q4_k || to == Format::q6_k || to == Format::iq4_xs);
}

void convert_row(Format from, const uint8_t* stored, int inputs, Format to, uint8_t* out, float* floats,
                 QuantizeRun quantize_run) {
  auto* groups = reinterpret_cast<CodedGroup*>(out);
  if (from == to && is_scaled(to)) return unpack_scaled(to, stored, inputs, out);
  if (from == to && is_integer(to)) return unpack_blocks(to, stored, inputs, out);
  if (from == to) return void(memcpy(out, stored, stored_row_bytes(to, inputs)));
  if (to == Format::f32 || has_int16_codes(to))
    return to_floats(from, stored, inputs, reinterpret_cast<float*>(out));

  to_floats(from, stored, inputs, floats);
  if (to == Format::bf16) {
    std::transform(floats, floats + inputs, reinterpret_cast<Bfloat*>(out), to_bfloat);
  } else if (to == Format::f16) {
    std::transform(floats, floats + inputs, reinterpret_cast<Half*>(out), checked_half);
  } else {
    const int count = padded_groups(to, inputs), run = coding_of(to).run;
    std::fill(floats + inputs, floats + count * GROUP, 0.f);
    uint32_t largest = 0;
    for (int i = 0; i < inputs; i++) largest = std::max(largest, bits_of(floats[i]) & 0x7fffffff);
    if (!std::isfinite(float_from_bits(largest))) throw std::runtime_error("a weight is not finite");
    for (int i = 0; i < count; i += run) {
      if (run == 1) {
        groups[i] = quantize(to, floats + i * GROUP);
      } else if (float_from_bits(largest) > 0x1p40f || !quantize_run(to, floats + i * GROUP, groups + i)) {
        throw std::runtime_error("a weight is too large for float16");
      }
    }
  }
}

}  // namespace tailrace
