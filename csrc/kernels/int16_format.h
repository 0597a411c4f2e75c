// 16-bit weights and their activations as 16-bit integers, with a scale for each run. See kernels/tile.h.
//
// A run's sum is exact, so it cannot depend on its order. A panel holds each run's header, and then its pairs
// of weights as [pair][channel]. The last run may be short, but has an even number of groups.
#pragma once

#include "kernels/int16_rounding.h"
#include "kernels/tile.h"

namespace tailrace::TAILRACE_ISA {

// Only the first group of a run has its scale and its start.
struct Int16Activations {
  int32_t pairs[PAIRS];
  float scale;
  int32_t start;
};

ALWAYS_INLINE void add_run(Floats& sum, Ints dot, Floats scale, const Int16Activations& x) {
  sum = fma(to_floats(dot) * scale, splat(x.scale), sum);
}

// With WINOGRAD, tall tiles multiply as kernels/winograd_tiles.h describes. Sums may wrap on the way.
template <bool WINOGRAD = false>
struct Int16Format {
  static constexpr int RUN = INT16_RUN;
  // With WINOGRAD a weight and an input must fit 16 bits together, and inputs have the larger outliers.
  static constexpr int LARGEST_WEIGHT = WINOGRAD ? 12287 : INT16_MAX,
                       LARGEST_INPUT = WINOGRAD ? 20480 : INT16_MAX;
  // A header has each channel's scale, and with WINOGRAD the start of its sum.
  static constexpr int HEADER_BYTES = (1 + WINOGRAD) * PANEL * sizeof(float);

  using Inputs = Int16Format;
  static constexpr int PIECE_GROUPS = 4 * RUN;
  static constexpr int TILE_ROWS = ACCUMULATORS / 2;
  static constexpr int GROUP_BYTES = PAIRS * PANEL * sizeof(int32_t);
  static constexpr int ACTIVATION_BYTES = sizeof(Int16Activations), PREFETCHES = GROUP_BYTES / 64;

  // AVX2's registers hold the sums of only one panel beside four rows or more, so there panels take turns.
  static constexpr bool takes_turns(int rows) { return LANES == 8 && rows > 3; }

  static constexpr int streams(int rows) {
    return takes_turns(rows) ? MAX_STREAMS : rows > 4 ? 1 : smaller(MAX_STREAMS, TILE_ROWS / rows);
  }

  static size_t bytes_of(int groups) {
    return size_t(groups) * GROUP_BYTES + ceil_div(groups, RUN) * HEADER_BYTES;
  }

  // Gives one channel's codes for a run, and writes its part of the run's header.
  static ALWAYS_INLINE void round_weights(const float* values, int groups, float scale, Int16Activations* run,
                                          int channel, uint8_t* header) {
    round_run(values, groups, scale, reinterpret_cast<uint8_t*>(run), sizeof *run);
    reinterpret_cast<float*>(header)[channel] = scale;
    if (WINOGRAD) reinterpret_cast<int32_t*>(header)[PANEL + channel] = run->start;
  }

  // The rows are float32.
  static void pack_weights(const uint8_t* rows, size_t stride, int groups, int vector, uint8_t* panel) {
    for (int first = 0; first < groups; first += RUN, panel += bytes_of(RUN)) {
      const int count = smaller(RUN, groups - first);
      for (int lane = 0, channel = vector * LANES; lane < LANES; lane++, channel++) {
        const float* values = reinterpret_cast<const float*>(rows + lane * stride) + first * GROUP;
        Int16Activations run[RUN];
        round_weights(values, count, int16_scale(values, count * GROUP, LARGEST_WEIGHT), run, channel, panel);
        auto* to = reinterpret_cast<int32_t*>(panel + HEADER_BYTES) + channel;
        for (int group = 0; group < count; group++) {
          UNROLL for (int i = 0; i < PAIRS; i++) to[(group * PAIRS + i) * PANEL] = run[group].pairs[i];
        }
      }
    }
  }

  static void unpack_channel(const uint8_t* panel, int channel, int inputs, float* out) {
    for (int i = 0; i < inputs; i++) {
      const uint8_t* run = panel + i / (RUN * GROUP) * bytes_of(RUN);
      const int pair = i / GROUP % RUN * PAIRS + i % PAIRS;
      const int32_t codes = reinterpret_cast<const int32_t*>(run + HEADER_BYTES)[pair * PANEL + channel];
      out[i] = reinterpret_cast<const float*>(run)[channel] * int16_t(codes >> i % GROUP / PAIRS * 16);
    }
  }

  // Successive groups of a row go `stride` bytes apart.
  static ALWAYS_INLINE void pack_run(const float* values, int groups, uint8_t* out, size_t stride) {
    round_run(values, groups, int16_scale(values, groups * GROUP, LARGEST_INPUT), out, stride);
  }

  template <int ROWS, int PANELS = streams(ROWS)>
  static NEVER_INLINE void multiply(const Tile& tile) {
    if constexpr (PANELS > 1)
      if (tile.panels < PANELS) return multiply<ROWS, PANELS - 1>(tile);
    const uint8_t* weights = tile.weights;
    const size_t stride = tile.panel_stride;
    const int groups = tile.groups;
    Prefetcher prefetcher = tile.prefetcher;
    auto* x = reinterpret_cast<const Int16Activations*>(tile.x);
    for (int first = 0; first < groups; first += RUN, weights += bytes_of(RUN), x += RUN * ROWS) {
      const int count = smaller(RUN, groups - first);
      if constexpr (PANELS > 1 && takes_turns(ROWS)) {
        // Memory still delivers every stream at once: the turns of a run together fetch each panel's next.
        constexpr int REQUESTS = ceil_div(MAX_STREAMS, PANELS);
        Prefetcher ahead{weights + bytes_of(RUN), ceil_div(4 * PAIR_BYTES, REQUESTS * PANELS)};
        auto fetch = [&](int pair) {
          if (pair % 4 == 0) ahead.request(REQUESTS, PANELS, stride);
        };
        fetch(0);  // for the header
        _Pragma("GCC unroll 1") for (int panel = 0; panel < PANELS; panel++)
            multiply_run<ROWS, 1>(weights + panel * stride, 0, count, x, tile.sums + panel * ROWS, fetch);
      } else {
        prefetcher.request(HEADER_BYTES / 64, PANELS, stride);
        multiply_run<ROWS, PANELS>(weights, stride, count, x, tile.sums,
                                   [&](int) { prefetcher.request(2 * PAIR_BYTES / 64, PANELS, stride); });
      }
    }
  }

  // As `multiply`, for one panel that is in the cache, and with so many prefetches for each group.
  template <int ROWS, int REQUESTS>
  static ALWAYS_INLINE void multiply_panel(const Tile& tile) {
    static_assert(REQUESTS % (PAIRS / 2) == 0);
    auto [weights, stride, panels, groups, packed_x, ahead, sums] = tile;
    auto* x = reinterpret_cast<const Int16Activations*>(packed_x);
    Prefetcher prefetcher = ahead;  // Before Clang 16, a lambda cannot capture a structured binding.
    for (int first = 0; first < groups; first += RUN, weights += bytes_of(RUN), x += RUN * ROWS) {
      multiply_run<ROWS, 1>(weights, 0, smaller(RUN, groups - first), x, sums,
                            [&](int) INLINED { prefetcher.request(REQUESTS / (PAIRS / 2), 1, 0); });
    }
  }

 private:
  static constexpr int PAIR_BYTES = PANEL * sizeof(int32_t);

  // One run of panels side by side. It calls `fetch` before every second pair.
  template <int ROWS, int PANELS, class Fetch>
  static ALWAYS_INLINE void multiply_run(const uint8_t* header, size_t stride, int groups,
                                         const Int16Activations* leading, Floats (*out)[2], Fetch fetch) {
    constexpr bool CROSSES = WINOGRAD && streams(ROWS) == 1;
    constexpr int STEP = CROSSES ? 8 : 4;
    const uint8_t* weights = header + HEADER_BYTES;
    Ints sums[PANELS * ROWS][2] = {};
    UNROLL for (int i = 0; CROSSES && i < 2 * ROWS; i++) sums[i / 2][i % 2] =
        Ints(load<Words>(header + (2 + i % 2) * sizeof(Words)) + leading[i / 2].start);
    for (const auto *x = leading, *end = x + groups * ROWS; x < end; x += ROWS) {
      _Pragma("GCC unroll 1") for (size_t pair = 0; pair < PAIRS;
                                   pair += STEP, weights += STEP * PAIR_BYTES) {
        UNROLL for (int i = 0; i < STEP; i += 2) {
          fetch(i);
          const uint8_t* own = weights + i * PAIR_BYTES;
          if (CROSSES && is_crossed(i)) {
            add_crossed<ROWS>(sums, own, x, pair + i);
            continue;
          }
          UNROLL for (int j = 0; j < 2 * PANELS; j++) {
            const int panel = j % PANELS, next = j / PANELS;
            add_plain<ROWS>(sums + panel * ROWS, own + panel * stride + next * PAIR_BYTES, x,
                            pair + i + next);
          }
        }
      }
    }
    forget(out);
    UNROLL for (int i = 0; i < 2 * PANELS * ROWS; i++) {
      const Floats scale = load(header + i / 2 / ROWS * stride + i % 2 * sizeof(Floats));
      add_run(out[i / 2][i % 2], sums[i / 2][i % 2], scale, leading[i / 2 % ROWS]);
    }
  }

  // Some pairs are multiplied plainly, or the adders would be the bottleneck.
  static constexpr bool is_crossed(int pair) { return pair / 2 % 4 != 1; }

  static ALWAYS_INLINE void round_run(const float* values, int groups, float scale, uint8_t* out,
                                      size_t stride) {
    auto& leading = *reinterpret_cast<Int16Activations*>(out);
    const float inverse = inverse_of(leading.scale = scale);
    Ints products{};
    for (int group = 0; group < groups; group++, out += stride) {
      round_to_pairs(values + group * GROUP, GROUP, inverse, reinterpret_cast<Int16Activations*>(out)->pairs);
      static_assert(!WINOGRAD || LANES == PAIRS);
      if (WINOGRAD) add_int16_products(products, load<Ints>(out), swap_lanes(load<Ints>(out), 1));
    }
    leading.start = 0;
    UNROLL for (int pair = 0; WINOGRAD && pair < LANES; pair += 2) leading.start -=
        is_crossed(pair) * products[pair];
  }

  template <int ROWS>
  static ALWAYS_INLINE void add_plain(Ints (*sums)[2], const uint8_t* weights, const Int16Activations* x,
                                      size_t pair) {
    const Ints low = load<Ints>(weights), high = load<Ints>(weights + sizeof(Ints));
    UNROLL for (int row = 0; row < ROWS; row++) {
      const Ints inputs = Ints{} + x[row].pairs[pair];
      add_int16_products(sums[row][0], low, inputs);
      add_int16_products(sums[row][1], high, inputs);
    }
  }

  // For `pair` and the one after it.
  template <int ROWS>
  static ALWAYS_INLINE void add_crossed(Ints (*sums)[2], const uint8_t* weights, const Int16Activations* x,
                                        size_t pair) {
    Shorts w[4];
    UNROLL for (int i = 0; i < 4; i++) w[i] = load<Shorts>(weights + i * sizeof(Shorts));
    UNROLL for (int row = 0; row < ROWS; row++) {
      const auto x0 = Shorts(Ints{} + x[row].pairs[pair]), x1 = Shorts(Ints{} + x[row].pairs[pair + 1]);
      UNROLL for (int v = 0; v < 2; v++)
          add_int16_products(sums[row][v], Ints(x0 + w[2 + v]), Ints(x1 + w[v]));
    }
  }
};

}  // namespace tailrace::TAILRACE_ISA
