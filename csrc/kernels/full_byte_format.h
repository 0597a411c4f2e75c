// Weights that fill a byte (Q8_0, IQ4_NL, IQ4_XS), where x86 sums byte products in 16 bits. See
// kernels/tile.h.
//
// Half a lane sums eight products at a time, over a span of four steps. Those eight activations have a
// multiplier of their own, which keeps their codes small enough that the sum is exact.
#pragma once

#include "kernels/integer_panels.h"
#include "kernels/rounding.h"

namespace tailrace::TAILRACE_ISA {

// An activation is scale * multiplier * code.
struct FullByteActivations {
  int8_t codes[GROUP];
  float scale;
  int32_t multipliers[2], starts[2];  // for each span, with one for each half
};

struct FullByteInputs {
  static constexpr int ACTIVATION_BYTES = sizeof(FullByteActivations);

  static ALWAYS_INLINE void pack_group(const Floats (&values)[GROUP_VECTORS], uint8_t* out) {
    auto& packed = *reinterpret_cast<FullByteActivations*>(out);
    Floats sizes[GROUP_VECTORS], tops[GROUP_VECTORS];
    UNROLL for (int i = 0; i < GROUP_VECTORS; i++) {
      sizes[i] = magnitude(values[i]);
      // The product of a pair saturates if its codes sum past 128.
      tops[i] = larger_magnitude(sizes[i], magnitude(values[i] + swap_lanes(values[i], 1)));
    }
    const Floats least = larger_magnitude(fold_eights(tops, larger_magnitude) * (1.f / 127),
                                          fold_eights(sizes, plus) * (1 / largest_sum(128, 8)));
    Floats top = larger_magnitude(least, swap_lanes(least, 1));
    top = larger_magnitude(top, swap_lanes(top, 2));
    const Multiplied rounding = with_multipliers(least, top[0], LARGEST_MULTIPLIER);
    Ints codes[GROUP_VECTORS] = {};
    UNROLL for (int i = 0; i < GROUP_VECTORS; i++) {
      if (!(rounding.scale < INF)) break;
      Floats inverses;
      UNROLL for (int lane = 0; lane < LANES; lane++) inverses[lane] =
          rounding.inverses[(lane & ~1) + i / SPAN_VECTORS];
      codes[i] = to_codes(values[i], inverses);
    }
    narrow_group(packed.codes, codes);
    packed.scale = rounding.scale;
    const Ints multipliers = in_halves(rounding.multipliers, 2),
               starts = in_halves(fold_eights(codes, plus) * -FULL_BYTE_ZERO, 2);
    memcpy(packed.multipliers, &multipliers, sizeof packed.multipliers);
    memcpy(packed.starts, &starts, sizeof packed.starts);
  }

 private:
  // With it, a group's four 16-bit sums fit 32 bits.
  static constexpr int LARGEST_MULTIPLIER = 1 << 14, SPAN_VECTORS = GROUP_VECTORS / 2;

  // Lane i gets the fold of span i % 2 and half i / 2 % 2.
  template <class Vector, class Combine>
  static ALWAYS_INLINE Vector fold_eights(const Vector (&vectors)[GROUP_VECTORS], Combine combine) {
    auto span = [&](int first) INLINED {
      return SPAN_VECTORS == 1 ? vectors[first] : combine(vectors[first], vectors[first + SPAN_VECTORS - 1]);
    };
    Vector all = fold_across(span(0), span(SPAN_VECTORS), 1, combine);
    UNROLL for (int bit = 4; bit < LANES; bit *= 2) all = combine(all, swap_lanes(all, bit));
    return all;
  }
};

template <Format FORMAT, class Panel = IntegerPanel<FORMAT>>
struct FullByteFormat : Panel {
  using Inputs = FullByteInputs;
  static constexpr int TILE_ROWS = BYTE_TILE_ROWS, ACTIVATION_BYTES = Inputs::ACTIVATION_BYTES;
  static constexpr int PREFETCHES = ceil_div(IntegerPanel<FORMAT>::GROUP_BYTES, 64);

  static constexpr int streams(int) { return MAX_STREAMS; }

  template <int ROWS>
  static NEVER_INLINE void multiply(const Tile& tile) {
    for_each_group<FullByteActivations, ROWS, PREFETCHES>(
        tile, [](auto... arguments) INLINED { multiply_group<ROWS>(arguments...); });
  }

 private:
  template <int ROWS>
  static ALWAYS_INLINE void multiply_group(const uint8_t* panel, int index, const FullByteActivations* x,
                                           Floats (*sums)[2], auto fetch) {
    const Place place = Panel::place_of(index);
    Ints first_sums[ROWS][2], (*joined)[2] = first_sums;
    UNROLL for (int span = 0; span < 2; span++) {
      Ints dots[ROWS][2];
      UNROLL for (int row = 0; row < ROWS; row++) dots[row][0] = dots[row][1] = Ints{} + x[row].starts[span];
      UNROLL for (int step = span * STEPS / 2; step < (span + 1) * STEPS / 2; step++) {
        const uint8_t* group = panel + place.group;
        if (ROWS > 2) forget(group);
        fetch(step);
        const Words low = Panel::codes_of(group, step, 0), high = Panel::codes_of(group, step, 1);
        UNROLL for (int row = 0; row < ROWS; row++) {
          const Ints inputs = Ints{} + load<int32_t>(x[row].codes + 4 * step);
          add_byte_products(dots[row][0], low, inputs);
          add_byte_products(dots[row][1], high, inputs);
        }
      }
      if (4 * ROWS > ACCUMULATORS) forget(joined);  // They stay in memory, since the dots take the registers.
      const Floats scales[] = {Panel::scale_of(panel, place, 0, 0), Panel::scale_of(panel, place, 0, 1)};
      UNROLL for (int i = 0; i < 2 * ROWS; i++) {
        const int row = i / 2, v = i % 2;
        Ints dot = byte_sums(dots[row][v], Ints{} + x[row].multipliers[span]);
        if (!span) {
          settle(dot);
          joined[row][v] = dot;
        } else {
          Floats sum = fma(to_floats(dot + joined[row][v]), scales[v] * x[row].scale, sums[row][v]);
          settle(sum);
          sums[row][v] = sum;
        }
      }
    }
  }
};

}  // namespace tailrace::TAILRACE_ISA
