// Small integer weights whose groups have two parts, each with an integer step. See kernels/tile.h.
//
// Where products are summed in the halves of a lane, each half takes one part. The instruction that joins the
// halves then applies both steps, so that the second part costs nothing.
#pragma once

#include "kernels/integer_panels.h"
#include "kernels/rounding.h"

namespace tailrace::TAILRACE_ISA {

// The input that a byte of a lane meets in a step.
constexpr int input_at(int step, int byte) {
  return SUMS_IN_HALVES ? 2 * step + byte % 2 + byte / 2 * (GROUP / 2) : 4 * step + byte;
}

// A group is summed in spans of steps. Half a lane holds 16 products of weights up to 16, or 6 of weights up
// to 43. With whole lanes, the spans are the parts.
constexpr int spans_for(int largest_weight) { return !SUMS_IN_HALVES ? 2 : largest_weight <= 16 ? 1 : 3; }
ALWAYS_INLINE int first_step(int span, int spans) { return (span * STEPS + spans - 1) / spans; }

ALWAYS_INLINE int32_t pair_of(int low, int high) { return uint16_t(low) | uint32_t(high) << 16; }
ALWAYS_INLINE Floats half_as_floats(Ints pairs, int half) {
  return to_floats((half ? pairs : Ints(Words(pairs) << 16)) >> 16);
}

// With whole lanes there are two spans, and the third start serves a whole group of full bytes.
constexpr int WHOLE_GROUP = 2;

struct SteppedActivations {
  int8_t codes[GROUP];
  float scale;
  int32_t starts[3];  // what each span's sum starts from, which takes out the codes' zero
  int32_t totals;     // of each part's codes, as a pair
};

template <int ZERO, int SPANS>
struct SteppedInputs {
  static constexpr int ACTIVATION_BYTES = sizeof(SteppedActivations);

  static ALWAYS_INLINE void pack_group(const Floats (&values)[GROUP / LANES], uint8_t* out) {
    auto& packed = *reinterpret_cast<SteppedActivations*>(out);
    Rounded rounded = round_group(values);
    int8_t codes[GROUP];
    narrow_group(codes, rounded.codes);
    int totals[2] = {};
    UNROLL for (int span = 0; span < SPANS; span++) {
      int sums[2] = {};
      const int first = 2 * first_step(span, SPANS), end = 2 * first_step(span + 1, SPANS);
      UNROLL for (int pair = first; pair < end; pair++) {
        int input = input_at(pair / 2, pair % 2 * 2);
        memcpy(packed.codes + 2 * pair, codes + input, 2);
        sums[input / (GROUP / 2)] += codes[input] + codes[input + 1];
      }
      packed.starts[span] =
          SUMS_IN_HALVES ? pair_of(-ZERO * sums[0], -ZERO * sums[1]) : -ZERO * sums[span % 2];
      totals[0] += sums[0], totals[1] += sums[1];
    }
    if (!SUMS_IN_HALVES) packed.starts[WHOLE_GROUP] = -FULL_BYTE_ZERO * (totals[0] + totals[1]);
    packed.scale = rounded.scale;
    packed.totals = pair_of(totals[0], totals[1]);
  }
};

// `Panel` finds a group with `place_of`, and gives its `codes_of`, `steps_of` (a pair in each lane) and
// `scale_of`. For the last two, `kind` 0 is the scale and 1 the offset.
template <class Panel>
struct SteppedFormat : Panel {
  static constexpr int TILE_ROWS = BYTE_TILE_ROWS;
  static constexpr int ACTIVATION_BYTES = sizeof(SteppedActivations);

  template <int ROWS>
  static NEVER_INLINE void multiply(const Tile& tile) {
    for_each_group<SteppedActivations, ROWS, Panel::PREFETCHES>(
        tile, [](auto... arguments) INLINED { multiply_group<ROWS>(arguments...); });
  }

 private:
  template <int ROWS>
  static ALWAYS_INLINE void multiply_group(const uint8_t* panel, int index, const SteppedActivations* x,
                                           Floats (*sums)[2], auto fetch) {
    constexpr int SPANS = Panel::SPANS;
    const Place place = Panel::place_of(index);
    // Both kinds of total are exact, so every instruction set gets the same integer.
    Ints joined[ROWS][2] = {};
    Floats totals[ROWS][2] = {};
    UNROLL for (int span = 0; span < SPANS; span++) {
      Ints dots[ROWS][2];
      UNROLL for (int row = 0; row < ROWS; row++) dots[row][0] = dots[row][1] = Ints{} + x[row].starts[span];
      const int first = first_step(span, SPANS), end = first_step(span + 1, SPANS);
      UNROLL for (int step = first; step < end; step++) {
        const uint8_t* group = panel + place.group;
        if (ROWS > 2) forget(group);
        fetch(step);
        Words low = Panel::codes_of(group, step, 0), high = Panel::codes_of(group, step, 1);
        UNROLL for (int row = 0; row < ROWS; row++) {
          Ints inputs = Ints{} + load<int32_t>(x[row].codes + 4 * step);
          add_byte_products(dots[row][0], low, inputs);
          add_byte_products(dots[row][1], high, inputs);
        }
      }
      UNROLL for (int v = 0; v < 2; v++) {
        Ints steps = Panel::steps_of(panel + place.group, 0, v);
        UNROLL for (int row = 0; row < ROWS; row++) {
          Floats& total = totals[row][v];
          if (SUMS_IN_HALVES) {
            joined[row][v] += byte_sums(dots[row][v], steps);
            if (span < SPANS - 1) settle(joined[row][v]);
          } else {
            Floats dot = to_floats(dots[row][v]), step = half_as_floats(steps, span);
            total = span ? fma(dot, step, total) : dot * step;
          }
          if (span < SPANS - 1) continue;
          if (SUMS_IN_HALVES) total = to_floats(joined[row][v]);
          total *= Panel::scale_of(panel + place.scales, 0, v);
          if constexpr (Panel::HAS_OFFSET) {
            Floats inputs = weighted_inputs(x[row], Panel::steps_of(panel + place.group, 1, v));
            total = fma(inputs, Panel::scale_of(panel + place.scales, 1, v), total);
          }
          sums[row][v] = fma(total, splat(x[row].scale), sums[row][v]);
        }
      }
    }
  }

  static ALWAYS_INLINE Floats weighted_inputs(const SteppedActivations& x, Ints steps) {
    if (SUMS_IN_HALVES) return to_floats(byte_sums(Ints{} + x.totals, steps));
    return fma(half_as_floats(steps, 0), splat(int16_t(x.totals)),
               half_as_floats(steps, 1) * float(x.totals >> 16));
  }
};

// A group with a byte for each code, which other formats expand into: [step][vector] of codes, then
// [kind][vector] of steps, then [kind][vector] of scales.
template <int SPAN_COUNT, bool OFFSET>
struct ExpandedPanel {
  static constexpr int SPANS = SPAN_COUNT, KINDS = 1 + OFFSET;
  static constexpr bool HAS_OFFSET = OFFSET;
  static constexpr int STEPS_AT = 2 * STEPS * sizeof(Words), SCALES_AT = STEPS_AT + 2 * KINDS * sizeof(Words);
  static constexpr int GROUP_BYTES = SCALES_AT + 2 * KINDS * sizeof(Words);
  // These fetch the packed weights, which have less than four bits each.
  static constexpr int PREFETCHES = GROUP * PANEL / 2 / 64;

  static ALWAYS_INLINE Place place_of(size_t index) { return {index * GROUP_BYTES, index * GROUP_BYTES}; }

  static ALWAYS_INLINE Words codes_of(const uint8_t* group, int step, int vector) {
    return load<Words>(group + (2 * step + vector) * sizeof(Words));
  }
  static ALWAYS_INLINE Ints steps_of(const uint8_t* group, int kind, int vector) {
    return Ints(codes_of(group + STEPS_AT, kind, vector));
  }
  static ALWAYS_INLINE Floats scale_of(const uint8_t* group, int kind, int vector) {
    return Floats(codes_of(group + SCALES_AT, kind, vector));
  }

  static ALWAYS_INLINE void put_codes(uint8_t* group, int step, int vector, Words codes) {
    *reinterpret_cast<Words*>(group + (2 * step + vector) * sizeof(Words)) = codes;
  }
  static ALWAYS_INLINE void put_scales(uint8_t* group, int kind, int vector, Ints steps, Floats scale) {
    put_codes(group + STEPS_AT, kind, vector, Words(steps));
    put_codes(group + SCALES_AT, kind, vector, Words(scale));
  }
};

// `unpack_channel` for a format `F` that expands into an ExpandedPanel.
template <class F>
void unpack_expanded(const uint8_t* panel, int channel, int inputs, float* out) {
  using Panel = typename F::Expanded;
  alignas(64) uint8_t expanded[F::RUN * Panel::GROUP_BYTES];
  const int vector = channel / LANES, lane = channel % LANES;
  for (int index = 0; index < inputs / GROUP; index++, out += GROUP) {
    if (index % F::RUN == 0) F::expand(panel + size_t(index) * F::GROUP_BYTES, expanded);
    const uint8_t* group = expanded + index % F::RUN * Panel::GROUP_BYTES;
    float scales[2][2] = {};  // [kind][part]
    for (int i = 0; i < 2 * Panel::KINDS; i++)
      scales[i / 2][i % 2] = Panel::scale_of(group, i / 2, vector)[lane] *
                             int16_t(Panel::steps_of(group, i / 2, vector)[lane] >> i % 2 * 16);
    _Pragma("GCC unroll 1") for (int i = 0; i < GROUP; i++) {
      int input = input_at(i / 4, i % 4), part = input / (GROUP / 2);
      int code = group[(i / 4 * PANEL + channel) * 4 + i % 4];
      out[input] = scales[0][part] * (code - F::ZERO) + scales[1][part];
    }
  }
}

}  // namespace tailrace::TAILRACE_ISA
