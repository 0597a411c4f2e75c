// How a panel of integer weights is laid out, and how its codes and scales come back out.
//
// A group is multiplied in STEPS steps, each on four inputs: one for each byte of a channel's lane.
// It holds [plane][vector] of codes, then the scales or steps of its channels. A plane's bytes each hold one
// or two whole codes, and the bits that are left over make up other codes. A run of groups that share their
// scales has those in front.
#pragma once

#include "kernels/tile.h"

namespace tailrace::TAILRACE_ISA {

constexpr int STEPS = GROUP / 4;
constexpr int SCALED_RUN = 8;  // groups whose scales are applied in integers together
constexpr int BYTE_TILE_ROWS = smaller(6, ACCUMULATORS / 2);
constexpr bool SUMS_IN_HALVES = BYTE_PRODUCT == ByteProduct::unsigned_pairs;
// Codes that fill a byte are signed, unless the dot product wants otherwise.
constexpr int FULL_BYTE_ZERO = BYTE_PRODUCT == ByteProduct::signed_quads ? 0 : 128;

// Offsets into a panel.
struct Place {
  size_t group, scales, steps;
};

struct ByteTable {
  uint8_t bytes[16];
};

constexpr ByteTable byte_table(const int8_t* values, int zero) {
  ByteTable table{};
  for (int i = 0; i < 16; i++) table.bytes[i] = values[i] + zero;
  return table;
}

// Some bits of a code, which lie in each byte of a plane from bit `at` on.
struct Field {
  int plane, at, bits;
};

// A code is up to three fields, from its low bits up. Most are one, which takes a single mask to unpack.
ALWAYS_INLINE Field field_of(int bits, int step, int index) {
  constexpr Field NONE{},
      SPLIT_FIVES[3][3] = {{{0, 5, 3}, {3, 5, 2}}, {{1, 5, 3}, {4, 5, 2}}, {{2, 5, 3}, {3, 7, 1}, {4, 7, 1}}};
  if (bits == 5 && step >= 5) return SPLIT_FIVES[step - 5][index];
  if (bits == 6 && step % 4 == 3) return {step / 4 * 3 + index, 6, 2};
  if (bits == 3 && step >= 6 && index < 2) return index ? Field{2, step, 1} : Field{step - 6, 6, 2};
  if (index) return NONE;
  return bits <= 4 ? Field{step / 2, step % 2 * bits, bits}
                   : Field{bits == 6 ? step - step / 4 : step, 0, bits};
}

// The halves of a lane meet inputs that are HALVES_APART, so that each half can sum a block of that many.
template <Format FORMAT, int HALVES_APART = 2>
struct IntegerPanel {
  static constexpr Coding CODING = coding_of(FORMAT);
  static constexpr int BITS = CODING.bits, RUN = CODING.run, PARTS = CODING.parts;
  static constexpr bool FILLS_BYTES = BITS == 8 || FORMAT == Format::iq4_nl || FORMAT == Format::iq4_xs;
  static constexpr bool HAS_E4M3_SCALES = FORMAT == Format::nvfp4;
  static constexpr bool HAS_TABLE = BITS == 4 && (FILLS_BYTES || FORMAT == Format::mxfp4 || HAS_E4M3_SCALES);
  // What `codes_of` gives for a weight of 0.
  static constexpr int ZERO = FILLS_BYTES ? FULL_BYTE_ZERO : CODING.zero;

  // Scales that are powers of two take a byte: the exponent, or -127 for a scale of 0.
  static constexpr bool HAS_EXPONENTS = FORMAT == Format::mxfp4;

  static constexpr int CODE_BYTES = BITS * 2 * sizeof(Words);
  static constexpr int SCALE_BYTES = HAS_EXPONENTS ? PANEL : (1 + CODING.has_offset) * PANEL * sizeof(Half);
  static constexpr int HEADER_BYTES = RUN > 1 ? SCALE_BYTES : 0;
  static constexpr int KINDS = PARTS + CODING.has_offset;
  static constexpr int OWN_BYTES = CODE_BYTES + (RUN > 1 ? KINDS * PANEL : SCALE_BYTES);
  static constexpr int GROUP_BYTES = OWN_BYTES + HEADER_BYTES / RUN;  // on average

  static ALWAYS_INLINE Place place_of(size_t index) {
    // The groups' own scales or steps lie in front of the codes of so many, or else after each one's.
    constexpr size_t GATHERED = HALVES_APART > 2 ? SCALED_RUN : 0, COUNT = GATHERED ? GATHERED : RUN;
    const size_t run = index / COUNT * (COUNT * GROUP_BYTES), first = run + HEADER_BYTES, own = index % COUNT;
    const size_t group =
        first + (GATHERED ? GATHERED * (OWN_BYTES - CODE_BYTES) + own * CODE_BYTES : own * OWN_BYTES);
    const size_t steps = GATHERED ? first + own * (OWN_BYTES - CODE_BYTES) : group + CODE_BYTES;
    return {group, RUN > 1 ? run : steps, steps};
  }

  static ALWAYS_INLINE Words codes_of(const uint8_t* group, int step, int vector) {
    auto plane = [&](int index) { return load<Words>(group + (2 * index + vector) * sizeof(Words)); };
    if constexpr (BITS == 8) return plane(step);
    Words codes{};
    UNROLL for (int index = 0, done = 0; index < 3; index++) {
      const Field field = field_of(BITS, step, index);
      if (!field.bits) continue;
      Words own = plane(field.plane) & mask_of(field);
      if (HALVES_APART > 2 && field.at) settle(own);  // The mask then comes first, and does the load too.
      codes |= own >> (field.at - done);
      done += field.bits;
    }
    if constexpr (HAS_TABLE) codes = look_up(TABLE.bytes, codes);
    return codes;
  }

  static ALWAYS_INLINE const int8_t* steps_of(const uint8_t* panel, Place place, int kind, int vector) {
    return reinterpret_cast<const int8_t*>(panel + place.steps) + kind * PANEL + vector * LANES;
  }

  // `kind` 0 is the scale; 1 is the offset, or else the second part's scale.
  static ALWAYS_INLINE Floats scale_of(const uint8_t* panel, Place place, int kind, int vector) {
    auto* halves = reinterpret_cast<const Half*>(panel + place.scales);
    if (HAS_E4M3_SCALES) return widen_e4m3(panel + place.scales, kind, vector);
    if (HAS_EXPONENTS) return Floats(Words(widen(steps_of(panel, place, 0, vector)) + (ROUNDER + 127)) << 23);
    Floats scale = widen(halves + (CODING.has_offset ? kind : 0) * PANEL + vector * LANES);
    return RUN > 1 ? scale * widen(steps_of(panel, place, kind, vector)) : scale;
  }

  static void pack_weights(const uint8_t* rows, size_t stride, int groups, int vector, uint8_t* panel) {
    for (int index = 0; index < groups; index++) {
      Place place = place_of(index);
      for (int lane = 0, channel = vector * LANES; lane < LANES; lane++, channel++) {
        auto* row = reinterpret_cast<const CodedGroup*>(rows + lane * stride);
        const CodedGroup& group = row[index];
        const size_t first = first_input(index * STEPS);
        auto two_at = [&](size_t input) INLINED { return row[input / GROUP].codes + input % GROUP; };
        const uint8_t *low = two_at(first), *high = two_at(first + HALVES_APART);
        uint32_t planes[BITS] = {};
        UNROLL for (int step = 0; step < STEPS; step++) {
          const size_t at = first_input(step);
          uint32_t codes = HALVES_APART == 2
                               ? load<uint32_t>(low + at)
                               : load<uint16_t>(low + at) | uint32_t(load<uint16_t>(high + at)) << 16;
          if (BITS == 8 && !ZERO) codes ^= 0x80808080;
          UNROLL for (int part = 0, done = 0; part < 3; part++) {
            const Field field = field_of(BITS, step, part);
            if (field.bits) planes[field.plane] |= codes << (field.at - done) & mask_of(field);
            done += field.bits;
          }
        }
        UNROLL for (int i = 0; i < BITS; i++)
            memcpy(panel + place.group + (i * PANEL + channel) * 4, planes + i, 4);
        auto* halves = reinterpret_cast<Half*>(panel + place.scales);
        if (HAS_EXPONENTS) {
          panel[place.scales + channel] = (bits_of(to_float(group.scale)) >> 23) - 127;
        } else if (HAS_E4M3_SCALES) {
          memcpy(halves + channel, group.steps, 2);
        } else {
          halves[channel] = group.scale;
        }
        if (CODING.has_offset) halves[PANEL + channel] = group.offset;
        for (int kind = 0; RUN > 1 && kind < KINDS; kind++)
          panel[place.steps + kind * PANEL + channel] = group.steps[kind];
      }
    }
  }

  static void unpack_channel(const uint8_t* panel, int channel, int inputs, float* out) {
    int vector = channel / LANES, lane = channel % LANES;
    for (size_t step = 0; first_input(step) < size_t(inputs); step++) {
      const uint32_t codes = codes_of(panel + place_of(step / STEPS).group, step % STEPS, vector)[lane];
      for (int half = 0, at = first_input(step); half < 2 && at < inputs; half++, at += HALVES_APART) {
        const Place place = place_of(at / GROUP);
        const float scale = scale_of(panel, place, at % GROUP * PARTS / GROUP, vector)[lane];
        const float offset = CODING.has_offset ? scale_of(panel, place, 1, vector)[lane] : 0;
        for (int i = 0; i < 2 && at + i < inputs; i++)
          out[at + i] = scale * int8_t((codes >> (16 * half + 8 * i)) - ZERO) + offset;
      }
    }
  }

 private:
  static ALWAYS_INLINE uint32_t mask_of(Field field) {
    return 0x01010101u * ((1 << field.bits) - 1) << field.at;
  }

  // The input that a lane's first byte meets in a step, which is counted from the panel's start.
  static ALWAYS_INLINE size_t first_input(size_t step) {
    return 2 * step / HALVES_APART * 2 * HALVES_APART + 2 * step % HALVES_APART;
  }

  static constexpr ByteTable TABLE = HAS_TABLE ? byte_table(CODING.table, ZERO) : ByteTable{};
};

// Calls body(panel, group, that group's activations, that panel's sums, fetch), with the panels side by side.
// The body calls fetch(step) in each step.
template <class Activations, int ROWS, int PREFETCHES, class Body>
ALWAYS_INLINE void for_each_group(const Tile& tile, Body body) {
  auto [weights, stride, panels, groups, packed_x, prefetcher, sums] = tile;
  auto* x = reinterpret_cast<const Activations*>(packed_x);
  for (int group = 0; group < groups; group++, x += ROWS, prefetcher.next += PREFETCHES * prefetcher.step) {
    for (int panel = 0; panel < panels; panel++) {
      Prefetcher own{prefetcher.next + panel * stride, prefetcher.step};
      body(weights + panel * stride, group, x, sums + panel * ROWS,
           [&](int step) INLINED { own.spread(PREFETCHES, step, STEPS); });
    }
  }
}

// Where they fit beside the integer sums, a tall tile's float sums stay in registers.
constexpr bool keeps_sums(int rows) { return rows > 3 && 4 * rows <= ACCUMULATORS; }

// As for_each_group, for such a tile, which has one panel.
template <class Activations, int ROWS, int PREFETCHES, class Body>
ALWAYS_INLINE void for_each_group_in_registers(const Tile& tile, Body body) {
  auto [weights, stride, panels, groups, packed_x, prefetcher, out] = tile;
  auto* x = reinterpret_cast<const Activations*>(packed_x);
  Floats sums[ROWS][2];
  UNROLL for (int i = 0; i < 2 * ROWS; i++) sums[i / 2][i % 2] = out[i / 2][i % 2];
  for (int group = 0; group < groups; group++, x += ROWS) {
    prefetcher.request(PREFETCHES, 1, 0);
    body(weights, group, x, sums, [](int) {});
  }
  UNROLL for (int i = 0; i < 2 * ROWS; i++) out[i / 2][i % 2] = sums[i / 2][i % 2];
}

}  // namespace tailrace::TAILRACE_ISA
