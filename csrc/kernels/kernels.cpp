// Compiled once for each instruction set, into the namespace that TAILRACE_ISA names.
// Kernels use no library templates: the linker could hand one's copy to a processor that lacks the set.
#include "kernels/kernels.h"

#include "kernels/attention.h"
#include "kernels/byte_format.h"
#include "kernels/cached_rows.h"
#include "kernels/float_formats.h"
#include "kernels/indexed_format.h"
#include "kernels/limits.h"
#include "kernels/logits.h"
#include "kernels/low_bit_format.h"
#include "kernels/mixed_format.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"
#include "kernels/scaled_formats.h"

#define QUOTED(text) #text
#define NAME_OF(isa) QUOTED(isa)

namespace tailrace::TAILRACE_ISA {

// `F` are the weight formats, in the order of `Format`.
template <class... F>
constexpr Kernels kernels_with() {
  static_assert(sizeof...(F) + 1 == FORMATS);
  return {
      .name = NAME_OF(TAILRACE_ISA),
      .lanes = LANES,
      .matmul = {matmul_kernels<F>()..., MixedFormat<F...>::kernels()},
      .attention_f32 = {store_token<float>, summarize<float>},
      .attention_f16 = {store_token<Half>, summarize<Half>},
      .attention_int8 = {store_token<int8_t>, summarize<int8_t>},
      .merge_summaries = merge_summaries,
      .rows_f32 = row_kernels<float>(),
      .rows_f16 = row_kernels<Half>(),
      .convolve = convolve,
      .delta_rule = delta_rule,
      .rms_norm = rms_norm,
      .layer_norm = layer_norm,
      .gelu = gelu_row,
      .gated = gated,
      .dot = dot,
      .add_scaled = add_scaled,
      .add = add,
      .rope = rope,
      .maximum = maximum,
      .find_at_least = find_at_least,
      .count_above = count_above,
      .exponentials = exponentials,
      .read_memory = read_memory,
      .multiply_floats = multiply_floats,
      .multiply_bytes = multiply_bytes,
  };
}

// NVFP4's table of codes is doubled, which makes up for half of E4M3_UNIT.
extern const Kernels kernels =
    kernels_with<SingleFloats, HalfFloats, Bfloats, ByteFormat<Format::q8_0>, ByteFormat<Format::q4_0>,
                 ByteFormat<Format::q4_1>, ByteFormat<Format::q5_0>, ByteFormat<Format::q5_1>,
                 RunFormat<Format::q4_k>, RunFormat<Format::q5_k>, RunFormat<Format::q6_k>,
                 ByteFormat<Format::iq4_nl>, ByteFormat<Format::mxfp4>, RunFormat<Format::iq4_xs>,
                 LowBitFormat<Format::q2_k>, LowBitFormat<Format::q3_k>, IndexedFormat<Format::iq1_s>,
                 IndexedFormat<Format::iq1_m>, IndexedFormat<Format::iq2_xxs>, IndexedFormat<Format::iq2_xs>,
                 IndexedFormat<Format::iq2_s>, IndexedFormat<Format::iq3_xxs>, IndexedFormat<Format::iq3_s>,
                 IndexedFormat<Format::tq1_0>, IndexedFormat<Format::tq2_0>, IndexedFormat<Format::q1_0>,
                 IndexedFormat<Format::q2_0>,
                 ChannelScaled<ByteFormat<Format::nvfp4>, sizeof(CodedGroup), int(0.5f / E4M3_UNIT)>,
                 ChannelScaled<Fp8Floats<0>, GROUP, int(1 / E4M3_UNIT)>, Fp8Floats<FP8_BLOCK / GROUP>>();

}  // namespace tailrace::TAILRACE_ISA
