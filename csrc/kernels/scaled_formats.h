// FP8, and the scale for each channel that FP8 and NVFP4 have. See kernels/tile.h.
#pragma once

#include <type_traits>

#include "kernels/float_formats.h"

namespace tailrace::TAILRACE_ISA {

// What FP8 in blocks expands into, one panel at a time.
struct BlockFloats : FloatFormat<BlockFloats, float, 1, FP8_BLOCK / GROUP> {
  static constexpr int LEAST_ROWS = 2;

  template <int ROWS>
  static void multiply(const Tile& tile) {
    FloatFormat::multiply<ROWS, 1>(tile);
  }

  static ALWAYS_INLINE Floats weights_of(const uint8_t* step, int turn, int vector) {
    return SingleFloats::weights_of(step, turn, vector);
  }
};

// With BLOCK_GROUPS, so many groups share a scale for each channel, which lies in front of them.
template <int BLOCK_GROUPS>
struct Fp8Floats : FloatFormat<Fp8Floats<BLOCK_GROUPS>, E4m3, 2, BLOCK_GROUPS> {
  using Base = FloatFormat<Fp8Floats, E4m3, 2, BLOCK_GROUPS>;
  using Inputs = SingleFloats;
  using Expanded = std::conditional_t<BLOCK_GROUPS != 0, BlockFloats, SingleFloats>;
  static constexpr int EXPANDS_FROM_ROWS = 3, RUN = BLOCK_GROUPS ? BLOCK_GROUPS : 1;
  static constexpr int SCALE_BYTES = BLOCK_GROUPS ? sizeof(float) : 0, ROW_BYTES = SCALE_BYTES + RUN * GROUP;

  static constexpr int streams(int rows) { return rows < EXPANDS_FROM_ROWS ? Base::streams(rows) : 1; }

  static ALWAYS_INLINE Floats weights_of(const uint8_t* step, int turn, int vector) {
    return widen_e4m3(step + turn / 2 * 2 * PANEL, turn % 2, vector);
  }

  static NEVER_INLINE void expand(const uint8_t* __restrict run, uint8_t* __restrict out) {
    memcpy(out, run, SCALE_BYTES * PANEL);
    run += SCALE_BYTES * PANEL, out += SCALE_BYTES * PANEL;
    _Pragma("GCC unroll 2") for (int input = 0; input < RUN * GROUP; input += 2) {
      UNROLL for (int i = 0; i < 4; i++) reinterpret_cast<Floats*>(out)[2 * input + i] =
          weights_of(run + input * PANEL, i / 2, i % 2);
    }
  }

  static void pack_weights(const uint8_t* rows, size_t stride, int groups, int vector, uint8_t* panel) {
    for (int run = 0; run < groups / RUN; run++, rows += ROW_BYTES, panel += ROW_BYTES * PANEL) {
      for (int lane = 0; BLOCK_GROUPS && lane < LANES; lane++)
        reinterpret_cast<float*>(panel)[vector * LANES + lane] =
            load<float>(rows + lane * stride) / E4M3_UNIT;
      Base::pack_weights(rows + SCALE_BYTES, stride, RUN, vector, panel + SCALE_BYTES * PANEL);
    }
  }

  static void unpack_channel(const uint8_t* panel, int channel, int inputs, float* out) {
    for (int first = 0; first < inputs; first += RUN * GROUP, panel += ROW_BYTES * PANEL) {
      int count = smaller(RUN * GROUP, inputs - first);
      Base::unpack_channel(panel + SCALE_BYTES * PANEL, channel, count, out + first);
      float scale = E4M3_UNIT * (BLOCK_GROUPS ? reinterpret_cast<const float*>(panel)[channel] : 1);
      for (int i = first; i < first + count; i++) out[i] *= scale;
    }
  }
};

// `F` with a scale for each channel, which follows a panel's groups and multiplies the finished sums. In an
// unpacked row it follows groups of UNPACKED_BYTES. F's own weights are too small by GAIN.
template <class F, int UNPACKED_BYTES, int GAIN>
struct ChannelScaled : F {
  static constexpr int TRAILER_BYTES = PANEL * sizeof(float);

  static void pack_weights(const uint8_t* rows, size_t stride, int groups, int vector, uint8_t* panel) {
    F::pack_weights(rows, stride, groups, vector, panel);
    auto* scales = reinterpret_cast<float*>(panel + size_t(groups) * F::GROUP_BYTES) + vector * LANES;
    for (int lane = 0; lane < LANES; lane++)
      scales[lane] = load<float>(rows + lane * stride + size_t(groups) * UNPACKED_BYTES) * GAIN;
  }

  static void unpack_channel(const uint8_t* panel, int channel, int inputs, float* out) {
    F::unpack_channel(panel, channel, inputs, out);
    float scale =
        reinterpret_cast<const float*>(panel + size_t(ceil_div(inputs, GROUP)) * F::GROUP_BYTES)[channel];
    for (int i = 0; i < inputs; i++) out[i] *= scale;
  }
};

}  // namespace tailrace::TAILRACE_ISA
