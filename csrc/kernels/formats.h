// The storage formats of weights and of the KV cache.
#pragma once

#include <cstdint>

#include "kernels/numbers.h"

namespace tailrace {

enum class Format {
  // clang-format off
  f32, f16, bf16,
  // GGUF's integer formats, under its names.
  q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k, iq4_nl, mxfp4, iq4_xs, q2_k, q3_k,
  iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s, tq1_0, tq2_0, q1_0, q2_0,
  // Their stored rows are as checkpoint/scaled.py describes.
  nvfp4, fp8, block_fp8,
  // A gated matrix whose halves keep their different formats.
  mixed,
  // 16-bit floats, rounded to integers for speed. i12 holds those of bfloat16 in fewer bits. Some instruction
  // sets lack both.
  i16, i12
  // clang-format on
};
constexpr int FORMATS = int(Format::i12) + 1;

static constexpr bool has_int16_codes(Format format) { return format >= Format::i16; }

// Inputs that share a scale. Rows of every format are padded with zeros to whole groups.
constexpr int GROUP = 32;
constexpr int INT16_RUN = 8;  // groups that share a scale in int16
constexpr int FP8_BLOCK = 128, NVFP4_BLOCK = 16;

constexpr int8_t IQ4_NL_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
// The FP4 (E2M1) values, doubled so that they are integers.
constexpr int8_t MXFP4_VALUES[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// For formats with codebooks, by the rank that an entry gives a weight, plus 8 if its sign is set.
// In IQ1, the sign is that of a shift by an eighth.
constexpr int8_t IQ1_VALUES[16] = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
constexpr int8_t IQ2_VALUES[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
constexpr int8_t IQ3_XXS_VALUES[16] = {2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31};
constexpr int8_t IQ3_S_VALUES[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};
constexpr int8_t TERNARY_VALUES[16] = {-1, 0, 1, 2, 0, 0, 0, 0, 1};

// Every integer format is a case of one rule:
//   weight = scale * step * (code - zero) + offset * offset_step
// where the steps are 1 unless `run` is above 1.
struct Coding {
  int bits = 0;
  int zero = 0;
  int run = 1;  // groups that share a scale and an offset, each with 8-bit steps of its own
  bool has_offset = false;
  int parts = 1;                  // of a group, each with its own step
  const int8_t* table = nullptr;  // if there is one, a code stands for its entry plus `zero`
};

static constexpr Coding coding_of(Format format) {
  switch (format) {
    case Format::q8_0:
      return {.bits = 8, .zero = 128};
    case Format::q4_0:
      return {.bits = 4, .zero = 8};
    case Format::q4_1:
      return {.bits = 4, .has_offset = true};
    case Format::q5_0:
      return {.bits = 5, .zero = 16};
    case Format::q5_1:
      return {.bits = 5, .has_offset = true};
    case Format::q4_k:
      return {.bits = 4, .run = 8, .has_offset = true};
    case Format::q5_k:
      return {.bits = 5, .run = 8, .has_offset = true};
    case Format::q6_k:
      return {.bits = 6, .zero = 32, .run = 8, .parts = 2};
    case Format::iq4_nl:
      return {.bits = 4, .table = IQ4_NL_VALUES};
    case Format::mxfp4:
      return {.bits = 4, .zero = 12, .table = MXFP4_VALUES};
    case Format::iq4_xs:
      return {.bits = 4, .run = 8, .table = IQ4_NL_VALUES};
    case Format::q2_k:
      return {.bits = 2, .run = 8, .has_offset = true, .parts = 2};
    case Format::q3_k:
      return {.bits = 3, .zero = 4, .run = 8, .parts = 2};
    case Format::iq1_s:
    case Format::iq1_m:
      return {.bits = 4, .run = 8, .parts = format == Format::iq1_m ? 2 : 1, .table = IQ1_VALUES};
    case Format::iq2_xxs:
    case Format::iq2_xs:
    case Format::iq2_s:
      return {.bits = 4, .run = 8, .parts = format == Format::iq2_xxs ? 1 : 2, .table = IQ2_VALUES};
    case Format::iq3_xxs:
      return {.bits = 4, .run = 8, .table = IQ3_XXS_VALUES};
    case Format::iq3_s:
      return {.bits = 4, .run = 8, .table = IQ3_S_VALUES};
    case Format::tq1_0:
    case Format::tq2_0:
      return {.bits = 4, .run = 8, .table = TERNARY_VALUES};
    case Format::q1_0:
      return {.bits = 4, .run = 4, .table = TERNARY_VALUES};
    case Format::q2_0:
      return {.bits = 4, .run = 2, .table = TERNARY_VALUES};
    case Format::nvfp4:  // Its steps are E4M3 numbers, and its scale is the row's.
      return {.bits = 4, .zero = 12, .parts = 2, .table = MXFP4_VALUES};
    default:
      return {};
  }
}

static constexpr bool is_integer(Format format) { return coding_of(format).bits != 0; }

// One group of one row, between the file and the panel.
struct CodedGroup {
  uint8_t codes[GROUP];
  Half scale, offset;
  int8_t steps[4];  // each part's, and then each part's for the offset
};

// For Q4_K, Q6_K and IQ4_XS. Returns false if float16 cannot hold the run's scale.
using QuantizeRun = bool (*)(Format, const float* values, CodedGroup* groups);

// How a format with a codebook stores its codes. An index picks an entry, which has a rank for each weight.
struct Indexing {
  int width = 0;      // the weights in an entry
  int bits = 0;       // of an index. With 16, it is the entry itself. With none, all ranks are 0
  int sign_bits = 0;  // for 8 weights. With 7 the eighth is their parity, and 1 serves them all
  int step_bits = 0;  // A step is odd, so its lowest bit is not stored.
  float unit = 1;     // multiplies the scale

  __attribute__((always_inline)) constexpr bool has_codebook() const { return bits % 16; }
};

static constexpr Indexing indexing_of(Format format) {
  switch (format) {
    case Format::iq1_s:
    case Format::iq1_m:
      return {8, 11, 1, 3, 0.125f};
    case Format::iq2_xxs:
      return {8, 8, 7, 4, 0.125f};
    case Format::iq2_xs:
      return {8, 9, 7, 4, 0.125f};
    case Format::iq2_s:
      return {8, 10, 8, 4, 0.125f};
    case Format::iq3_xxs:
      return {4, 8, 7, 4, 0.5f};
    case Format::iq3_s:
      return {4, 9, 8, 4};
    case Format::tq1_0:  // The index has the eight weights as its digits in base 3.
      return {8, 13};
    case Format::tq2_0:
    case Format::q2_0:
      return {8, 16};
    case Format::q1_0:
      return {8, 0, 8};
    default:
      return {};
  }
}

// Where a weight's rank lies in its entry, whose bytes take the even and the odd weights.
static constexpr int rank_shift(int weight) { return weight % 2 * 8 + weight / 2 % 2 * 4 + weight / 4 * 2; }

// Null until `set_codebook`.
const uint16_t* codebook_of(Format format);

// As CodedGroup, for a format with an Indexing.
struct IndexedGroup {
  uint16_t indices[8];
  uint32_t signs;
  Half scale;
  int8_t steps[2];  // A group with one part has its step in both.
};

static constexpr bool has_row_scale(Format format) {
  return format == Format::fp8 || format == Format::nvfp4;
}

}  // namespace tailrace
