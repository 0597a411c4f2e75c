// GGUF's blocks of integers, as its files hold them.
#pragma once

#include <cstddef>
#include <cstring>
#include <span>

#include "kernels/formats.h"

namespace tailrace {

// Item `index` of an array that may be unaligned.
template <class T>
T read(const uint8_t* bytes, size_t index = 0) {
  T value;
  memcpy(&value, bytes + index * sizeof value, sizeof value);
  return value;
}

// Throws for a value beyond float16.
Half checked_half(float value);

size_t block_bytes(Format format);

// `ranks` is [entry][weight]. A format's codebook is set before its first use, and later calls are ignored.
void set_codebook(Format format, std::span<const uint8_t> ranks);

// Into CodedGroups, or IndexedGroups if the format has an Indexing.
void unpack_blocks(Format format, const uint8_t* stored, int inputs, uint8_t* out);

void blocks_to_floats(Format format, const uint8_t* stored, int inputs, float* out);

}  // namespace tailrace
