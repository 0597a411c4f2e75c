// Winograd's inner product, for processors whose adders stand idle beside the multipliers, as AMD Zen's do:
//   x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1
// The last two terms are shared by a whole row or channel, so two additions replace one of two products.
#pragma once

#include "kernels/expanded_bytes.h"

namespace tailrace::TAILRACE_ISA {

// Steps 2p and 2p + 1 make pair p. One pair is multiplied plainly, or the adders would be the bottleneck.
constexpr int PLAIN_PAIR = 1;

// What a format's codes are centred on.
template <class Direct>
constexpr int MIDDLE_CODE = Direct::HAS_TABLE ? Direct::ZERO : 1 << (Direct::BITS - 1);

// In a crossed pair the codes are signed about their middle, and the second step's have 128 added, since one
// factor must be unsigned. An extra plane for each part has the channels' terms, which its sums start from.
template <int PARTS, bool HAS_OFFSET>
struct WinogradTiles : BytePlanes<PARTS, HAS_OFFSET, PARTS> {
  using Planes = BytePlanes<PARTS, HAS_OFFSET, PARTS>;
  static constexpr int TILE_ROWS = BYTE_TILE_ROWS, FROM_ROWS = 3 * TILE_ROWS + 1, LEAST_ROWS = 4;

  template <class Direct>
  static ALWAYS_INLINE void put_codes(uint8_t* group, int vector, const Words (&codes)[STEPS]) {
    constexpr uint8_t MIDDLE = MIDDLE_CODE<Direct>;
    Ints products[PARTS] = {};
    UNROLL for (int step = 0; step < STEPS; step += 2) {
      Words w0 = codes[step], w1 = codes[step + 1];
      if (step / 2 != PLAIN_PAIR) {
        w0 = Words(Bytes(w0) - MIDDLE), w1 = Words(Bytes(w1) + uint8_t(128 - MIDDLE));
        add_byte_products(products[step * PARTS / STEPS], w1, Ints(w0));
      }
      Planes::put(group, step, vector, w0), Planes::put(group, step + 1, vector, w1);
    }
    UNROLL for (int part = 0; part < PARTS; part++)
        Planes::put(group, Planes::EXTRAS + part, vector, -products[part]);
  }

  template <int ROWS>
  static NEVER_INLINE void multiply(const Tile& tile) {
    for_each_group_in_registers<ByteActivations, ROWS, Planes::PREFETCHES>(
        tile, [](auto... arguments) INLINED { multiply_group<ROWS>(arguments...); });
  }

 private:
  template <int ROWS>
  static ALWAYS_INLINE void multiply_group(const uint8_t* panel, size_t index, const ByteActivations* x,
                                           Floats (*sums)[2], auto) {
    const uint8_t* group = panel + index * Planes::GROUP_BYTES;
    auto at = [&](int plane, int v) INLINED { return Planes::at(group, plane, v); };
    UNROLL for (int part = 0; part < PARTS; part++) {
      Ints dots[ROWS][2];
      UNROLL for (int i = 0; i < 2 * ROWS; i++) dots[i / 2][i % 2] =
          Ints(at(Planes::EXTRAS + part, i % 2)) + x[i / 2].starts[part];
      const int first = part * STEPS / PARTS, end = first + STEPS / PARTS;
      UNROLL for (int step = first; step < end; step += 2) {
        forget(group);
        const Words w0[] = {at(step, 0), at(step, 1)}, w1[] = {at(step + 1, 0), at(step + 1, 1)};
        UNROLL for (int row = 0; row < ROWS; row++) {
          const Ints x0 = x[row].step(step), x1 = x[row].step(step + 1);
          UNROLL for (int v = 0; v < 2; v++) {
            if (step / 2 != PLAIN_PAIR) {
              add_byte_products(dots[row][v], Words(Bytes(x0) + Bytes(w1[v])),
                                Ints(Bytes(x1) + Bytes(w0[v])));
            } else {
              add_byte_products(dots[row][v], w0[v], x0);
              add_byte_products(dots[row][v], w1[v], x1);
            }
          }
        }
      }
      UNROLL for (int i = 0; i < 2 * ROWS; i++) {
        const int row = i / 2, v = i % 2;
        Planes::add_dot(sums[row][v], dots[row][v], group, part, v, x[row]);
        settle(sums[row][v]);
      }
    }
  }
};

// As ByteInputs, with the row's terms of each crossed pair in the starts.
template <int PARTS, int CENTRE, bool HAS_OFFSET, int LARGEST, int MIDDLE>
struct WinogradInputs {
  static constexpr int ACTIVATION_BYTES = sizeof(ByteActivations);

  static ALWAYS_INLINE void pack_group(const Floats (&values)[GROUP / LANES], uint8_t* out) {
    auto& packed = *reinterpret_cast<ByteActivations*>(out);
    const Rounded rounded = round_group<LARGEST>(values);
    packed.scale = rounded.scale;
    narrow_group(packed.codes, rounded.codes);
    Ints starts[PARTS] = {}, total{};
    UNROLL for (int i = 0; i < GROUP / LANES; i++) {
      const Ints codes = rounded.codes[i], steps = (lane_numbers() + i * LANES) / 4;
      const Ints crossed = steps / 2 != PLAIN_PAIR, is_second = crossed & -(steps & 1);
      const Ints factors = (crossed & MIDDLE) - CENTRE - (is_second & (swap_lanes(codes, 4) + 128));
      starts[i * PARTS * LANES / GROUP] += factors * codes;
      total += codes;
    }
    UNROLL for (int part = 0; part < PARTS; part++) packed.starts[part] = sum_of(starts[part]);
    if (HAS_OFFSET) packed.total = sum_of(total) * packed.scale;
  }
};

// For formats whose codes leave room in a byte for the activations, which give up as much of their range.
template <Format FORMAT, class Direct = ByteFormat<FORMAT>>
struct WinogradFormat : ExpandingFormat<FORMAT, WinogradTiles> {
  static_assert(BYTE_PRODUCT == ByteProduct::unsigned_quads && !Direct::FILLS_BYTES);
  static constexpr int LARGEST = 128 - MIDDLE_CODE<Direct> - Direct::HAS_TABLE;

  using Inputs = ByteInputs<Direct::PARTS, Direct::CENTRE, Direct::HAS_OFFSET, LARGEST>;
  using ExpandedInputs =
      WinogradInputs<Direct::PARTS, Direct::CENTRE, Direct::HAS_OFFSET, LARGEST, MIDDLE_CODE<Direct>>;
};

}  // namespace tailrace::TAILRACE_ISA
