#include "runtime/blocks.h"

#include <cmath>
#include <stdexcept>
#include <utility>
#include <vector>

#include "runtime/device.h"

namespace tailrace {
namespace {

std::vector<uint16_t> codebooks[FORMATS];

template <class T>
T take(const uint8_t*& bytes) {
  return read<T>(std::exchange(bytes, bytes + sizeof(T)));
}

// A block of one group: the scale, the offset, the fifth bits, then the rest of the codes.
CodedGroup read_small_block(const Coding& coding, const uint8_t* block) {
  // MXFP4's scale is a power of two, halved here for the table's doubled values.
  Half scale = coding.table == MXFP4_VALUES ? checked_half(std::ldexp(1.f, take<uint8_t>(block) - 128))
                                            : take<Half>(block);
  CodedGroup group{.scale = scale, .steps = {1, 1}};
  if (coding.has_offset) group.offset = take<Half>(block);
  if (coding.bits == 8) {
    for (int i = 0; i < GROUP; i++) group.codes[i] = block[i] ^ 0x80;
    return group;
  }
  uint32_t fifth_bits = coding.bits == 5 ? take<uint32_t>(block) : 0;
  for (int i = 0; i < GROUP / 2; i++) group.codes[i] = block[i] & 15;
  for (int i = 0; i < GROUP / 2; i++) group.codes[GROUP / 2 + i] = block[i] >> 4;
  if (fifth_bits)
    for (int i = 0; i < GROUP; i++) group.codes[i] |= (fifth_bits >> i & 1) << 4;
  return group;
}

// Q4_K and Q5_K: scale, negated offset, eight pairs of 6-bit steps, fifth bits, nibbles.
CodedGroup read_offset_run(const Coding& coding, const uint8_t* block, int index) {
  CodedGroup group{.scale = take<Half>(block), .offset = Half(take<uint16_t>(block) ^ 0x8000)};
  for (int kind = 0; kind < 2; kind++) {
    // The last four steps have their low bits in a third word, and their high bits above the first four.
    uint8_t early = block[4 * kind + index % 4], late = block[8 + index % 4] >> 4 * kind;
    group.steps[kind] = index < 4 ? early & 63 : (late & 15) | early >> 6 << 4;
  }
  const uint8_t *fifth_bits = block + 12, *nibbles = fifth_bits + (coding.bits - 4 + index / 2) * GROUP;
  for (int i = 0; i < GROUP; i++) group.codes[i] = nibbles[i] >> index % 2 * 4 & 15;
  if (coding.bits == 5)
    for (int i = 0; i < GROUP; i++) group.codes[i] |= (fifth_bits[i] >> index & 1) << 4;
  return group;
}

// Q6_K: 128 bytes of nibbles, 64 of high bits, 16 steps, the scale.
CodedGroup read_six_bit_run(const uint8_t* block, int index) {
  int half = index / 4, quarter = index % 4;
  const uint8_t *nibbles = block + (2 * half + quarter % 2) * GROUP, *high_bits = block + 128 + half * GROUP;
  const uint8_t *steps = block + 192 + 2 * index, *scale = block + 208;
  CodedGroup group{.scale = take<Half>(scale), .steps = {int8_t(steps[0]), int8_t(steps[1])}};
  for (int i = 0; i < GROUP; i++)
    group.codes[i] = (nibbles[i] >> quarter / 2 * 4 & 15) | (high_bits[i] >> 2 * quarter & 3) << 4;
  return group;
}

// IQ4_XS: the scale, the high two bits of eight steps, their low four bits, then the groups as in IQ4_NL.
CodedGroup read_table_run(const uint8_t* block, int index) {
  int step = (block[4 + index / 2] >> index % 2 * 4 & 15) | (read<uint16_t>(block, 1) >> 2 * index & 3) << 4;
  CodedGroup group{.scale = read<Half>(block), .steps = {int8_t(step - 32)}};
  const uint8_t* nibbles = block + 8 + index * GROUP / 2;
  for (int i = 0; i < GROUP / 2; i++) group.codes[i] = nibbles[i] & 15;
  for (int i = 0; i < GROUP / 2; i++) group.codes[GROUP / 2 + i] = nibbles[i] >> 4;
  return group;
}

// In 64 bytes of two-bit codes, four groups share each 32.
void read_two_bits(const uint8_t* __restrict bytes, int index, uint8_t* __restrict codes) {
  for (int i = 0; i < GROUP / 8; i++) {
    uint64_t eight = read<uint64_t>(bytes + index / 4 * GROUP, i) >> index % 4 * 2 & 0x0303030303030303;
    memcpy(codes + 8 * i, &eight, sizeof eight);
  }
}

// Q2_K: 16 bytes with a step for the scale and one for the offset, the codes, the scale, the negated offset.
CodedGroup read_two_bit_run(const uint8_t* block, int index) {
  CodedGroup group{.scale = read<Half>(block + 80), .offset = Half(read<uint16_t>(block + 82) ^ 0x8000)};
  for (int i = 0; i < 4; i++) group.steps[i] = block[2 * index + i % 2] >> i / 2 * 4 & 15;
  read_two_bits(block + 16, index, group.codes);
  return group;
}

// Q3_K: 32 bytes of third bits, the low bits, the low four bits of 16 steps, their high two bits, the scale.
CodedGroup read_three_bit_run(const uint8_t* block, int index) {
  CodedGroup group{.scale = read<Half>(block + 108)};
  for (int part = 0, at = 2 * index; part < 2; part++, at++)
    group.steps[part] =
        ((block[96 + at % 8] >> at / 8 * 4 & 15) | (block[104 + at % 4] >> at / 4 * 2 & 3) << 4) - 32;
  read_two_bits(block + 32, index, group.codes);
  for (int i = 0; i < GROUP; i++) group.codes[i] |= (block[i] >> index & 1) << 2;
  return group;
}

// Seven signs, and an eighth that makes their number even.
uint32_t with_parity(uint32_t signs) { return (signs & 127) | __builtin_parity(signs & 127) << 7; }

// A byte of TQ1_0 is a fraction of 256, whose digits in base 3 are weights that lie `stride` apart.
int ternary_digit(const uint8_t* block, int weight) {
  constexpr int POWERS[] = {1, 3, 9, 27, 81};
  auto digit = [&](int start, int stride) {
    int at = weight - 5 * start;
    return uint8_t(block[start + at % stride] * POWERS[at / stride]) * 3 >> 8;
  };
  return weight < 160 ? digit(0, 32) : weight < 240 ? digit(32, 16) : digit(48, 4);
}

// TQ1_0 and TQ2_0 end with their scale. Q1_0 and Q2_0 start with it, and have their codes in order.
IndexedGroup read_ternary(Format format, const uint8_t* block, int index) {
  const bool is_run = format == Format::tq1_0 || format == Format::tq2_0;
  IndexedGroup group{.scale = read<Half>(block + (is_run ? block_bytes(format) - 2 : 0)), .steps = {1, 1}};
  if (format == Format::q1_0) {
    group.signs = read<uint32_t>(block + 2, index);
  } else if (format == Format::tq1_0) {
    for (int i = GROUP - 1; i >= 0; i--)
      group.indices[i / 8] = 3 * group.indices[i / 8] + ternary_digit(block, index * GROUP + i);
  } else {
    for (int i = 0; i < GROUP; i++) {
      int code =
          is_run ? block[index / 4 * GROUP + i] >> index % 4 * 2 : block[2 + 8 * index + i / 4] >> i % 4 * 2;
      group.indices[i / 8] |= (code & 3) << rank_shift(i % 8);
    }
  }
  return group;
}

// After the scale, these blocks have the arrays that each case names, in the order of their offsets.
IndexedGroup read_indexed(Format format, const uint8_t* block, int index) {
  IndexedGroup group{.scale = read<Half>(block)};
  const uint8_t* body = block + 2;
  auto set_steps = [&](int first, int second) {
    group.steps[0] = 2 * first + 1, group.steps[1] = 2 * second + 1;
  };
  auto set_signs_and_step = [&](uint32_t word) {
    for (int i = 0; i < 4; i++) group.signs |= with_parity(word >> 7 * i) << 8 * i;
    set_steps(word >> 28, word >> 28);
  };
  switch (format) {
    case Format::iq1_s: {  // Low bits. Words with 12 high bits, the step and the sign.
      int word = read<uint16_t>(body + 32, index);
      for (int i = 0; i < 4; i++) group.indices[i] = body[4 * index + i] | (word >> 3 * i & 7) << 8;
      group.signs = -(word >> 15);
      set_steps(word >> 12 & 7, word >> 12 & 7);
      break;
    }
    case Format::iq1_m: {  // Low bits. Nibbles with high bits and a sign. Words with steps and a nibble of
                           // the scale.
      int scale = 0, steps = read<uint16_t>(block + 48, index / 2) >> index % 2 * 6;
      for (int i = 0; i < 4; i++) {
        int nibble = read<uint16_t>(block + 32, index) >> 4 * i;
        group.indices[i] = block[4 * index + i] | (nibble & 7) << 8;
        group.signs |= (nibble >> 3 & 1) * 255u << 8 * i;
        scale |= read<uint16_t>(block + 48, i) >> 12 << 4 * i;
      }
      group.scale = Half(scale);
      set_steps(steps & 7, steps >> 3 & 7);
      break;
    }
    case Format::iq2_xxs:  // For each group, its indices and then a word with its signs and step.
      for (int i = 0; i < 4; i++) group.indices[i] = body[8 * index + i];
      set_signs_and_step(read<uint32_t>(body, 2 * index + 1));
      break;
    case Format::iq2_xs:  // Words with an index and its signs. Steps.
      for (int i = 0; i < 4; i++) {
        int word = read<uint16_t>(body, 4 * index + i);
        group.indices[i] = word & 511;
        group.signs |= with_parity(word >> 9) << 8 * i;
      }
      set_steps(body[64 + index] & 15, body[64 + index] >> 4);
      break;
    case Format::iq2_s:  // Low bits. Signs. High bits. Steps.
      for (int i = 0; i < 4; i++)
        group.indices[i] = body[4 * index + i] | (body[64 + index] >> 2 * i & 3) << 8;
      group.signs = read<uint32_t>(body + 32, index);
      set_steps(body[72 + index] & 15, body[72 + index] >> 4);
      break;
    case Format::iq3_xxs:  // Indices. Words with a group's signs and step.
      for (int i = 0; i < 8; i++) group.indices[i] = body[8 * index + i];
      set_signs_and_step(read<uint32_t>(body + 64, index));
      break;
    case Format::iq3_s: {  // Low bits. High bits. Signs. Steps.
      for (int i = 0; i < 8; i++) group.indices[i] = body[8 * index + i] | (body[64 + index] >> i & 1) << 8;
      group.signs = read<uint32_t>(body + 72, index);
      int step = body[104 + index / 2] >> index % 2 * 4 & 15;
      set_steps(step, step);
      break;
    }
    default:
      return read_ternary(format, block, index);
  }
  return group;
}

CodedGroup look_up(Format format, const IndexedGroup& indexed) {
  const Indexing indexing = indexing_of(format);
  const uint16_t* codebook = codebook_of(format);
  require(codebook || !indexing.has_codebook(), "a format's codebook is not set");
  CodedGroup group{.scale = indexed.scale, .steps = {indexed.steps[0], indexed.steps[1]}};
  for (int i = 0; i < GROUP; i++) {
    int index = indexed.indices[i / indexing.width], entry = codebook ? codebook[index] : index;
    int rank = entry >> rank_shift(i % indexing.width) & (indexing.width == 4 ? 7 : 3);
    group.codes[i] = rank | (indexed.signs >> i & 1) << 3;
  }
  return group;
}

// Calls visit(index, read_group(block, index in the block)).
template <class Read, class Visit>
void for_each_group(Format format, const uint8_t* stored, int inputs, Read read_group, Visit visit) {
  const int run = coding_of(format).run, bytes = block_bytes(format);
  for (int first = 0; first < inputs / GROUP; first += run, stored += bytes)
    for (int i = 0; i < run; i++) visit(first + i, read_group(stored, i));
}

template <class Visit>
void for_each_coded_group(Format format, const uint8_t* stored, int inputs, Visit visit) {
  const Coding coding = coding_of(format);
  auto with = [&](auto read_group) { for_each_group(format, stored, inputs, read_group, visit); };
  using Block = const uint8_t*;
  if (coding.run == 1) return with([&](Block block, int) { return read_small_block(coding, block); });
  with([&](Block block, int index) {
    switch (format) {
      case Format::q4_k:
      case Format::q5_k:
        return read_offset_run(coding, block, index);
      case Format::q6_k:
        return read_six_bit_run(block, index);
      case Format::iq4_xs:
        return read_table_run(block, index);
      case Format::q2_k:
        return read_two_bit_run(block, index);
      case Format::q3_k:
        return read_three_bit_run(block, index);
      default:
        return look_up(format, read_indexed(format, block, index));
    }
  });
}

}  // namespace

Half checked_half(float value) {
  if (std::abs(value) > HALF_MAX) throw std::runtime_error("a weight is too large for float16");
  return to_half(value);
}

size_t block_bytes(Format format) {
  // In the order of Format, from q8_0 to q2_0.
  constexpr uint8_t BYTES[] = {34,  18, 20, 22, 24, 144, 176, 210, 18, 17, 136, 84,
                               110, 50, 56, 66, 74, 82,  98,  110, 54, 66, 18,  18};
  static_assert(sizeof BYTES == int(Format::q2_0) - int(Format::q8_0) + 1);
  return BYTES[int(format) - int(Format::q8_0)];
}

const uint16_t* codebook_of(Format format) { return codebooks[int(format)].data(); }

void set_codebook(Format format, std::span<const uint8_t> ranks) {
  const Indexing indexing = indexing_of(format);
  require(indexing.has_codebook() && ranks.size() <= size_t(indexing.width) << indexing.bits,
          "the codebook does not fit the format");
  if (codebook_of(format)) return;
  std::vector<uint16_t> entries(1 << indexing.bits);
  for (size_t i = 0; i < ranks.size(); i++)
    entries[i / indexing.width] |= ranks[i] << rank_shift(i % indexing.width);
  codebooks[int(format)] = std::move(entries);
}

void unpack_blocks(Format format, const uint8_t* stored, int inputs, uint8_t* out) {
  auto keep = [&]<class Group>(int index, const Group& group) {
    reinterpret_cast<Group*>(out)[index] = group;
  };
  if (!indexing_of(format).width) return for_each_coded_group(format, stored, inputs, keep);
  require(codebook_of(format) || !indexing_of(format).has_codebook(), "a format's codebook is not set");
  for_each_group(
      format, stored, inputs,
      [&](const uint8_t* block, int index) { return read_indexed(format, block, index); }, keep);
}

void blocks_to_floats(Format format, const uint8_t* stored, int inputs, float* out) {
  const Coding coding = coding_of(format);
  const float unit = indexing_of(format).unit;
  for_each_coded_group(format, stored, inputs, [&](int index, const CodedGroup& group) {
    for (int part = 0, size = GROUP / coding.parts; part < coding.parts; part++) {
      float scale = to_float(group.scale) * unit * group.steps[part];
      float offset = to_float(group.offset) * group.steps[coding.parts + part];
      for (int i = part * size; i < (part + 1) * size; i++)
        out[index * GROUP + i] =
            scale * (coding.table ? coding.table[group.codes[i]] : group.codes[i] - coding.zero) + offset;
    }
  });
}

}  // namespace tailrace
