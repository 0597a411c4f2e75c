// Compiled once for each instruction set, into the namespace that TAILRACE_ISA names.
// Kernels use no library templates: the linker could hand one's copy to a processor that lacks the set.
#include "kernels/kernels.h"

#include "kernels/attention.h"
#include "kernels/byte_format.h"
#include "kernels/cached_rows.h"
#include "kernels/float_formats.h"
#include "kernels/limits.h"
#include "kernels/logits.h"
#include "kernels/matmul.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"

#define QUOTED(text) #text
#define NAME_OF(isa) QUOTED(isa)

namespace tailrace::TAILRACE_ISA {

extern const Kernels kernels = {
    .name = NAME_OF(TAILRACE_ISA),
    .lanes = LANES,
    .matmul = {matmul_kernels<SingleFloats>(), matmul_kernels<HalfFloats>(), matmul_kernels<Bfloats>(),
               matmul_kernels<ByteFormat<Format::q8_0>>(), matmul_kernels<ByteFormat<Format::q4_0>>(),
               matmul_kernels<ByteFormat<Format::q4_1>>(), matmul_kernels<ByteFormat<Format::q5_0>>(),
               matmul_kernels<ByteFormat<Format::q5_1>>(), matmul_kernels<ByteFormat<Format::q4_k>>(),
               matmul_kernels<ByteFormat<Format::q5_k>>(), matmul_kernels<ByteFormat<Format::q6_k>>(),
               matmul_kernels<ByteFormat<Format::iq4_nl>>(), matmul_kernels<ByteFormat<Format::mxfp4>>()},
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

}  // namespace tailrace::TAILRACE_ISA
