// Integer weights times activations in 8 bits, scaled for each group of each row. See kernels/tile.h.
#pragma once

#include <type_traits>

#include "kernels/full_byte_format.h"
#include "kernels/integer_panels.h"
#include "kernels/rounding.h"

namespace tailrace::TAILRACE_ISA {

struct ByteActivations {
  int8_t codes[GROUP];
  float scale;
  float total;        // of the scaled codes, for the offset
  int32_t starts[2];  // what each part's sum starts from

  ALWAYS_INLINE Ints step(int index) const { return Ints{} + load<int32_t>(codes + 4 * index); }
};

template <int PARTS, int CENTRE, bool HAS_OFFSET, int LARGEST = 127>
struct ByteInputs {
  static constexpr int ACTIVATION_BYTES = sizeof(ByteActivations), LARGEST_CODE = LARGEST;

  static ALWAYS_INLINE void pack_group(const Floats (&values)[GROUP / LANES], uint8_t* out) {
    auto& packed = *reinterpret_cast<ByteActivations*>(out);
    Rounded rounded = round_group<LARGEST>(values);
    packed.scale = rounded.scale;
    narrow_group(packed.codes, rounded.codes);

    int total = 0;
    UNROLL for (int part = 0; part < PARTS; part++) {
      constexpr int VECTORS = GROUP / LANES / PARTS;
      Ints sums{};
      UNROLL for (int i = 0; i < VECTORS; i++) sums += rounded.codes[part * VECTORS + i];
      // Lane 0 gets the first two inputs of every step, and lane 2 the other two.
      UNROLL for (int bit = 1; bit < LANES; bit *= 2) if (bit != 2) sums += swap_lanes(sums, bit);
      const Ints starts = -CENTRE * sums;
      packed.starts[part] =
          SUMS_IN_HALVES ? uint16_t(starts[0]) | uint32_t(starts[2]) << 16 : starts[0] + starts[2];
      total += sums[0] + sums[2];
    }
    if (HAS_OFFSET) packed.total = total * packed.scale;
  }
};

// Adds one part's integer sum to a row's float sum. Every kernel does it this way, so they give the same
// bits.
template <bool HAS_OFFSET>
ALWAYS_INLINE void add_part(Floats& sum, Ints dot, Floats scale, Floats offset, const ByteActivations& x) {
  sum = fma(to_floats(dot), scale * x.scale, sum);
  if (HAS_OFFSET) sum = fma(offset, splat(x.total), sum);
}

template <Format FORMAT, class Panel = IntegerPanel<FORMAT>>
struct ByteFormat : Panel {
  static constexpr int PARTS = Panel::PARTS;
  static constexpr bool HAS_OFFSET = Panel::CODING.has_offset;
  // Sums start at minus CENTRE times the inputs, and the offset makes up any difference from ZERO.
  // Centred on 16, five-bit codes sum to at most 16 * 127 * 16 in each half of a lane, which fits.
  static constexpr int CENTRE = HAS_OFFSET && Panel::BITS == 5 ? 16 : Panel::ZERO;

  using Inputs = ByteInputs<PARTS, CENTRE, HAS_OFFSET>;

  static constexpr int TILE_ROWS = BYTE_TILE_ROWS;
  static constexpr int ACTIVATION_BYTES = sizeof(ByteActivations);
  static constexpr int PREFETCHES = ceil_div(IntegerPanel<FORMAT>::GROUP_BYTES, 64);

  static constexpr int streams(int rows) { return keeps_sums(rows) ? 1 : MAX_STREAMS; }

  template <int ROWS>
  static NEVER_INLINE void multiply(const Tile& tile) {
    auto body = [](auto... arguments) INLINED { multiply_group<ROWS>(arguments...); };
    if constexpr (keeps_sums(ROWS))
      return for_each_group_in_registers<ByteActivations, ROWS, PREFETCHES>(tile, body);
    for_each_group<ByteActivations, ROWS, PREFETCHES>(tile, body);
  }

  // The offset that goes with sums that are centred on CENTRE.
  static ALWAYS_INLINE Floats offset_of(const uint8_t* panel, Place place, Floats scale, int vector) {
    if (!HAS_OFFSET) return Floats{};
    const Floats offset = Panel::scale_of(panel, place, 1, vector);
    return CENTRE == Panel::ZERO ? offset : fma(scale, splat(CENTRE - Panel::ZERO), offset);
  }

 private:
  template <int ROWS>
  static ALWAYS_INLINE void multiply_group(const uint8_t* panel, int index, const ByteActivations* x,
                                           Floats (*sums)[2], auto fetch) {
    auto place = Panel::place_of(index);
    UNROLL for (int part = 0; part < PARTS; part++) {
      Ints dots[ROWS][2];
      UNROLL for (int row = 0; row < ROWS; row++) dots[row][0] = dots[row][1] = Ints{} + x[row].starts[part];
      const int first = part * STEPS / PARTS, end = first + STEPS / PARTS;
      UNROLL for (int step = first; step < end; step++) {
        const uint8_t* group = panel + place.group;
        if (ROWS > 2) forget(group);
        fetch(step);
        Words low = Panel::codes_of(group, step, 0), high = Panel::codes_of(group, step, 1);
        UNROLL for (int row = 0; row < ROWS; row++) {
          Ints inputs = x[row].step(step);
          add_byte_products(dots[row][0], low, inputs);
          add_byte_products(dots[row][1], high, inputs);
        }
      }
      UNROLL for (int v = 0; v < 2; v++) {
        const Floats scale = Panel::scale_of(panel, place, part, v),
                     offset = offset_of(panel, place, scale, v);
        UNROLL for (int row = 0; row < ROWS; row++) {
          Ints dot = byte_sums(dots[row][v], Ints{} + 0x10001);
          add_part<HAS_OFFSET>(sums[row][v], dot, scale, offset, x[row]);
          if (keeps_sums(ROWS)) settle(sums[row][v]);
        }
      }
    }
  }
};

// A group of FORMAT as `codes_of` and `scale_of` give it: [step][vector] of codes, then [kind][vector] of
// scales.
template <Format FORMAT>
struct UnpackedPanel : IntegerPanel<FORMAT> {
  static constexpr int GROUP_BYTES = 2 * (STEPS + IntegerPanel<FORMAT>::KINDS) * sizeof(Words);
  // It is used from four whole tiles on, and one more row cuts those into the five shortest that it meets.
  static constexpr int WHOLE_TILES = 4, LEAST_ROWS = (WHOLE_TILES * BYTE_TILE_ROWS + 1) / (WHOLE_TILES + 1);

  static ALWAYS_INLINE Place place_of(size_t index) { return {index * GROUP_BYTES, index * GROUP_BYTES}; }

  static ALWAYS_INLINE Words codes_of(const uint8_t* group, int step, int vector) {
    return load<Words>(group + (2 * step + vector) * sizeof(Words));
  }

  static ALWAYS_INLINE Floats scale_of(const uint8_t* panel, Place place, int kind, int vector) {
    return Floats(codes_of(panel + place.scales, STEPS + kind, vector));
  }
};

template <Format FORMAT, class Panel = IntegerPanel<FORMAT>>
using KernelOf = std::conditional_t<SUMS_IN_HALVES && Panel::FILLS_BYTES, FullByteFormat<FORMAT, Panel>,
                                    ByteFormat<FORMAT, Panel>>;

// For formats that take long to unpack: many rows share that work.
template <Format FORMAT>
struct UnpackingFormat : KernelOf<FORMAT> {
  using Panel = IntegerPanel<FORMAT>;
  using Expanded = KernelOf<FORMAT, UnpackedPanel<FORMAT>>;
  static constexpr int EXPANDS_FROM_ROWS = Expanded::WHOLE_TILES * BYTE_TILE_ROWS;

  static NEVER_INLINE void expand(const uint8_t* __restrict run, uint8_t* __restrict out) {
    auto* next = reinterpret_cast<Words*>(out);
    _Pragma("GCC unroll 1") for (int index = 0; index < Panel::RUN; index++) {
      const Place place = Panel::place_of(index);
      UNROLL for (int i = 0; i < 2 * STEPS; i++)* next++ = Panel::codes_of(run + place.group, i / 2, i % 2);
      UNROLL for (int i = 0; i < 2 * Panel::KINDS; i++)* next++ =
          Words(Panel::scale_of(run, place, i / 2, i % 2));
    }
  }
};

// Only formats with runs take that long. The portable kernels gain too little to pay for compiling it.
template <Format FORMAT>
using PlainFormat = std::conditional_t<(ACCUMULATORS > 8 && coding_of(FORMAT).run > 1),
                                       UnpackingFormat<FORMAT>, KernelOf<FORMAT>>;

}  // namespace tailrace::TAILRACE_ISA
