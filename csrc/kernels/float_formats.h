// Weight formats that hold floats. A format says how a panel is laid out, and how one group of it
// is multiplied into a tile's sums; kernels/matmul.h does the rest.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace tailrace::TAILRACE_ISA {

constexpr int PANEL = 2 * LANES;

// Asks for `step` more bytes of the weights ahead for each cache line that is used.
struct Prefetcher {
  const uint8_t* next;
  ptrdiff_t step;

  template <int BYTES_USED>
  ALWAYS_INLINE void advance() {
    static_assert(BYTES_USED % 64 == 0);
    UNROLL for (int line = 0; line < BYTES_USED / 64; line++) {
      __builtin_prefetch(next, 0, 3);
      next += step;
    }
  }
};

template <int ROWS>
ALWAYS_INLINE void accumulate_input(Floats low, Floats high, const float* x, Floats (&sums)[ROWS][2]) {
  UNROLL for (int row = 0; row < ROWS; row++) {
    Floats input = splat(x[row * GROUP]);
    sums[row][0] = fma(low, input, sums[row][0]);
    sums[row][1] = fma(high, input, sums[row][1]);
  }
}

// A panel is [input / RUN][channel][input % RUN].
template <class Weight, class Input, int RUN>
struct FloatLayout {
  using Activation = Input;
  static constexpr int TILE_ROWS = ACCUMULATORS / 2;
  static constexpr int GROUP_BYTES = GROUP * PANEL * sizeof(Weight);
  static constexpr int ACTIVATION_BYTES = GROUP * sizeof(Input);
  // Inputs in one turn of the inner loop: a cache line or more, and two at least.
  static constexpr int STEP = PANEL * sizeof(Weight) >= 32 ? 2 : 4;
  static constexpr int STEP_BYTES = STEP * PANEL * sizeof(Weight);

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
        narrow(reinterpret_cast<Input*>(out) + i * LANES, values[i]);
  }
};

template <class Weight>
struct Widened : FloatLayout<Weight, float, 1> {
  using Layout = FloatLayout<Weight, float, 1>;

  template <int ROWS>
  static ALWAYS_INLINE void accumulate(const uint8_t* group, const uint8_t* activations,
                                       Floats (&sums)[ROWS][2], Prefetcher& prefetcher) {
    auto* weights = reinterpret_cast<const Weight*>(group);
    auto* x = reinterpret_cast<const float*>(activations);
    _Pragma("GCC unroll 2") for (int step = 0; step < GROUP; step += Layout::STEP) {
      prefetcher.advance<Layout::STEP_BYTES>();
      UNROLL for (int i = 0; i < Layout::STEP; i++) {
        const Weight* at = weights + (step + i) * PANEL;
        accumulate_input(widen(at), widen(at + LANES), x + step + i, sums);
      }
    }
  }
};

#ifdef TAILRACE_SIMD_BF16

// The activations are rounded to bfloat16 too, for twice the rate.
struct BfloatPairs : FloatLayout<Bfloat, Bfloat, 2> {
  template <int ROWS>
  static ALWAYS_INLINE void accumulate(const uint8_t* group, const uint8_t* activations,
                                       Floats (&sums)[ROWS][2], Prefetcher& prefetcher) {
    _Pragma("GCC unroll 2") for (int pair = 0; pair < GROUP / 2; pair++) {
      prefetcher.advance<STEP_BYTES>();
      Floats low = load(group + pair * STEP_BYTES), high = load(group + pair * STEP_BYTES + sizeof(Floats));
      UNROLL for (int row = 0; row < ROWS; row++) {
        Floats inputs = splat(load<float>(activations + row * ACTIVATION_BYTES + pair * sizeof(float)));
        sums[row][0] = dot_pairs(low, inputs, sums[row][0]);
        sums[row][1] = dot_pairs(high, inputs, sums[row][1]);
      }
    }
  }
};

#else

// A lane holds two inputs' weights: a shift widens the first, and a mask the second.
struct BfloatPairs : FloatLayout<Bfloat, float, 2> {
  template <int ROWS>
  static ALWAYS_INLINE void accumulate(const uint8_t* group, const uint8_t* activations,
                                       Floats (&sums)[ROWS][2], Prefetcher& prefetcher) {
    auto* x = reinterpret_cast<const float*>(activations);
    _Pragma("GCC unroll 2") for (int step = 0; step < GROUP; step += STEP) {
      prefetcher.advance<STEP_BYTES>();
      UNROLL for (int pair = 0; pair < STEP; pair += 2) {
        const uint8_t* low = group + (step + pair) * PANEL * sizeof(Bfloat);
        const uint8_t* high = low + sizeof(Words);
        accumulate_input(Floats(load<Words>(low) << 16), Floats(load<Words>(high) << 16), x + step + pair,
                         sums);
        // Loading the pairs again is cheaper than the spills that keeping them would cause.
        asm("" : "+r"(low));
        high = low + sizeof(Words);
        accumulate_input(Floats(load<Words>(low) & 0xffff0000u), Floats(load<Words>(high) & 0xffff0000u),
                         x + step + pair + 1, sums);
      }
    }
  }
};

#endif

}  // namespace tailrace::TAILRACE_ISA
