// Arm's i8mm, whose instruction multiplies two rows by two channels over eight inputs.
#pragma once

#include "kernels/expanded_bytes.h"

namespace tailrace::TAILRACE_ISA {

// The planes of steps 2p and 2p + 1 hold both steps: of a vector's first two channels, and of its last two.
template <int PARTS, bool HAS_OFFSET>
struct I8mmTiles : BytePlanes<PARTS, HAS_OFFSET> {
  using Planes = BytePlanes<PARTS, HAS_OFFSET>;
  static constexpr int TILE_ROWS = BYTE_TILE_ROWS, FROM_ROWS = 2 * TILE_ROWS + 1, LEAST_ROWS = 4;

  template <class>
  static ALWAYS_INLINE void put_codes(uint8_t* group, int vector, const Words (&codes)[STEPS]) {
    UNROLL for (int step = 0; step < STEPS; step += 2) {
      Planes::put(group, step, vector, vzip1q_u32(codes[step], codes[step + 1]));
      Planes::put(group, step + 1, vector, vzip2q_u32(codes[step], codes[step + 1]));
    }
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
    UNROLL for (int part = 0; part < PARTS; part++) {
      // By pair of rows and pair of channels, each as [row][channel]. An odd last row is paired with itself.
      Ints dots[ceil_div(ROWS, 2)][4] = {};
      const int first = part * STEPS / PARTS, end = first + STEPS / PARTS;
      UNROLL for (int step = first; step < end; step += 2) {
        UNROLL for (int row = 0; row < ROWS; row += 2) {
          const int8x16_t inputs = vcombine_s8(vld1_s8(x[row].codes + 4 * step),
                                               vld1_s8(x[smaller(row + 1, ROWS - 1)].codes + 4 * step));
          UNROLL for (int i = 0; i < 4; i++) asm volatile(
              ".arch_extension i8mm\n smmla %0.4s, %1.16b, %2.16b" : "+w"(dots[row / 2][i]) : "w"(inputs),
              "w"(Planes::at(group, step + i % 2, i / 2)));
        }
      }
      UNROLL for (int i = 0; i < 2 * ROWS; i++) {
        const int row = i / 2, v = i % 2;
        const auto low = int64x2_t(dots[row / 2][2 * v]), high = int64x2_t(dots[row / 2][2 * v + 1]);
        const Ints dot = Ints(row % 2 ? vzip2q_s64(low, high) : vzip1q_s64(low, high)) + x[row].starts[part];
        Planes::add_dot(sums[row][v], dot, group, part, v, x[row]);
        settle(sums[row][v]);
      }
    }
  }
};

template <Format FORMAT>
using I8mmFormat = ExpandingFormat<FORMAT, I8mmTiles>;

}  // namespace tailrace::TAILRACE_ISA
