// Integer formats for the instruction sets that have a faster way to multiply many rows: those take each
// group expanded to bytes. Few rows still use kernels/byte_format.h, and the integer sums are the same.
#pragma once

#include "kernels/byte_format.h"

namespace tailrace::TAILRACE_ISA {

// A group is [plane][vector]: the codes of each step, each part's scale, the offset, and any `EXTRA` planes.
// A format of tiles derives from this, and has `multiply`.
template <int PARTS, bool HAS_OFFSET, int EXTRA = 0>
struct BytePlanes {
  static constexpr int SCALES = STEPS, OFFSETS = SCALES + PARTS, EXTRAS = OFFSETS + HAS_OFFSET;
  static constexpr int GROUP_BYTES = 2 * (EXTRAS + EXTRA) * sizeof(Words);
  static constexpr int ACTIVATION_BYTES = sizeof(ByteActivations);
  // These fetch the packed weights, a few lines for each tile.
  static constexpr int PREFETCHES = 4;

  static ALWAYS_INLINE Words at(const uint8_t* group, int plane, int vector) {
    return load<Words>(group + (2 * plane + vector) * sizeof(Words));
  }

  template <class Vector>
  static ALWAYS_INLINE void put(uint8_t* group, int plane, int vector, Vector value) {
    memcpy(group + (2 * plane + vector) * sizeof(Words), &value, sizeof value);
  }

  // A format of tiles may lay them out in its own way.
  template <class Direct>
  static ALWAYS_INLINE void put_codes(uint8_t* group, int vector, const Words (&codes)[STEPS]) {
    UNROLL for (int step = 0; step < STEPS; step++) put(group, step, vector, codes[step]);
  }

  static ALWAYS_INLINE void add_dot(Floats& sum, Ints dot, const uint8_t* group, int part, int vector,
                                    const ByteActivations& x) {
    const Floats offset = HAS_OFFSET ? Floats(at(group, OFFSETS, vector)) : Floats{};
    add_part<HAS_OFFSET>(sum, dot, Floats(at(group, SCALES + part, vector)), offset, x);
  }
};

template <Format FORMAT, template <int, bool> class Tiles, class Direct = ByteFormat<FORMAT>>
struct ExpandingFormat : Direct {
  using Expanded = Tiles<Direct::PARTS, Direct::HAS_OFFSET>;
  static constexpr int TILE_ROWS = Expanded::TILE_ROWS, EXPANDS_FROM_ROWS = Expanded::FROM_ROWS;

  static constexpr int streams(int rows) { return rows < EXPANDS_FROM_ROWS ? Direct::streams(rows) : 1; }

  static NEVER_INLINE void expand(const uint8_t* __restrict run, uint8_t* __restrict out) {
    _Pragma("GCC unroll 1") for (int index = 0; index < Direct::RUN; index++, out += Expanded::GROUP_BYTES) {
      const Place place = Direct::place_of(index);
      UNROLL for (int v = 0; v < 2; v++) {
        Words codes[STEPS];
        UNROLL for (int step = 0; step < STEPS; step++) codes[step] =
            Direct::codes_of(run + place.group, step, v);
        Expanded::template put_codes<Direct>(out, v, codes);
        UNROLL for (int part = 0; part < Direct::PARTS; part++) {
          const Floats scale = Direct::scale_of(run, place, part, v);
          Expanded::put(out, Expanded::SCALES + part, v, scale);
          if (Direct::HAS_OFFSET)
            Expanded::put(out, Expanded::OFFSETS, v, Direct::offset_of(run, place, scale, v));
        }
      }
    }
  }
};

}  // namespace tailrace::TAILRACE_ISA
