// The formats whose weights are entries of a codebook: IQ1 to IQ3, and the ternary and binary ones.
// A run keeps exactly the file's bits, and is expanded into bytes for kernels/stepped_format.h.
//
// Each half of a lane holds the bits of one part of a group. They are cut into fields whose widths are powers
// of two, and a run holds each field for all of its slots, where a slot is one vector of one group:
//   indices  the low 8 bits of each index, two to a field, or all 16 bits of one
//   signs    one for each weight. Where every eighth is the parity of the others, two extra bits lie there
//   extra    the indices' high bits, and then the tail: the step, and any signs of whole entries
// A tail that serves both parts is shared out between the halves. The scales come last.
#pragma once

#include "kernels/stepped_format.h"

namespace tailrace::TAILRACE_ISA {

template <Format FORMAT>
struct IndexedFormat {
  static constexpr Coding CODING = coding_of(FORMAT);
  static constexpr Indexing INDEXING = indexing_of(FORMAT);
  static constexpr int RUN = CODING.run, SLOTS = 2 * RUN, PARTS = CODING.parts;

  static constexpr bool IS_WIDE = [] {
    for (int i = 0; i < 16; i++)
      if (CODING.table[i] > 16) return true;
    return false;
  }();
  static constexpr int ZERO = IS_WIDE ? 64 : 16, SPANS = spans_for(IS_WIDE ? 43 : 16);
  using Inputs = SteppedInputs<ZERO, SPANS>;
  using Expanded = SteppedFormat<ExpandedPanel<SPANS, false>>;
  static constexpr int TILE_ROWS = Expanded::TILE_ROWS, EXPANDS_FROM_ROWS = 1;

  // All of these are for one part.
  static constexpr int ENTRIES = GROUP / 2 / INDEXING.width;
  static constexpr int LOW_BITS = INDEXING.has_codebook() ? 8 : INDEXING.bits;
  static constexpr int HIGH_BITS = INDEXING.bits - LOW_BITS;
  static constexpr int INDEX_FIELDS = ENTRIES * LOW_BITS / 16, SIGN_FIELDS = INDEXING.sign_bits > 1;
  static constexpr int SPARE_BITS = INDEXING.sign_bits == 7 ? 2 : 0;
  static constexpr int TAIL_BITS = (INDEXING.step_bits + (INDEXING.sign_bits == 1) * PARTS) * PARTS / 2;
  static constexpr int EXTRA_BITS = ENTRIES * HIGH_BITS + TAIL_BITS - SPARE_BITS;

  // The bytes of a run for each bit of a slot.
  static constexpr int BIT_BYTES = SLOTS * sizeof(Words) / 16;
  static constexpr int SIGNS_AT = 16 * INDEX_FIELDS * BIT_BYTES,
                       EXTRA_AT = SIGNS_AT + 16 * SIGN_FIELDS * BIT_BYTES;
  static constexpr int SCALES_AT = EXTRA_AT + EXTRA_BITS * BIT_BYTES;
  static constexpr int GROUP_BYTES = (SCALES_AT + PANEL * sizeof(Half)) / RUN;  // on average

  static constexpr int streams(int) { return 1; }

  static NEVER_INLINE void expand(const uint8_t* __restrict run, uint8_t* __restrict out) {
    // The look-ups are a pass of their own, since a vector cannot be loaded from narrow stores still in
    // flight.
    alignas(64) uint16_t entries[SLOTS * ENTRIES * 2 * LANES];
    Words tails[SLOTS];
    _Pragma("GCC unroll 1") for (int slot = 0; slot < SLOTS; slot++) {
      Words extra = extra_of(run, slot);
      tails[slot] = bits(extra, ENTRIES * HIGH_BITS, TAIL_BITS);
      UNROLL for (int i = 0; i < ENTRIES; i++) {
        Words index{};
        if (LOW_BITS) index = field<16>(run + i * LOW_BITS / 16 * 16 * BIT_BYTES, slot);
        if (LOW_BITS == 8) index = bits(index, i % 2 * 8, 8) | bits(extra, i * HIGH_BITS, HIGH_BITS) << 8;
        memcpy(entries + (slot * ENTRIES + i) * 2 * LANES, &index, sizeof index);
      }
    }
    if (INDEXING.has_codebook()) look_up_entries(codebook_of(FORMAT), entries, sizeof entries / 2);
    _Pragma("GCC unroll 1") for (int slot = 0; slot < SLOTS; slot++) expand_slot(
        run, slot, entries + slot * ENTRIES * 2 * LANES, tails[slot], out + slot / 2 * Expanded::GROUP_BYTES);
  }

  static void pack_weights(const uint8_t* rows, size_t stride, int groups, int vector, uint8_t* panel) {
    for (int index = 0; index < groups; index++) {
      uint8_t* run = panel + size_t(index / RUN) * (RUN * GROUP_BYTES);
      _Pragma("GCC unroll 1") for (int half = 0; half < 2 * LANES; half++) {
        const auto& group = reinterpret_cast<const IndexedGroup*>(rows + half / 2 * stride)[index];
        pack_part(group, half, index % RUN * 2 + vector, run);
        reinterpret_cast<Half*>(run + SCALES_AT)[vector * LANES + half / 2] = group.scale;
      }
    }
  }

  static void unpack_channel(const uint8_t* panel, int channel, int inputs, float* out) {
    unpack_expanded<IndexedFormat>(panel, channel, inputs, out);
  }

 private:
  // Of each half of each lane.
  static ALWAYS_INLINE Words bits(Words halves, int first, int count) {
    return halves >> first & 0x10001u * ((1 << count) - 1);
  }

  template <int WIDTH>
  static ALWAYS_INLINE Words field(const uint8_t* start, unsigned slot) {
    Words halves = load<Words>(start + slot * WIDTH / 16 * sizeof(Words));
    return WIDTH == 16 ? halves : bits(halves, slot * WIDTH % 16, WIDTH);
  }

  template <int WIDTH>
  static ALWAYS_INLINE void put_field(uint8_t* start, unsigned slot, int half, unsigned value) {
    auto& word = reinterpret_cast<uint16_t*>(start + slot * WIDTH / 16 * sizeof(Words))[half];
    unsigned shift = slot * WIDTH % 16, mask = (1 << WIDTH) - 1;
    word = (word & ~(mask << shift)) | (value & mask) << shift;
  }

  // Calls visit.operator()<width>(first bit) for each field of the extra bits.
  template <int WIDTH = 8, class Visit>
  static ALWAYS_INLINE void for_each_extra_field(Visit visit) {
    if constexpr (EXTRA_BITS & WIDTH) visit.template operator()<WIDTH>(EXTRA_BITS & -2 * WIDTH);
    if constexpr (WIDTH > 1) for_each_extra_field<WIDTH / 2>(visit);
  }

  static ALWAYS_INLINE Words extra_of(const uint8_t* run, int slot) {
    Words extra{};
    if (SPARE_BITS) extra = bits(field<16>(run + SIGNS_AT, slot), 14, 2);
    for_each_extra_field([&]<int WIDTH>(int first) INLINED {
      extra |= field<WIDTH>(run + EXTRA_AT + first * BIT_BYTES, slot) << (SPARE_BITS + first);
    });
    return extra;
  }

  // Four weights make a plane of nibbles. A plane's signs are this bit of each nibble of the signs, so that
  // an entry of 8 has every second bit, and the two last signs of a part are at the top.
  static constexpr int sign_bit(int plane) { return plane % 2 * 2 + plane / 2; }

  static ALWAYS_INLINE void pack_part(const IndexedGroup& group, int half, int slot, uint8_t* run) {
    const int part = half % 2;
    unsigned extra = 0, signs = 0, tail = group.steps[part] / 2, lows[2] = {};
    UNROLL for (int i = 0; i < ENTRIES; i++) {
      unsigned index = group.indices[part * ENTRIES + i];
      lows[i * LOW_BITS / 16] |= (index & ((1 << LOW_BITS) - 1)) << i * LOW_BITS % 16;
      extra |= index >> LOW_BITS << i * HIGH_BITS;
    }
    UNROLL for (int i = 0; i < INDEX_FIELDS; i++)
        put_field<16>(run + i * 16 * BIT_BYTES, slot, half, lows[i]);
    const unsigned own_signs = group.signs >> 16 * part;
    if (INDEXING.sign_bits == 1) tail |= ((own_signs & 1) | (own_signs >> 7 & 2)) << INDEXING.step_bits;
    extra |= (PARTS == 1 ? tail >> part * TAIL_BITS : tail) << ENTRIES * HIGH_BITS;
    if (SIGN_FIELDS) {
      UNROLL for (int plane = 0; plane < 4; plane++) {
        unsigned four = own_signs >> 4 * plane;
        signs |= ((four & 1) | (four & 2) << 7 | (four & 4) << 2 | (four & 8) << 9) << sign_bit(plane);
      }
      put_field<16>(run + SIGNS_AT, slot, half, SPARE_BITS ? (signs & 0x3fff) | extra << 14 : signs);
    }
    for_each_extra_field([&]<int WIDTH>(int first) INLINED {
      put_field<WIDTH>(run + EXTRA_AT + first * BIT_BYTES, slot, half, extra >> (SPARE_BITS + first));
    });
  }

  static ALWAYS_INLINE Words signs_of(const uint8_t* run, int slot, Words tail) {
    if (INDEXING.sign_bits == 1) {
      Words signs = bits(tail, INDEXING.step_bits, PARTS);
      return Words(UnsignedShorts(signs) * uint16_t(PARTS == 1 ? 0xffff : 0x5555));
    }
    if (!SIGN_FIELDS) return Words{};
    auto signs = UnsignedShorts(field<16>(run + SIGNS_AT, slot));
    if (!SPARE_BITS) return Words(signs);
    signs &= 0x3fff;
    auto parity = signs ^ signs << 8;
    parity ^= parity << 4;
    parity ^= parity << 2;
    return Words(signs | (parity & 0xc000));
  }

  static ALWAYS_INLINE void expand_slot(const uint8_t* run, int slot, const uint16_t* entries, Words tail,
                                        uint8_t* out) {
    const int vector = slot % 2;
    if (PARTS == 1) {
      tail = (tail | tail >> (16 - TAIL_BITS)) & 0xffff;
      tail |= tail << 16;
    }
    Floats scale = widen(reinterpret_cast<const Half*>(run + SCALES_AT) + vector * LANES) * INDEXING.unit;
    Expanded::put_scales(out, 0, vector, Ints(bits(tail, 0, INDEXING.step_bits) << 1 | 0x10001), scale);
    const Words signs = signs_of(run, slot, tail);
    UNROLL for (int plane = 0; plane < 4; plane++) {
      Words nibbles = load<Words>(entries + plane * ENTRIES / 4 * 2 * LANES);
      if (ENTRIES == 2) nibbles = nibbles >> plane % 2 * 2 & 0x33333333;
      if (INDEXING.sign_bits) nibbles |= signs << (3 - sign_bit(plane)) & 0x88888888;
      Words first = look_up(TABLE.bytes, nibbles & 0x0f0f0f0f);
      Words second = look_up(TABLE.bytes, nibbles >> 4 & 0x0f0f0f0f);
      if (SUMS_IN_HALVES) {
        Expanded::put_codes(out, 2 * plane, vector, first);
        Expanded::put_codes(out, 2 * plane + 1, vector, second);
      } else {
        Expanded::put_codes(out, plane, vector, (first & 0xffff) | second << 16);
        Expanded::put_codes(out, 4 + plane, vector, first >> 16 | (second & 0xffff0000));
      }
    }
  }

  static constexpr ByteTable TABLE = byte_table(CODING.table, ZERO);
};

}  // namespace tailrace::TAILRACE_ISA
