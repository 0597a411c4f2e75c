// bfloat16 weights as int16 codes, stored in 12 bits. See kernels/int16_format.h.
//
// A bfloat16 has eight significant bits. So if a run's scale is a power of two, each code is a byte times a
// signed power of two, which takes a nibble. Only codes below 128 are rounded at all.
//
// A run has int16's header. Then each quad, which is two pairs, has both vectors' bytes and one vector of
// nibbles. In a lane, the bytes of its two pairs take turns.
#pragma once

#include "kernels/int16_format.h"

namespace tailrace::TAILRACE_ISA {

// Many rows take the codes expanded, in `Plain`'s layout.
template <class Plain>
struct ExpandedInt12 {
  static constexpr int TILE_ROWS = Plain::TILE_ROWS, ACTIVATION_BYTES = Plain::ACTIVATION_BYTES;
  static constexpr int GROUP_BYTES = Plain::GROUP_BYTES + Plain::HEADER_BYTES / Plain::RUN;
  static constexpr int PREFETCHES = Plain::PREFETCHES / 2, LEAST_ROWS = TILE_ROWS / 2;

  template <int ROWS>
  static NEVER_INLINE void multiply(const Tile& tile) {
    Plain::template multiply_panel<ROWS, PREFETCHES>(tile);
  }
};

// `Plain` is the set's int16 format, and `Tiles` what multiplies many rows.
template <class Plain, int MOST_PANELS = MAX_STREAMS, class Tiles = ExpandedInt12<Plain>>
struct Int12Format {
  using Inputs = typename Plain::Inputs;
  using Expanded = Tiles;
  static constexpr int RUN = Plain::RUN, HEADER_BYTES = Plain::HEADER_BYTES, TILE_ROWS = Plain::TILE_ROWS;
  static constexpr int QUADS = PAIRS / 2, QUAD_BYTES = 3 * sizeof(Words), GROUP_BYTES = QUADS * QUAD_BYTES;
  static constexpr int ACTIVATION_BYTES = Plain::ACTIVATION_BYTES, PREFETCHES = GROUP_BYTES / 64;
  static constexpr int EXPANDS_FROM_ROWS = ACCUMULATORS / 2 + 1;

  static constexpr int streams(int) { return MOST_PANELS; }

  static size_t bytes_of(int groups) {
    return size_t(groups) * GROUP_BYTES + ceil_div(groups, RUN) * HEADER_BYTES;
  }

  // The rows are float32, with the values of bfloat16.
  static void pack_weights(const uint8_t* rows, size_t stride, int groups, int vector, uint8_t* panel) {
    for (int first = 0; first < groups; first += RUN, panel += bytes_of(RUN)) {
      const int count = smaller(RUN, groups - first);
      for (int lane = 0; lane < LANES; lane++) {
        const float* values = reinterpret_cast<const float*>(rows + lane * stride) + first * GROUP;
        const float least = int16_scale(values, count * GROUP, smaller(Plain::LARGEST_WEIGHT, 255 * 64));
        const float scale = least < INF ? float_from_bits((bits_of(least) + 0x7fffff) & 0x7f800000) : least;
        Int16Activations run[RUN];
        Plain::round_weights(values, count, scale, run, vector * LANES + lane, panel);
        for (int group = 0; group < count; group++)
          pack_group(run[group].pairs, vector, panel + HEADER_BYTES + group * GROUP_BYTES + 4 * lane);
      }
    }
  }

  static void unpack_channel(const uint8_t* panel, int channel, int inputs, float* out) {
    const int vector = channel / LANES, lane = channel % LANES;
    for (int i = 0; i < inputs; i++) {
      const uint8_t* run = panel + i / (RUN * GROUP) * bytes_of(RUN);
      const int pair = i / GROUP % RUN * PAIRS + i % PAIRS;
      const uint8_t* at =
          run + HEADER_BYTES + pair / 2 * QUAD_BYTES + 4 * lane + i % GROUP / PAIRS * 2 + pair % 2;
      const int code = at[vector * sizeof(Words)] * int8_t(POWERS[at[2 * sizeof(Words)] >> 4 * vector & 15]);
      out[i] = reinterpret_cast<const float*>(run)[channel] * code;
    }
  }

  static NEVER_INLINE void expand(const uint8_t* __restrict run, uint8_t* __restrict out, int groups) {
    memcpy(out, run, HEADER_BYTES);
    auto* next = reinterpret_cast<Ints(*)[2]>(out + HEADER_BYTES);
    groups = smaller(groups, RUN);
    _Pragma("GCC unroll 1") for (int group = 0; group < groups; group++)
        unpack_group(run + HEADER_BYTES + group * GROUP_BYTES, next + group * PAIRS);
  }

  template <int ROWS>
  static NEVER_INLINE void multiply(const Tile& tile) {
    // So many panels share each broadcast of the inputs, and then the next take their turn.
    constexpr int SIDE = smaller(MOST_PANELS, ROOMY_ROWS >= 4 * ROWS ? 4 : ROOMY_ROWS >= 2 * ROWS ? 2 : 1);
    auto [weights, stride, panels, groups, packed_x, prefetcher, out] = tile;
    size_t starts[MOST_PANELS];
    tile.find_panels(starts);
    auto* leading = reinterpret_cast<const Int16Activations*>(packed_x);
    for (int first = 0; first < groups; first += RUN, weights += bytes_of(RUN), leading += RUN * ROWS) {
      const Int16Activations* end = leading + smaller(RUN, groups - first) * ROWS;
      Ints dots[MOST_PANELS * ROWS][2] = {};
      const int turns_end = SIDE < MOST_PANELS ? panels : 1;
      UNROLL for (size_t start : starts) {
        UNROLL for (int at = 0; at < HEADER_BYTES; at += 64)
            prefetch(weights + start + at + PREFETCH_BYTES / MOST_PANELS);
      }
      const uint8_t* group = weights + HEADER_BYTES;
      for (const Int16Activations* x = leading; x < end; x += ROWS, group += GROUP_BYTES) {
        _Pragma("GCC unroll 1") for (int panel = 0; panel < turns_end; panel += SIDE)
            add_group<ROWS, SIDE>(group, starts + panel, x, dots + panel * ROWS);
      }
      for (int panel = 0; panel < panels; panel++) {
        UNROLL for (int i = 0; i < 2 * ROWS; i++) {
          const int row = panel * ROWS + i / 2, v = i % 2;
          add_run(out[row][v], dots[row][v], load(weights + starts[panel] + v * sizeof(Floats)),
                  leading[i / 2]);
        }
      }
    }
  }

 private:
  // With more rows, the sums leave no registers for unpacking.
  static constexpr int ROOMY_ROWS = ACCUMULATORS / 3;
  // By nibble. 128 does not fit, so -128 is not used either.
  static constexpr uint8_t POWERS[16] = {1, 2, 4, 8, 16, 32, 64, 0, 255, 254, 252, 248, 240, 224, 192, 0};

  // `lane` points at a lane of the group's first vector. Vector 0 must be packed before vector 1.
  static ALWAYS_INLINE void pack_group(const int32_t* pairs, int vector, uint8_t* lane) {
    UNROLL for (int first = 0; first < PAIRS; first += LANES) {
      const Shorts codes = load<Shorts>(pairs + first);
      Shorts bytes = codes < 0 ? -codes : codes, nibbles = (codes < 0) & 8;
      UNROLL for (int16_t shift = 4; shift; shift /= 2) {
        const Shorts shifted = bytes >> shift, is_large = shifted > 127;
        bytes = is_large ? shifted : bytes;
        nibbles |= is_large & shift;
      }
      auto by_turns = [](Shorts halves) INLINED { return Words(halves) | swap_lanes(Words(halves), 1) << 8; };
      const Words own = by_turns(bytes), powers = by_turns(nibbles) << 4 * vector;
      UNROLL for (int pair = 0; pair < LANES; pair += 2, lane += QUAD_BYTES) {
        auto* words = reinterpret_cast<uint32_t*>(lane);
        words[vector * LANES] = own[pair];
        words[2 * LANES] = powers[pair] | (vector ? words[2 * LANES] : 0);
      }
    }
  }

  // Gives a quad's codes, as [pair][vector].
  static ALWAYS_INLINE void unpack(const uint8_t* quad, Ints (*codes)[2]) {
    const Words nibbles = load<Words>(quad + 2 * sizeof(Words));
    UNROLL for (int v = 0; v < 2; v++) {
      const Words bytes = load<Words>(quad + v * sizeof(Words)),
                  powers = look_up(POWERS, nibbles >> 4 * v & 0x0f0f0f0f);
      codes[0][v] = byte_products(bytes, Ints(powers & 0x00ff00ff));
      codes[1][v] = byte_products(bytes, Ints(powers & 0xff00ff00));
    }
  }

  static ALWAYS_INLINE void unpack_group(const uint8_t* group, Ints (*codes)[2]) {
    UNROLL for (int quad = 0; quad < QUADS; quad++) forget(group),
        unpack(group + quad * QUAD_BYTES, codes + 2 * quad);
  }

  // Prefetches the lines that start in the first or second of two quads.
  static ALWAYS_INLINE void fetch(const uint8_t* quads, int index) {
    UNROLL for (int at = round_up(index * QUAD_BYTES, 64); at < (index + 1) * QUAD_BYTES; at += 64)
        prefetch(quads + at);
  }

  template <int ROWS, int SIDE>
  static ALWAYS_INLINE void add_group(const uint8_t* group, const size_t* starts, const Int16Activations* x,
                                      Ints (*dots)[2]) {
    Ints sums[SIDE * ROWS][2], unpacked[PAIRS][2];
    if (ROWS > ROOMY_ROWS) unpack_group(group + starts[0], unpacked);
    forget(dots);
    UNROLL for (int i = 0; i < 2 * SIDE * ROWS; i++) sums[i / 2][i % 2] = dots[i / 2][i % 2];
    const uint8_t* quads[SIDE];
    UNROLL for (int panel = 0; panel < SIDE; panel++) quads[panel] = group + starts[panel];
    _Pragma("GCC unroll 1") for (size_t pair = 0; pair < PAIRS; pair += 4) {
      UNROLL for (int i = 0; i < 2 * SIDE; i++) {
        const int quad = i / SIDE, panel = i % SIDE;
        forget(quads[panel]);
        fetch(quads[panel] + PREFETCH_BYTES / MOST_PANELS, quad);
        Ints codes[2][2];
        if (ROWS <= ROOMY_ROWS) unpack(quads[panel] + quad * QUAD_BYTES, codes);
        forget(x);
        UNROLL for (int j = 0; j < 2; j++) {
          const size_t own = pair + 2 * quad + j;
          const Ints* both = ROWS > ROOMY_ROWS ? unpacked[own] : codes[j];
          const Ints low = both[0], high = both[1];
          UNROLL for (int row = 0; row < ROWS; row++) {
            const Ints inputs = Ints{} + x[row].pairs[own];
            add_int16_products(sums[panel * ROWS + row][0], low, inputs);
            add_int16_products(sums[panel * ROWS + row][1], high, inputs);
          }
        }
      }
      UNROLL for (const uint8_t*& next : quads) next += 2 * QUAD_BYTES;
    }
    UNROLL for (int i = 0; i < 2 * SIDE * ROWS; i++) dots[i / 2][i % 2] = sums[i / 2][i % 2];
  }
};

}  // namespace tailrace::TAILRACE_ISA
