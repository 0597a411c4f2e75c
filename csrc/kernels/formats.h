// The storage formats of weights and of the KV cache.
#pragma once

#include <cstdint>

#include "kernels/numbers.h"

namespace tailrace {

// After the floats come GGUF's integer formats, under its names.
enum class Format { f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k, iq4_nl, mxfp4 };
constexpr int FORMATS = int(Format::mxfp4) + 1;

// Inputs that share a scale. Rows of every format are padded with zeros to whole groups.
constexpr int GROUP = 32;

constexpr int8_t IQ4_NL_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
// The FP4 (E2M1) values, doubled so that they are integers.
constexpr int8_t MXFP4_VALUES[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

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
    default:
      return {};
  }
}

static constexpr bool is_integer(Format format) { return coding_of(format).bits != 0; }

// One group of one row, between the file and the panel.
struct CodedGroup {
  uint8_t codes[GROUP];
  Half scale, offset;
  int8_t steps[2];  // the second is the second part's, or the offset's
};

}  // namespace tailrace
