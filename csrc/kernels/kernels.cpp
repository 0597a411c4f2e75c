// Compiled once for each instruction set, into the namespace that TAILRACE_ISA names.
// Kernels use no library templates: the linker could hand one's copy to a processor that lacks the set.
#include "kernels/kernels.h"

#include "kernels/attention.h"
#include "kernels/float_formats.h"
#include "kernels/logits.h"
#include "kernels/matmul.h"
#include "kernels/rowwise.h"

#define QUOTED(text) #text
#define NAME_OF(isa) QUOTED(isa)

namespace tailrace::TAILRACE_ISA {

extern const Kernels kernels = {
    .name = NAME_OF(TAILRACE_ISA),
    .lanes = LANES,
    .matmul = {matmul_kernels<SingleFloats>(), matmul_kernels<HalfFloats>(), matmul_kernels<Bfloats>()},
    .attention_f32 = {store_token<float>, summarize<float>},
    .attention_f16 = {store_token<Half>, summarize<Half>},
    .merge_summaries = merge_summaries,
    .rms_norm = rms_norm,
    .add = add,
    .rope = rope,
    .maximum = maximum,
    .find_at_least = find_at_least,
    .count_above = count_above,
    .exponentials = exponentials,
};

}  // namespace tailrace::TAILRACE_ISA
