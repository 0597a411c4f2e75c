// Weight formats that hold floats. See kernels/tile.h.
#pragma once

#include "kernels/tile.h"

namespace tailrace::TAILRACE_ISA {

// A panel is [input / RUN][channel][input % RUN]. `Self` gives one turn's `weights_of(run, turn)`,
// which meets one input. With BLOCK_GROUPS, a float for each channel comes before
// each so many groups, and scales their sum.
template <class Self, class Weight, int RUN, int BLOCK_GROUPS = 0>
struct FloatFormat {
  using Inputs = Self;
  static constexpr int TILE_ROWS = ACCUMULATORS / 2;
  static constexpr int GROUP_BYTES =
      PANEL * (GROUP * sizeof(Weight) + (BLOCK_GROUPS ? sizeof(float) / BLOCK_GROUPS : 0));
  static constexpr int ACTIVATION_BYTES = GROUP * sizeof(float);
  static constexpr int PREFETCHES = GROUP_BYTES / 64;

  static constexpr int streams(int rows) { return rows > 4 ? 1 : smaller(MAX_STREAMS, TILE_ROWS / rows); }

  static void pack_weights(const uint8_t* rows, size_t stride, int groups, int vector, uint8_t* panel) {
    constexpr int RUN_BYTES = RUN * sizeof(Weight);
    for (size_t run = 0; run < size_t(groups) * GROUP / RUN; run++) {
      uint8_t* to = panel + (run * PANEL + vector * LANES) * RUN_BYTES;
      UNROLL for (int lane = 0; lane < LANES; lane++)
          memcpy(to + lane * RUN_BYTES, rows + lane * stride + run * RUN_BYTES, RUN_BYTES);
    }
  }

  static void unpack_channel(const uint8_t* panel, int channel, int inputs, float* out) {
    auto* weights = reinterpret_cast<const Weight*>(panel);
    for (int i = 0; i < inputs; i++) out[i] = to_float(weights[(i / RUN * PANEL + channel) * RUN + i % RUN]);
  }

  static ALWAYS_INLINE void pack_group(const Floats (&values)[GROUP / LANES], uint8_t* out) {
    UNROLL for (int i = 0; i < GROUP / LANES; i++)
        store(reinterpret_cast<float*>(out) + i * LANES, values[i]);
  }

  template <int ROWS, int PANELS = streams(ROWS)>
  static NEVER_INLINE void multiply(const Tile& tile) {
    if constexpr (PANELS > 1)
      if (tile.panels < PANELS) return multiply<ROWS, PANELS - 1>(tile);
    constexpr int STEP_TURNS = 4;
    constexpr int STEP_BYTES = STEP_TURNS * PANEL * sizeof(Weight);
    auto [weights, stride, panels, groups, x, prefetcher, out] = tile;
    Floats sums[PANELS * ROWS][2];
    UNROLL for (int i = 0; i < 2 * PANELS * ROWS; i++) sums[i / 2][i % 2] =
        BLOCK_GROUPS ? Floats{} : out[i / 2][i % 2];

    const uint8_t* scales = nullptr;
    for (int group = 0; group < groups; group++, x += (ROWS - 1) * ACTIVATION_BYTES) {
      if constexpr (BLOCK_GROUPS > 0)
        if (group % BLOCK_GROUPS == 0) scales = weights, weights += PANEL * sizeof(float);
      _Pragma("GCC unroll 1") for (int step = 0; step < GROUP / STEP_TURNS; step++) {
        prefetcher.request(STEP_BYTES / 64, PANELS, stride);
        UNROLL for (int turn = 0; turn < STEP_TURNS; turn++, x += sizeof(float)) {
          UNROLL for (int panel = 0; panel < PANELS; panel++) {
            Floats low = Self::weights_of(weights + panel * stride, turn, 0);
            Floats high = Self::weights_of(weights + panel * stride, turn, 1);
            UNROLL for (int row = 0; row < ROWS; row++) {
              Floats inputs = splat(load<float>(x + row * ACTIVATION_BYTES));
              add_product(sums[panel * ROWS + row][0], low, inputs);
              add_product(sums[panel * ROWS + row][1], high, inputs);
            }
          }
        }
        weights += STEP_BYTES;
      }
      if constexpr (BLOCK_GROUPS > 0) {
        if ((group + 1) % BLOCK_GROUPS) continue;
        UNROLL for (int i = 0; i < 2 * PANELS * ROWS; i++) {
          Floats &sum = sums[i / 2][i % 2], &total = out[i / 2][i % 2];
          total = fma(sum, load(scales + i / 2 / ROWS * stride + i % 2 * sizeof(Floats)), total);
          sum = Floats{};
        }
      }
    }
    if (BLOCK_GROUPS) return;
    UNROLL for (int i = 0; i < PANELS * ROWS; i++) out[i][0] = sums[i][0], out[i][1] = sums[i][1];
  }
};

struct SingleFloats : FloatFormat<SingleFloats, float, 1> {
  static ALWAYS_INLINE Floats weights_of(const uint8_t* step, int turn, int vector) {
    return load(step + (2 * turn + vector) * sizeof(Floats));
  }
};

struct HalfFloats : FloatFormat<HalfFloats, Half, 1> {
  using Inputs = SingleFloats;
  using Expanded = SingleFloats;
  static constexpr int EXPANDS_FROM_ROWS = 3 * TILE_ROWS, RUN = 1;

  static ALWAYS_INLINE Floats weights_of(const uint8_t* step, int turn, int vector) {
    return widen(reinterpret_cast<const Half*>(step) + (2 * turn + vector) * LANES);
  }

  static ALWAYS_INLINE void expand(const uint8_t* group, uint8_t* out) {
    UNROLL for (int i = 0; i < 2 * GROUP; i++)
        store(reinterpret_cast<float*>(out) + i * LANES, weights_of(group, 0, i));
  }
};

struct Bfloats : FloatFormat<Bfloats, Bfloat, 2> {
  using Inputs = SingleFloats;

  static ALWAYS_INLINE Floats weights_of(const uint8_t* step, int turn, int vector) {
    const uint8_t* pairs = step + (turn / 2 * 2 + vector) * sizeof(Words);
    return turn % 2 ? widen_second(pairs) : Floats(load<Words>(pairs) << 16);
  }
};

}  // namespace tailrace::TAILRACE_ISA
