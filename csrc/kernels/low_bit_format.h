// Q2_K and Q3_K. See kernels/stepped_format.h.
//
// A run has its scales and offsets in front. A group holds [plane][vector] of codes, and then one vector
// with the steps of both. In Q3_K, each plane's bytes hold two codes, and their top bits make up the last
// two.
#pragma once

#include <type_traits>

#include "kernels/stepped_format.h"

namespace tailrace::TAILRACE_ISA {

template <Format FORMAT>
struct LowBitPanel {
  static constexpr Coding CODING = coding_of(FORMAT);
  static constexpr int BITS = CODING.bits, RUN = CODING.run, ZERO = CODING.zero, SPANS = spans_for(4);
  static constexpr bool HAS_OFFSET = CODING.has_offset;
  static constexpr int CODE_BYTES = BITS * 2 * sizeof(Words), OWN_BYTES = CODE_BYTES + sizeof(Words);
  static constexpr int HEADER_BYTES = (1 + HAS_OFFSET) * PANEL * sizeof(Half);
  static constexpr int GROUP_BYTES = OWN_BYTES + HEADER_BYTES / RUN;  // on average
  static constexpr int PREFETCHES = ceil_div(GROUP_BYTES, 64);

  static ALWAYS_INLINE Place place_of(size_t index) {
    size_t run = index / RUN * (RUN * GROUP_BYTES);
    return {run + HEADER_BYTES + index % RUN * OWN_BYTES, run};
  }

  static ALWAYS_INLINE Words codes_of(const uint8_t* group, int step, int vector) {
    auto plane = [&](int index) { return load<Words>(group + (2 * index + vector) * sizeof(Words)); };
    if (BITS == 2) return plane(step / 4) >> step % 4 * 2 & 0x03030303;
    if (step < 6) return plane(step / 2) >> step % 2 * 3 & 0x07070707;
    return (plane(step - 6) >> 6 & 0x03030303) | (plane(2) >> (step - 2) & 0x04040404);
  }

  // Each half of a lane has a byte for each vector: a signed step, or the scale's and the offset's nibbles.
  static ALWAYS_INLINE Ints steps_of(const uint8_t* group, int kind, int vector) {
    Words bytes = load<Words>(group + CODE_BYTES);
    if (HAS_OFFSET) return Ints(bytes >> (8 * vector + 4 * kind) & 0x000f000f);
    return Ints(Shorts(vector ? bytes : bytes << 8) >> 8);
  }

  static ALWAYS_INLINE Floats scale_of(const uint8_t* run, int kind, int vector) {
    return widen(reinterpret_cast<const Half*>(run) + kind * PANEL + vector * LANES);
  }

  static void pack_weights(const uint8_t* rows, size_t stride, int groups, int vector, uint8_t* panel) {
    for (int index = 0; index < groups; index++) {
      Place place = place_of(index);
      for (int lane = 0, channel = vector * LANES; lane < LANES; lane++, channel++) {
        const CodedGroup& group = reinterpret_cast<const CodedGroup*>(rows + lane * stride)[index];
        uint32_t planes[3] = {};
        UNROLL for (int step = 0; step < STEPS; step++) {
          uint32_t codes = pair_of(load<uint16_t>(group.codes + input_at(step, 0)),
                                   load<uint16_t>(group.codes + input_at(step, 2)));
          if (BITS == 2) {
            planes[step / 4] |= codes << step % 4 * 2;
          } else if (step < 6) {
            planes[step / 2] |= codes << step % 2 * 3;
          } else {
            planes[step - 6] |= (codes & 0x03030303) << 6;
            planes[2] |= (codes & 0x04040404) << (step - 2);
          }
        }
        UNROLL for (int i = 0; i < BITS; i++)
            memcpy(panel + place.group + (i * PANEL + channel) * 4, planes + i, 4);
        for (int part = 0; part < 2; part++)
          panel[place.group + CODE_BYTES + 4 * lane + 2 * part + vector] =
              group.steps[part] | group.steps[2 + part] << 4;
        auto* halves = reinterpret_cast<Half*>(panel + place.scales);
        halves[channel] = group.scale;
        if (HAS_OFFSET) halves[PANEL + channel] = group.offset;
      }
    }
  }
};

template <Format FORMAT, class Panel = LowBitPanel<FORMAT>>
struct LowBitFormat : SteppedFormat<Panel> {
  using Inputs = SteppedInputs<Panel::ZERO, Panel::SPANS>;
  using Expanded = SteppedFormat<ExpandedPanel<Panel::SPANS, Panel::HAS_OFFSET>>;
  static constexpr int EXPANDS_FROM_ROWS = 4;

  static constexpr int streams(int rows) { return rows < EXPANDS_FROM_ROWS ? MAX_STREAMS : 1; }

  static NEVER_INLINE void expand(const uint8_t* __restrict run, uint8_t* __restrict out) {
    _Pragma("GCC unroll 1") for (int index = 0; index < Panel::RUN; index++, out += Expanded::GROUP_BYTES) {
      const uint8_t* group = run + Panel::place_of(index).group;
      UNROLL for (int v = 0; v < 2; v++) {
        UNROLL for (int step = 0; step < STEPS; step++)
            Expanded::put_codes(out, step, v, Panel::codes_of(group, step, v));
        UNROLL for (int kind = 0; kind < Expanded::KINDS; kind++) Expanded::put_scales(
            out, kind, v, Panel::steps_of(group, kind, v), Panel::scale_of(run, kind, v));
      }
    }
  }

  static void unpack_channel(const uint8_t* panel, int channel, int inputs, float* out) {
    unpack_expanded<LowBitFormat>(panel, channel, inputs, out);
  }
};

// Groups whose codes already hold their steps, so that both parts make one sum and share one scale.
struct PremultipliedTiles : ExpandedPanel<1, false> {
  static constexpr int TILE_ROWS = BYTE_TILE_ROWS, ACTIVATION_BYTES = sizeof(SteppedActivations);
  static constexpr int LEAST_ROWS = smaller(3, TILE_ROWS / 2);

  template <int ROWS>
  static NEVER_INLINE void multiply(const Tile& tile) {
    auto body = [](auto... arguments) INLINED { multiply_group<ROWS>(arguments...); };
    if constexpr (keeps_sums(ROWS))
      return for_each_group_in_registers<SteppedActivations, ROWS, PREFETCHES>(tile, body);
    for_each_group<SteppedActivations, ROWS, PREFETCHES>(tile, body);
  }

 private:
  template <int ROWS>
  static ALWAYS_INLINE void multiply_group(const uint8_t* panel, size_t index, const SteppedActivations* x,
                                           Floats (*sums)[2], auto fetch) {
    const uint8_t* group = panel + index * GROUP_BYTES;
    Ints dots[ROWS][2];
    UNROLL for (int row = 0; row < ROWS; row++) dots[row][0] = dots[row][1] =
        Ints{} + x[row].starts[WHOLE_GROUP];
    UNROLL for (int step = 0; step < STEPS; step++) {
      forget(group);
      fetch(step);
      const Words low = codes_of(group, step, 0), high = codes_of(group, step, 1);
      UNROLL for (int row = 0; row < ROWS; row++) {
        const Ints inputs = Ints{} + load<int32_t>(x[row].codes + 4 * step);
        add_byte_products(dots[row][0], low, inputs);
        add_byte_products(dots[row][1], high, inputs);
      }
    }
    UNROLL for (int i = 0; i < 2 * ROWS; i++) {
      Floats& sum = sums[i / 2][i % 2];
      const Floats total = to_floats(dots[i / 2][i % 2]) * scale_of(group, 0, i % 2);
      sum = fma(total, splat(x[i / 2].scale), sum);
      if (keeps_sums(ROWS)) settle(sum);
    }
  }
};

// Q3_K, where products are summed in whole lanes. A code times its step lies in [-124, 128], so it fits a
// byte once it is negated. The scale is negated too, and the results keep their bits.
struct PremultipliedQ3K : LowBitFormat<Format::q3_k> {
  using Expanded = PremultipliedTiles;

  static NEVER_INLINE void expand(const uint8_t* __restrict run, uint8_t* __restrict out) {
    _Pragma("GCC unroll 1") for (int index = 0; index < RUN; index++, out += Expanded::GROUP_BYTES) {
      const uint8_t* group = run + place_of(index).group;
      UNROLL for (int v = 0; v < 2; v++) {
        const Words both = Words(steps_of(group, 0, v));
        UNROLL for (int step = 0; step < STEPS; step++) {
          const Words own = step < STEPS / 2 ? both & 0xffff : both >> 16;
          // Each result is within its byte, so one 16-bit product gives two of them.
          const UnsignedShorts negated = ZERO * 0x0101 - UnsignedShorts(codes_of(group, step, v));
          const Words codes = Words(negated * UnsignedShorts(own | own << 16) + 0x8080);
          Expanded::put_codes(out, step, v, FULL_BYTE_ZERO ? codes : codes ^ 0x80808080);
        }
        Expanded::put_scales(out, 0, v, Ints{}, -scale_of(run, 0, v));
      }
    }
  }
};

using Q3KFormat = std::conditional_t<SUMS_IN_HALVES, LowBitFormat<Format::q3_k>, PremultipliedQ3K>;

}  // namespace tailrace::TAILRACE_ISA
