// Weights of three to six bits on AVX2, with their scales applied in integers. See kernels/tile.h.
//
// A block is the 16 or 32 inputs that share a weight scale, and a span is two blocks. Each 16-bit half of a
// lane sums one block of a span. The instruction that joins the halves also multiplies each by an integer:
// the weights' step times the activations' multiplier. So only a whole run's sum becomes a float.
#pragma once

#include "kernels/byte_format.h"

namespace tailrace::TAILRACE_ISA {

// K-quants have steps of six bits with blocks of 32, and of up to eight with blocks of 16. Other formats have
// a float scale for each block. That becomes a step of 15 bits, and its product with a multiplier is divided
// by 2^15. The result is off by up to 8e-5 of what the run's largest scale and largest multiplier would give.
template <int BLOCK_INPUTS, int CENTRE_CODE, bool OFFSET, bool FLOAT_SCALES>
struct SpanShape {
  static constexpr int BLOCK = BLOCK_INPUTS, SPAN_GROUPS = 2 * BLOCK / GROUP,
                       SPANS = SCALED_RUN / SPAN_GROUPS;
  static constexpr int CENTRE = CENTRE_CODE;  // A half starts at minus this, times its block's inputs.
  static constexpr bool HAS_OFFSET = OFFSET, HAS_FLOAT_SCALES = FLOAT_SCALES;
  // With these, the 16-bit sums of all of a run's blocks fit 32 bits.
  static constexpr int LARGEST_FACTOR = (1 << 16) / (2 * SPANS);
  static constexpr int LARGEST_MULTIPLIER = LARGEST_FACTOR / (FLOAT_SCALES ? 1 : BLOCK == GROUP ? 64 : 128);

  // What a run of a panel has beside its codes.
  struct Scales {
    Floats scale[2];
    Ints steps[SPANS][2];
    Floats offsets[OFFSET ? SCALED_RUN : 1][2];
  };
};

// An activation is scale * multiplier * code. The codes lie as the panel's inputs do.
struct SpanActivations {
  int8_t codes[GROUP];
  int32_t multipliers, starts;  // one for each half, in a span's first group
  float scale;                  // in a run's first group
  float total;                  // of this group's rounded activations, for the offset
};

template <class Shape>
struct SpanInputs {
  static constexpr int RUN = SCALED_RUN, ACTIVATION_BYTES = sizeof(SpanActivations);

  // Successive groups of a row go `stride` bytes apart.
  static ALWAYS_INLINE void pack_run(float* values, int groups, uint8_t* out, size_t stride) {
    if (groups < RUN) memset(values + groups * GROUP, 0, (RUN - groups) * GROUP * sizeof(float));
    auto group_at = [&](int index)
                        INLINED { return reinterpret_cast<SpanActivations*>(out + index * stride); };
    Floats least[SETS];
    UNROLL for (int set = 0; set < SETS; set++) least[set] = least_scales(values + set * LANES * BLOCK);
    const float top = fold(larger_magnitude(least[0], least[SETS - 1]), larger_magnitude);
    for (int set = 0, group = 0; set < SETS; set++, values += LANES * BLOCK) {
      const auto [scale, multipliers, inverses] =
          with_multipliers(least[set], top, Shape::LARGEST_MULTIPLIER);
      group_at(0)->scale = scale;
      if (!(scale < INF)) memset(values, 0, LANES * BLOCK * sizeof(float));  // NaN has no code.
      Ints sums[LANES] = {};
      const int first = group;
      UNROLL for (int block = 0; block < LANES; block += 2) {
        for (int at = 0; at < BLOCK && group < groups; at += GROUP / 2, group++) {
          Ints codes[GROUP_VECTORS];
          UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
            const int own = block + v / 2;
            const Floats vector = load(values + own * BLOCK + at + v % 2 * LANES);
            codes[v] = to_codes(vector, splat(inverses[own]));
            sums[own] += codes[v];
          }
          interleave(group_at(group)->codes, codes);
        }
      }
      const Ints totals = fold_each(sums, plus);
      const Ints both = in_halves(multipliers, 1), starts = in_halves(totals * -Shape::CENTRE, 1);
      const Floats scaled = to_floats(totals * multipliers) * scale;
      for (int block = 0; block < LANES && first + block * BLOCK / GROUP < groups; block += GROUP / BLOCK) {
        SpanActivations& packed = *group_at(first + block * BLOCK / GROUP);
        packed.multipliers = both[block];
        if (Shape::CENTRE) packed.starts = starts[block];
        if (Shape::HAS_OFFSET) packed.total = scaled[block];
      }
    }
  }

 private:
  // A set is as many blocks as a vector has lanes.
  static constexpr int BLOCK = Shape::BLOCK, SETS = RUN * GROUP / BLOCK / LANES;
  static constexpr int LARGEST_WEIGHT = Shape::CENTRE ? Shape::CENTRE : 15;

  // For each block of a set, the scale below which its codes would pass a limit.
  static ALWAYS_INLINE Floats least_scales(const float* values) {
    Floats tops[LANES], sums[LANES];
    UNROLL for (int i = 0; i < LANES * BLOCK; i += LANES) {
      const Floats sizes = magnitude(load(values + i));
      tops[i / BLOCK] = i % BLOCK ? larger_magnitude(tops[i / BLOCK], sizes) : sizes;
      sums[i / BLOCK] = i % BLOCK ? sums[i / BLOCK] + sizes : sizes;
    }
    const Floats by_top = fold_each(tops, larger_magnitude) * (1.f / 127);
    if (BLOCK * 127 * LARGEST_WEIGHT <= INT16_MAX) return by_top;
    // Few blocks are so dense that this limit is the one that holds.
    return larger_magnitude(by_top, fold_each(sums, plus) * (1 / largest_sum(LARGEST_WEIGHT, BLOCK)));
  }

  // `codes` has 16 of each block, which then take turns by twos.
  static ALWAYS_INLINE void interleave(int8_t* to, const Ints (&codes)[GROUP_VECTORS]) {
    int8_t bytes[GROUP];
    narrow_group(bytes, codes);
    const Shorts twos = load<Shorts>(bytes);
    Shorts mixed;
    UNROLL for (int i = 0; i < 2 * LANES; i++) mixed[i] = twos[i / 2 + i % 2 * LANES];
    memcpy(to, &mixed, sizeof mixed);
  }
};

// `Panel` gives a run's `scales_of`, and each group's `codes_of`.
template <class Shape, class Panel>
struct SpanTiles : Panel {
  static constexpr int TILE_ROWS = BYTE_TILE_ROWS, RUN = SCALED_RUN;
  static constexpr int ACTIVATION_BYTES = sizeof(SpanActivations);

  template <int ROWS>
  static NEVER_INLINE void multiply(const Tile& tile) {
    // So many panels share each broadcast of the inputs, and then the next take their turn.
    constexpr int SIDE = smaller(Panel::MOST_PANELS, ROWS == 1 ? 4 : ROWS == 2 ? 2 : 1);
    auto [weights, stride, streams, groups, packed_x, prefetcher, sums] = tile;
    const int panels = Panel::MOST_PANELS > 1 ? streams : 1,
              turns_end = SIDE < Panel::MOST_PANELS ? panels : 1;
    size_t starts[Panel::MOST_PANELS];
    tile.find_panels(starts);
    auto* x = reinterpret_cast<const SpanActivations*>(packed_x);
    for (int first = 0; first < groups; first += RUN, weights += RUN * Panel::GROUP_BYTES, x += RUN * ROWS) {
      const int count = smaller(RUN, groups - first);
      Scales room[Panel::MOST_PANELS];
      const Scales* scales = Panel::scales_of(weights, starts, round_up(panels, SIDE), room);
      Ints joined[Panel::MOST_PANELS * ROWS][2], zero{};
      settle(zero);  // or the compiler calls memset
      UNROLL for (auto& both : joined) both[0] = both[1] = zero;
      _Pragma("GCC unroll 1") for (size_t group = 0; group < size_t(count); group += Shape::SPAN_GROUPS) {
        _Pragma("GCC unroll 1") for (int panel = 0; panel < turns_end; panel += SIDE) {
          const uint8_t* codes[SIDE];
          UNROLL for (int i = 0; i < SIDE; i++) codes[i] =
              weights + starts[panel + i] + Panel::codes_at(group);
          add_span<ROWS>(codes, x + group * ROWS, scales + panel, group / Shape::SPAN_GROUPS,
                         joined + panel * ROWS, prefetcher);
        }
      }
      _Pragma("GCC unroll 1") for (int panel = 0; panel < panels; panel++)
          add_run<ROWS>(joined + panel * ROWS, scales[panel], count, x, sums + panel * ROWS);
    }
  }

 private:
  using Scales = typename Shape::Scales;

  template <int ROWS, int SIDE>
  static ALWAYS_INLINE void add_span(const uint8_t* (&codes)[SIDE], const SpanActivations* x,
                                     const Scales* scales, size_t span, Ints (*joined)[2],
                                     Prefetcher& prefetcher) {
    Ints dots[SIDE * ROWS][2];
    UNROLL for (int i = 0; i < SIDE * ROWS; i++) dots[i][0] = dots[i][1] = Ints{} + x[i % ROWS].starts;
    UNROLL for (int index = 0; index < Shape::SPAN_GROUPS * STEPS; index++) {
      const int group = index / STEPS, step = index % STEPS;
      UNROLL for (int panel = 0; panel < SIDE; panel++) {
        forget(codes[panel]);
        const uint8_t* at = codes[panel] + group * Panel::CODE_BYTES;
        Panel::fetch(at, step, prefetcher);
        const Words own[] = {Panel::codes_of(at, step, 0), Panel::codes_of(at, step, 1)};
        UNROLL for (int row = 0; row < ROWS; row++) {
          const Ints inputs = Ints{} + load<int32_t>(x[group * ROWS + row].codes + 4 * step);
          UNROLL for (int v = 0; v < 2; v++) {
            Ints& dot = dots[panel * ROWS + row][v];
            index || Shape::CENTRE ? add_byte_products(dot, own[v], inputs)
                                   : settle(dot = byte_products(own[v], inputs));
          }
        }
      }
    }
    forget(joined);  // They stay in memory, since the dots take the registers.
    UNROLL for (int i = 0; i < SIDE * ROWS; i++) {
      const Shorts multipliers = Shorts(Ints{} + x[i % ROWS].multipliers);
      UNROLL for (int v = 0; v < 2; v++) {
        const Shorts steps = Shorts(scales[i / ROWS].steps[span][v]);
        const Shorts factors =
            Shape::HAS_FLOAT_SCALES ? multiply_fractions(steps, multipliers) : steps * multipliers;
        Ints total = joined[i][v] + byte_sums(dots[i][v], Ints(factors));
        settle(total);
        joined[i][v] = total;
      }
    }
  }

  template <int ROWS>
  static ALWAYS_INLINE void add_run(Ints (*joined)[2], const Scales& scales, int groups,
                                    const SpanActivations* x, Floats (*out)[2]) {
    Floats sums[ROWS][2];
    forget(out);
    UNROLL for (int i = 0; i < 2 * ROWS; i++) {
      const int row = i / 2, v = i % 2;
      settle(sums[row][v] = fma(to_floats(joined[row][v]), scales.scale[v] * x[row].scale, out[row][v]));
    }
    _Pragma("GCC unroll 1") for (int pair = 0; Shape::HAS_OFFSET && pair < groups; pair += 2) {
      UNROLL for (int i = 0; i < 2; i++, x += ROWS) {
        const Floats low = scales.offsets[pair + i][0], high = scales.offsets[pair + i][1];
        UNROLL for (int row = 0; row < ROWS; row++) {
          add_product(sums[row][0], low, splat(x[row].total));
          add_product(sums[row][1], high, splat(x[row].total));
        }
      }
    }
    UNROLL for (int i = 0; i < 2 * ROWS; i++) out[i / 2][i % 2] = sums[i / 2][i % 2];
  }
};

// A run is its Scales, and then [group][step][vector] of codes with a byte each.
template <class Shape>
struct ExpandedSpans {
  using Scales = typename Shape::Scales;
  static constexpr int CODE_BYTES = 2 * STEPS * sizeof(Words);
  static constexpr int GROUP_BYTES = CODE_BYTES + sizeof(Scales) / SCALED_RUN;
  // Between them, two tiles fetch the packed weights.
  static constexpr int PREFETCHES = Shape::BLOCK == GROUP ? 3 : 4;
  static constexpr int MOST_PANELS = 1, LEAST_ROWS = BYTE_TILE_ROWS / 2;

  static ALWAYS_INLINE size_t codes_at(size_t group) { return sizeof(Scales) + group * CODE_BYTES; }

  static ALWAYS_INLINE Words codes_of(const uint8_t* group, int step, int vector) {
    return load<Words>(group + (2 * step + vector) * sizeof(Words));
  }

  static ALWAYS_INLINE void fetch(const uint8_t*, int step, Prefetcher& prefetcher) {
    prefetcher.spread(PREFETCHES, step, STEPS);
  }

  static ALWAYS_INLINE const Scales* scales_of(const uint8_t* run, const size_t*, int, Scales*) {
    return reinterpret_cast<const Scales*>(run);
  }
};

template <Format FORMAT>
using ShapeOf = SpanShape<GROUP / coding_of(FORMAT).parts, ByteFormat<FORMAT>::CENTRE,
                          coding_of(FORMAT).has_offset, coding_of(FORMAT).run == 1>;

template <Format FORMAT>
struct PackedSpans : IntegerPanel<FORMAT, ShapeOf<FORMAT>::BLOCK> {
  using Shape = ShapeOf<FORMAT>;
  using Scales = typename Shape::Scales;
  using Panel = IntegerPanel<FORMAT, Shape::BLOCK>;
  static constexpr int MOST_PANELS = MAX_STREAMS, PREFETCHES = ceil_div(Panel::GROUP_BYTES, 64);
  static constexpr int CODES_AT = SCALED_RUN * (Panel::GROUP_BYTES - Panel::CODE_BYTES);
  static constexpr int AHEAD = PREFETCH_BYTES / MAX_STREAMS;

  static ALWAYS_INLINE size_t codes_at(size_t group) { return CODES_AT + group * Panel::CODE_BYTES; }

  // A short last run has room for all of its scales, and those that it lacks are 0.
  static size_t bytes_of(int groups) {
    return size_t(ceil_div(groups, SCALED_RUN)) * CODES_AT + size_t(groups) * Panel::CODE_BYTES;
  }

  static void pack_weights(const uint8_t* rows, size_t stride, int groups, int vector, uint8_t* panel) {
    if (!vector)
      memset(panel + bytes_of((groups - 1) / SCALED_RUN * SCALED_RUN), Panel::HAS_EXPONENTS ? -127 : 0,
             CODES_AT);
    Panel::pack_weights(rows, stride, groups, vector, panel);
  }

  // Memory delivers most when requests come one at a time, and go round the streams.
  static ALWAYS_INLINE void fetch(const uint8_t* group, int step, Prefetcher&) {
    const int line = step * Panel::BITS / STEPS;
    if (!step || line > (step - 1) * Panel::BITS / STEPS) prefetch(group + AHEAD + 64 * line);
  }

  static NEVER_INLINE const Scales* scales_of(const uint8_t* run, const size_t* starts, int panels,
                                              Scales* out) {
    _Pragma("GCC unroll 1") for (int panel = 0; panel < panels; panel++) {
      UNROLL for (int at = 0; at < CODES_AT; at += 64) prefetch(run + starts[panel] + AHEAD + at);
      read_scales(run + starts[panel], out + panel);
    }
    return out;
  }

  static ALWAYS_INLINE void read_scales(const uint8_t* __restrict run, Scales* __restrict out) {
    constexpr int PARTS = Panel::PARTS, BLOCKS = 2 * Shape::SPANS;
    UNROLL for (int v = 0; v < 2; v++) {
      Floats scales[BLOCKS], top = splat(0x1p-40f);  // The floor is below every scale that is not 0.
      Ints steps[BLOCKS];
      UNROLL for (int block = 0; block < BLOCKS; block++) {
        const Place place = Panel::place_of(block / PARTS);
        steps[block] = widen_bytes(Panel::steps_of(run, place, block % PARTS, v));
        scales[block] = Panel::HAS_EXPONENTS ? Floats((steps[block] + 127) << 23)
                                             : Panel::scale_of(run, place, block % PARTS, v);
        top = larger_magnitude(top, Panel::HAS_EXPONENTS ? scales[block] : magnitude(scales[block]));
        if (Shape::HAS_OFFSET)
          out->offsets[block][v] = ByteFormat<FORMAT>::offset_of(run, place, scales[block], v);
      }
      if (Shape::HAS_FLOAT_SCALES) {
        const Floats inverse = float(INT16_MAX) / top;
        UNROLL for (int block = 0; block < BLOCKS; block++) steps[block] =
            Ints(fma(scales[block], inverse, splat(ROUNDER)));
        out->scale[v] = top * (32768.f / INT16_MAX);
      } else {
        out->scale[v] = widen(reinterpret_cast<const Half*>(run) + v * LANES);
      }
      UNROLL for (int span = 0; span < Shape::SPANS; span++) out->steps[span][v] =
          join_halves(steps[2 * span], steps[2 * span + 1]);
    }
  }
};

template <Format FORMAT>
struct IntegerScalesFormat : SpanTiles<ShapeOf<FORMAT>, PackedSpans<FORMAT>> {
  using Shape = ShapeOf<FORMAT>;
  using Packed = PackedSpans<FORMAT>;
  using Inputs = SpanInputs<Shape>;
  using WithExactScales = std::conditional_t<Shape::HAS_FLOAT_SCALES, ByteFormat<FORMAT>, void>;
  using Expanded = SpanTiles<Shape, ExpandedSpans<Shape>>;
  static constexpr int EXPANDS_FROM_ROWS = BYTE_TILE_ROWS + 1;

  static constexpr int streams(int) { return MAX_STREAMS; }

  static NEVER_INLINE void expand(const uint8_t* __restrict run, uint8_t* __restrict out, int groups) {
    groups = smaller(groups, SCALED_RUN);
    Packed::read_scales(run, reinterpret_cast<typename Shape::Scales*>(out));
    auto* next = reinterpret_cast<Words*>(out + Expanded::codes_at(0));
    _Pragma("GCC unroll 1") for (int group = 0; group < groups; group++) {
      UNROLL for (int i = 0; i < 2 * STEPS; i++)* next++ =
          Packed::codes_of(run + Packed::codes_at(group), i / 2, i % 2);
    }
  }
};

// NVFP4's scales differ too much for a run's steps to hold them.
template <Format FORMAT>
using Avx2Format = std::conditional_t<IntegerPanel<FORMAT>::FILLS_BYTES || FORMAT == Format::nvfp4,
                                      PlainFormat<FORMAT>, IntegerScalesFormat<FORMAT>>;

}  // namespace tailrace::TAILRACE_ISA
