// Full-byte weights times activations in 16 bits, for instruction sets whose byte products would
// overflow. See kernels/tile.h.
//
// A step's weights (w0, w1, w2, w3) become the pairs W = (w0, w2) and V = (w1, w3), and its inputs A
// and B likewise. Few rows take W.A + V.B. Many rows use Winograd's identity,
//   W.A + V.B = (W + B).(V + A) - W.V - A.B,
// whose last two terms are shared, to halve the multiplications. In integers both are exact.
#pragma once

#include "kernels/integer_panels.h"

namespace tailrace::TAILRACE_ISA {

struct WordArithmetic {
  struct Activations {
    int16_t codes[GROUP];  // each four as (0, 2, 1, 3)
    float scale;
    int32_t start;  // minus the sum of A.B, modulo 2^32
  };

  static constexpr int TILE_ROWS = LANES == 16 ? 8 : 4;
  static constexpr int ACTIVATION_BYTES = sizeof(Activations);
  static constexpr int LARGEST_CODE = 32767 - 128;  // so that adding a weight cannot overflow

  static ALWAYS_INLINE void pack_group(const Floats (&values)[GROUP / LANES], uint8_t* out) {
    auto& packed = *reinterpret_cast<Activations*>(out);
    Rounded rounded = round_group(values, LARGEST_CODE);
    Words products{};
    UNROLL for (int i = 0; i < GROUP / LANES; i++) {
      Ints codes = rounded.codes[i], reordered;
      UNROLL for (int lane = 0; lane < LANES; lane++) reordered[lane] =
          codes[(lane & ~3) | lane % 2 * 2 | lane / 2 % 2];
      narrow(packed.codes + i * LANES, reordered);
      products += Words(codes * swap_lanes(codes, 1));
    }
    // Odd lanes repeat the even ones.
    UNROLL for (int bit = 2; bit < LANES; bit *= 2) products += swap_lanes(products, bit);
    packed.scale = rounded.scale;
    packed.start = -products[0];
  }

  static ALWAYS_INLINE Shorts inputs_of(const Activations& x, int step, int pair) {
    return Shorts(Ints{} + load<int32_t>(x.codes + 4 * step + 2 * pair));
  }

  static ALWAYS_INLINE Shorts pair_of(Words bytes, int pair) {
    return Shorts(pair ? bytes : bytes << 8) >> 8;
  }

  static ALWAYS_INLINE void add_scaled(Floats& sum, Ints dot, Floats scale, const Activations& x) {
    sum = fma(to_floats(dot), scale * x.scale, sum);
  }
};

struct WinogradWords : WordArithmetic {
  struct Group {
    Shorts pairs[STEPS][2][2];  // [step][vector][W, V]
    Words starts[2];            // minus the sum of W.V
    Floats scales[2];
  };

  static constexpr int GROUP_BYTES = sizeof(Group);
  static constexpr int PREFETCHES = 4;

  template <int ROWS>
  static NEVER_INLINE void multiply(const Tile& tile) {
    auto* group = reinterpret_cast<const Group*>(tile.weights);
    auto* x = reinterpret_cast<const Activations*>(tile.x);
    Prefetcher prefetcher = tile.prefetcher;
    Floats(*sums)[2] = tile.sums;
    for (const Group* end = group + tile.groups; group < end; group++, x += ROWS) {
      prefetcher.request(PREFETCHES, 1, 0);
      Ints dots[ROWS][2];
      UNROLL for (int row = 0; row < ROWS; row++) {
        UNROLL for (int v = 0; v < 2; v++) dots[row][v] = Ints(group->starts[v] + uint32_t(x[row].start));
      }
      UNROLL for (int step = 0; step < STEPS; step++) {
        Shorts pairs[2][2];
        UNROLL for (int i = 0; i < 4; i++) settle(pairs[i / 2][i % 2] = group->pairs[step][i / 2][i % 2]);
        UNROLL for (int row = 0; row < ROWS; row++) {
          Shorts a = inputs_of(x[row], step, 0), b = inputs_of(x[row], step, 1);
          UNROLL for (int v = 0; v < 2; v++)
              add_word_products(dots[row][v], pairs[v][0] + b, pairs[v][1] + a);
        }
      }
      UNROLL for (int row = 0; row < ROWS; row++) {
        UNROLL for (int v = 0; v < 2; v++) add_scaled(sums[row][v], dots[row][v], group->scales[v], x[row]);
      }
    }
  }
};

template <Format FORMAT>
struct WordFormat : IntegerPanel<FORMAT>, WordArithmetic {
  using Panel = IntegerPanel<FORMAT>;
  using Expanded = WinogradWords;
  static constexpr int EXPANDS_FROM_ROWS = 3 * TILE_ROWS;
  static constexpr int PREFETCHES = ceil_div(Panel::GROUP_BYTES, 64);

  static constexpr int streams(int) { return MAX_STREAMS; }

  static ALWAYS_INLINE void expand(const uint8_t* group, uint8_t* out) {
    auto& expanded = *reinterpret_cast<Expanded::Group*>(out);
    UNROLL for (int v = 0; v < 2; v++) {
      Ints products{};
      UNROLL for (int step = 0; step < STEPS; step++) {
        Words bytes = Panel::codes_of(group, step, v);
        add_word_products(products, expanded.pairs[step][v][0] = pair_of(bytes, 0),
                          expanded.pairs[step][v][1] = pair_of(bytes, 1));
      }
      expanded.starts[v] = Words(-products);
      expanded.scales[v] = Panel::scale_of(group, Panel::place_of(0), 0, v);
    }
  }

  template <int ROWS>
  static NEVER_INLINE void multiply(const Tile& tile) {
    for_each_group<Activations, ROWS, PREFETCHES>(
        tile, [](const uint8_t* panel, int index, const Activations* x, Floats(*sums)[2]) INLINED {
          auto place = Panel::place_of(index);
          Ints dots[ROWS][2] = {};
          UNROLL for (int step = 0; step < STEPS; step++) {
            Words low = Panel::codes_of(panel + place.group, step, 0),
                  high = Panel::codes_of(panel + place.group, step, 1);
            UNROLL for (int pair = 0; pair < 2; pair++) {
              UNROLL for (int row = 0; row < ROWS; row++) {
                Shorts inputs = inputs_of(x[row], step, pair);
                add_word_products(dots[row][0], pair_of(low, pair), inputs);
                add_word_products(dots[row][1], pair_of(high, pair), inputs);
              }
            }
          }
          UNROLL for (int v = 0; v < 2; v++) {
            Floats scale = Panel::scale_of(panel, place, 0, v);
            UNROLL for (int row = 0; row < ROWS; row++) add_scaled(sums[row][v], dots[row][v], scale, x[row]);
          }
        });
  }
};

}  // namespace tailrace::TAILRACE_ISA
