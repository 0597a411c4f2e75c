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
#include "kernels/quantize.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"
#include "kernels/scaled_formats.h"

#ifdef HAS_INT16_PRODUCTS
#include "kernels/int12_format.h"
#include "kernels/int16_attention.h"
#endif
#ifdef HAS_INTEGER_SCALES
#include "kernels/integer_scales.h"
#endif
#ifdef TAILRACE_ALSO_avx512_zen
#include "kernels/winograd_tiles.h"
#endif
#ifdef TAILRACE_ALSO_amx
#include "kernels/amx_tiles.h"
#endif
#ifdef TAILRACE_ALSO_i8mm
#include "kernels/i8mm_tiles.h"
#endif

#define QUOTED(text) #text
#define NAME_OF(isa) QUOTED(isa)

namespace tailrace::TAILRACE_ISA {

// `F` are the weight formats, in the order of `Format`.
template <class Int16, class Int12, class... F>
constexpr Kernels kernels_with(const char* name) {
  static_assert(sizeof...(F) == int(Format::mixed));
  Kernels kernels = {
      .name = name,
      .lanes = LANES,
      .matmul = {matmul_kernels<F>()..., MixedFormat::kernels()},
      .quantize_run = quantize_run,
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
#ifdef HAS_INT16_PRODUCTS
  kernels.matmul[int(Format::i16)] = matmul_kernels<Int16>();
  kernels.matmul[int(Format::i12)] = matmul_kernels<Int12>();
  kernels.attention_int16 = {Int16Attention::store_token, Int16Attention::summarize};
#endif
  return kernels;
}

#ifdef HAS_INTEGER_SCALES
using Q3K = IntegerScalesFormat<Format::q3_k>;
#else
using Q3K = Q3KFormat;
#endif

// `Byte` gives the formats of kernels/byte_format.h. NVFP4's table of codes is doubled, which makes up for
// half of E4M3_UNIT.
template <template <Format> class Byte, class Int16 = void, class Int12 = void>
constexpr Kernels kernel_set(const char* name) {
  using enum Format;
  return kernels_with<Int16, Int12, SingleFloats, HalfFloats, Bfloats, Byte<q8_0>, Byte<q4_0>, Byte<q4_1>,
                      Byte<q5_0>, Byte<q5_1>, Byte<q4_k>, Byte<q5_k>, Byte<q6_k>, Byte<iq4_nl>, Byte<mxfp4>,
                      Byte<iq4_xs>, LowBitFormat<q2_k>, Q3K, IndexedFormat<iq1_s>, IndexedFormat<iq1_m>,
                      IndexedFormat<iq2_xxs>, IndexedFormat<iq2_xs>, IndexedFormat<iq2_s>,
                      IndexedFormat<iq3_xxs>, IndexedFormat<iq3_s>, IndexedFormat<tq1_0>,
                      IndexedFormat<tq2_0>, IndexedFormat<q1_0>, IndexedFormat<q2_0>,
                      ChannelScaled<Byte<nvfp4>, sizeof(CodedGroup), int(0.5f / E4M3_UNIT)>,
                      ChannelScaled<Fp8Floats<0>, GROUP, int(1 / E4M3_UNIT)>, Fp8Floats<FP8_BLOCK / GROUP>>(
      name);
}

#if defined(HAS_INTEGER_SCALES)
extern const Kernels kernels =
    kernel_set<Avx2Format, Int16Format<>, Int12Format<Int16Format<>>>(NAME_OF(TAILRACE_ISA));
#elif defined(HAS_INT16_PRODUCTS)
extern const Kernels kernels =
    kernel_set<PlainFormat, Int16Format<>, Int12Format<Int16Format<>>>(NAME_OF(TAILRACE_ISA));
#else
extern const Kernels kernels = kernel_set<PlainFormat>(NAME_OF(TAILRACE_ISA));
#endif

}  // namespace tailrace::TAILRACE_ISA

// These sets differ from the one above only in their matmuls, so they share its other code.
#ifdef TAILRACE_ALSO_avx512_zen
namespace tailrace::avx512_zen {
using namespace TAILRACE_ISA;
static int one_stream(int) { return 1; }
template <Format FORMAT>
using Byte =
    std::conditional_t<IntegerPanel<FORMAT>::FILLS_BYTES, PlainFormat<FORMAT>, WinogradFormat<FORMAT>>;
extern constinit const Kernels kernels = [] {
  Kernels set = kernel_set<Byte, Int16Format<true>, Int12Format<Int16Format<true>, 1>>("avx512_zen");
  // On Zen 5 one stream already gets a core's whole bandwidth, and integer formats get less from several.
  for (MatmulKernels& matmul : set.matmul) matmul.streams = one_stream;
  return set;
}();
}  // namespace tailrace::avx512_zen
#endif

#ifdef TAILRACE_ALSO_amx
namespace tailrace::amx {
using namespace TAILRACE_ISA;
extern const Kernels kernels = kernel_set<AmxByteFormat, AmxInt16Format, AmxInt12Format>("amx");
}  // namespace tailrace::amx
#endif

#ifdef TAILRACE_ALSO_i8mm
namespace tailrace::i8mm {
using namespace TAILRACE_ISA;
extern const Kernels kernels = kernel_set<I8mmFormat>("i8mm");
}  // namespace tailrace::i8mm
#endif
