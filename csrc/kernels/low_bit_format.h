// Q2_K and Q3_K. See kernels/stepped_format.h.
//
// A run has its scales and offsets in front. A group holds [plane][vector] of codes, and then one vector
// with the steps of both. In Q3_K, each plane's bytes hold two codes, and their top bits make up the last
// two.
#pragma once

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

}  // namespace tailrace::TAILRACE_ISA
