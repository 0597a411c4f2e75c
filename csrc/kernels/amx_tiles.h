// Matmuls of many rows on Intel AMX. Its integer sums are exact, so they equal those that VNNI gives few
// rows.
#pragma once

#include "kernels/expanded_bytes.h"
#include "kernels/int12_format.h"
#include "simd/amx.h"

namespace tailrace::TAILRACE_ISA {

constexpr int AMX_FROM_ROWS = BYTE_TILE_ROWS + 1;

// Each part of a group has its own scales, so its sums go through memory to the vector units.
template <int PARTS, bool HAS_OFFSET>
struct AmxByteTiles : BytePlanes<PARTS, HAS_OFFSET> {
  using Planes = BytePlanes<PARTS, HAS_OFFSET>;
  static constexpr int TILE_ROWS = tmm::ROWS, FROM_ROWS = AMX_FROM_ROWS;
  static constexpr int PREFETCHES = 2 * STEPS + 1;  // One tile may have to fetch a whole group of Q8_0.

  template <int ROWS>
  static void multiply(const Tile& tile) {
    multiply_rows(ROWS, tile);
  }

 private:
  // Tiles 0 to 3 hold the sums of two parts, 4 and 5 their activations, and 6 and 7 the weights.
  static NEVER_INLINE void multiply_rows(int rows, const Tile& tile) {
    tmm::Config config;
    config.set(0, 4, rows, tmm::ROW_BYTES);
    config.set(4, 2, rows, GROUP / PARTS);
    config.set(6, 2, STEPS / PARTS, tmm::ROW_BYTES);
    tmm::configure(config);
    const int count = tile.groups * PARTS;
    Prefetcher prefetcher = tile.prefetcher;
    Ints dots[2][tmm::ROWS][2];
    auto group_of = [&](size_t index) INLINED { return tile.weights + index / PARTS * Planes::GROUP_BYTES; };
    auto inputs_of = [&](size_t index) INLINED {
      return reinterpret_cast<const ByteActivations*>(tile.x) + index / PARTS * rows;
    };
    // Three parts are under way at once, to hide the latency of the product and of the store.
    auto advance = [&]<int ODD>(int index) INLINED {
      if (index < count) {
        const uint8_t* codes = group_of(index) + index % PARTS * (STEPS / PARTS) * 2 * sizeof(Words);
        tmm::zero<2 * ODD>(), tmm::zero<2 * ODD + 1>();
        tmm::load<4 + ODD>(inputs_of(index)->codes + index % PARTS * GROUP / PARTS, sizeof(ByteActivations));
        tmm::load<6>(codes, 2 * sizeof(Words)), tmm::load<7>(codes + sizeof(Words), 2 * sizeof(Words));
        tmm::add_products<2 * ODD, 4 + ODD, true, 6, false>();
        tmm::add_products<2 * ODD + 1, 4 + ODD, true, 7, false>();
        if (index % PARTS == 0) prefetcher.request(PREFETCHES, 1, 0);
      }
      if (index >= 1 && index <= count) {
        tmm::store<2 - 2 * ODD>(&dots[!ODD][0][0], sizeof dots[0][0]);
        tmm::store<3 - 2 * ODD>(&dots[!ODD][0][1], sizeof dots[0][0]);
      }
      if (index < 2 || index > count + 1) return;
      const ByteActivations* x = inputs_of(index - 2);
      for (int row = 0, part = index % PARTS; row < rows; row++) {
        UNROLL for (int v = 0; v < 2; v++) Planes::add_dot(
            tile.sums[row][v], dots[ODD][row][v] + x[row].starts[part], group_of(index - 2), part, v, x[row]);
      }
    };
    for (int index = 0; index < count + 2; index += 2) {
      advance.template operator()<0>(index);
      advance.template operator()<1>(index + 1);
    }
    tmm::release();
  }
};

template <Format FORMAT>
using AmxByteFormat = ExpandingFormat<FORMAT, AmxByteTiles>;

// AMX's bfloat16 product would round the activations to 8 bits, and could not give the bits that few rows
// get. So an int16 is cut into a signed high byte and an unsigned low byte, and takes four products of bytes.
// Of each two groups, the first comes to hold the high bytes of both, and the second the low bytes.
ALWAYS_INLINE void split_bytes(const void* first, const void* second, void* high, void* low) {
  constexpr uint32_t LOW = 0x00ff00ff;
  const Words a = load<Words>(first), b = load<Words>(second);
  const Words highs = (a >> 8 & LOW) | (b & ~LOW), lows = (a & LOW) | (b & LOW) << 8;
  memcpy(high, &highs, sizeof highs);
  memcpy(low, &lows, sizeof lows);
}

// A tile is one run, laid out as in Int16Format but for the split.
struct AmxInt16Tiles {
  using Plain = Int16Format<>;
  static constexpr int TILE_ROWS = tmm::ROWS, RUN = Plain::RUN, ACTIVATION_BYTES = Plain::ACTIVATION_BYTES;
  static constexpr int GROUP_BYTES = Plain::GROUP_BYTES + Plain::HEADER_BYTES / RUN;
  static constexpr int PREFETCHES = Plain::PREFETCHES;

  static ALWAYS_INLINE void pack_run(const float* values, int groups, uint8_t* out, size_t stride) {
    Plain::pack_run(values, groups, out, stride);
    for (int group = 0; group < groups; group += 2, out += 2 * stride)
      split_bytes(out, out + stride, out, out + stride);
  }

  template <int ROWS>
  static void multiply(const Tile& tile) {
    multiply_rows(ROWS, tile);
  }

 private:
  // Tiles 0 to 2 hold the sums that count 65,536, 256 and 1 times, 4 and 5 the activations, 6 and 7 the
  // weights.
  static NEVER_INLINE void multiply_rows(int rows, const Tile& tile) {
    tmm::Config config;
    config.set(0, 6, rows, tmm::ROW_BYTES);
    config.set(6, 2, PAIRS, tmm::ROW_BYTES);
    tmm::configure(config);
    auto* x = reinterpret_cast<const Int16Activations*>(tile.x);
    Prefetcher prefetcher = tile.prefetcher;
    Words dots[2][3][tmm::ROWS];
    for (int v = 0; v < 2; v++) {
      tmm::zero<0>(), tmm::zero<1>(), tmm::zero<2>();
      const uint8_t* weights = tile.weights + Plain::HEADER_BYTES + v * sizeof(Words);
      for (int group = 0; group < tile.groups; group += 2, weights += 2 * Plain::GROUP_BYTES) {
        tmm::load<4>(x + group * rows, sizeof *x), tmm::load<6>(weights, 2 * sizeof(Words));
        tmm::add_products<0, 4, true, 6, true>();
        tmm::load<5>(x + (group + 1) * rows, sizeof *x);
        tmm::add_products<1, 5, false, 6, true>();
        tmm::load<7>(weights + Plain::GROUP_BYTES, 2 * sizeof(Words));
        tmm::add_products<2, 5, false, 7, false>();
        tmm::add_products<1, 4, true, 7, false>();
        prefetcher.request(PREFETCHES, 1, 0);
      }
      tmm::store<0>(dots[v][0], sizeof(Words)), tmm::store<1>(dots[v][1], sizeof(Words));
      tmm::store<2>(dots[v][2], sizeof(Words));
    }
    tmm::release();
    for (int v = 0; v < 2; v++) {
      for (int row = 0; row < rows; row++) {
        const Words dot = (dots[v][0][row] << 16) + (dots[v][1][row] << 8) + dots[v][2][row];
        add_run(tile.sums[row][v], Ints(dot), load(tile.weights + v * sizeof(Floats)), x[row]);
      }
    }
  }
};

struct AmxInt16Format : Int16Format<> {
  using Expanded = AmxInt16Tiles;
  using ExpandedInputs = AmxInt16Tiles;
  static constexpr int TILE_ROWS = tmm::ROWS, EXPANDS_FROM_ROWS = AMX_FROM_ROWS;
  static_assert(EXPANDED_BYTES / Expanded::GROUP_BYTES / RUN == 1);

  static NEVER_INLINE void expand(const uint8_t* run, uint8_t* out, int groups) {
    memcpy(out, run, HEADER_BYTES);
    split(run, out, groups);
  }

  // `out` may be `run`.
  static ALWAYS_INLINE void split(const uint8_t* run, uint8_t* out, int groups) {
    for (int group = 0; group < groups; group += 2)
      for (size_t at = HEADER_BYTES + group * GROUP_BYTES, end = at + GROUP_BYTES; at < end;
           at += sizeof(Words))
        split_bytes(run + at, run + at + GROUP_BYTES, out + at, out + at + GROUP_BYTES);
  }
};

struct AmxInt12Format : Int12Format<AmxInt16Format, MAX_STREAMS, AmxInt16Tiles> {
  using ExpandedInputs = AmxInt16Tiles;
  static constexpr int EXPANDS_FROM_ROWS = AMX_FROM_ROWS;

  static constexpr int streams(int rows) { return rows < EXPANDS_FROM_ROWS ? MAX_STREAMS : 1; }

  static NEVER_INLINE void expand(const uint8_t* run, uint8_t* out, int groups) {
    Int12Format::expand(run, out, groups);
    AmxInt16Format::split(out, out, groups);
  }
};

}  // namespace tailrace::TAILRACE_ISA
