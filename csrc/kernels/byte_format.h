// Integer weights times activations in 8 bits, scaled for each group of each row. See kernels/tile.h.
#pragma once

#include "kernels/integer_panels.h"

namespace tailrace::TAILRACE_ISA {

template <Format FORMAT>
struct ByteFormat : IntegerPanel<FORMAT> {
  using Panel = IntegerPanel<FORMAT>;
  static constexpr int PARTS = Panel::PARTS;
  static constexpr bool HAS_OFFSET = Panel::CODING.has_offset;
  static constexpr bool SUMS_IN_HALVES = BYTE_PRODUCT == ByteProduct::unsigned_pairs;
  // Sums start at minus CENTRE times the inputs, and the offset makes up any difference from ZERO.
  // Centred on 16, five-bit codes sum to at most 16 * 127 * 16 in each half of a lane, which fits.
  static constexpr int CENTRE = HAS_OFFSET && Panel::BITS == 5 ? 16 : Panel::ZERO;

  struct Activations {
    int8_t codes[GROUP];
    float scale;
    float total;  // of the scaled codes
    int32_t starts[2];
  };

  static constexpr int TILE_ROWS = LANES == 16 ? 8 : 4;
  static constexpr int ACTIVATION_BYTES = sizeof(Activations);
  static constexpr int PREFETCHES = ceil_div(Panel::GROUP_BYTES, 64);

  static constexpr int streams(int) { return MAX_STREAMS; }

  static ALWAYS_INLINE void pack_group(const Floats (&values)[GROUP / LANES], uint8_t* out) {
    auto& packed = *reinterpret_cast<Activations*>(out);
    Rounded rounded = round_group(values, 127);
    packed.scale = rounded.scale;
    narrow_group(packed.codes, rounded.codes);
    if (CENTRE == 0 && !HAS_OFFSET) return void(packed.starts[0] = packed.starts[1] = 0);

    int total = 0;
    UNROLL for (int part = 0; part < PARTS; part++) {
      constexpr int VECTORS = GROUP / LANES / PARTS;
      Ints sums{};
      UNROLL for (int i = 0; i < VECTORS; i++) sums += rounded.codes[part * VECTORS + i];
      // Lane 0 gets the first two inputs of every step, and lane 2 the other two.
      UNROLL for (int bit = 1; bit < LANES; bit *= 2) if (bit != 2) sums += swap_lanes(sums, bit);
      packed.starts[part] = SUMS_IN_HALVES ? uint16_t(-CENTRE * sums[0]) | uint32_t(-CENTRE * sums[2]) << 16
                                           : -CENTRE * (sums[0] + sums[2]);
      total += sums[0] + sums[2];
    }
    packed.total = total * packed.scale;
  }

  template <int ROWS>
  static NEVER_INLINE void multiply(const Tile& tile) {
    for_each_group<Activations, ROWS, PREFETCHES>(
        tile, [](auto... arguments) INLINED { multiply_group<ROWS>(arguments...); });
  }

 private:
  template <int ROWS>
  static ALWAYS_INLINE void multiply_group(const uint8_t* panel, int index, const Activations* x,
                                           Floats (*sums)[2]) {
    auto place = Panel::place_of(index);
    UNROLL for (int part = 0; part < PARTS; part++) {
      Ints dots[ROWS][2];
      UNROLL for (int row = 0; row < ROWS; row++) dots[row][0] = dots[row][1] = Ints{} + x[row].starts[part];
      UNROLL for (int step = part * STEPS / PARTS; step < (part + 1) * STEPS / PARTS; step++) {
        const uint8_t* group = panel + place.group;
        if (ROWS > 2) forget(group);
        Words low = Panel::codes_of(group, step, 0), high = Panel::codes_of(group, step, 1);
        UNROLL for (int row = 0; row < ROWS; row++) {
          Ints inputs = Ints{} + load<int32_t>(x[row].codes + 4 * step);
          add_byte_products(dots[row][0], low, inputs);
          add_byte_products(dots[row][1], high, inputs);
        }
      }
      UNROLL for (int v = 0; v < 2; v++) {
        Floats scale = Panel::scale_of(panel, place, part, v), offset{};
        if (HAS_OFFSET) offset = Panel::scale_of(panel, place, 1, v);
        if (CENTRE != Panel::ZERO) offset = fma(scale, splat(CENTRE - Panel::ZERO), offset);
        UNROLL for (int row = 0; row < ROWS; row++) {
          Floats sum = fma(to_floats(byte_sums(dots[row][v])), scale * x[row].scale, sums[row][v]);
          sums[row][v] = HAS_OFFSET ? fma(offset, splat(x[row].total), sum) : sum;
        }
      }
    }
  }
};

}  // namespace tailrace::TAILRACE_ISA
