// The memory behind the KV block pool. Which sequence owns a block is the engine's business.
#pragma once

#include <cstring>

#include "runtime/device.h"

namespace tailrace {

// One op's part of each block of a pool. The caller keeps it alive.
struct Blocks {
  uint8_t* data;
  size_t bytes;
  int count;

  uint8_t* at(int32_t block) const {
    require(block >= 0 && block < count, "a block is outside the cache");
    return data + block * bytes;
  }
};

// A block holds every layer and head of BLOCK tokens in one piece, so that touched pages follow
// the number of blocks in use.
class KvCache {
 public:
  struct Shape {
    int layers, heads, head_dim;
    Format format;  // f32, f16, i16, or q8_0 for 8 bits with a scale for each 32 dimensions

    size_t head_bytes() const {
      int number_bytes = format == Format::f32 ? 4 : format == Format::q8_0 ? 1 : 2;
      size_t scales = format == Format::i16 ? BLOCK * sizeof(uint32_t) : 0;
      return size_t(2) * ceil_div(head_dim, BLOCK) * slice_bytes(number_bytes) + scales;
    }

    // An odd number of heads, or one head's blocks would all compete for the same cache sets.
    size_t block_bytes() const { return (size_t(layers) * heads | 1) * head_bytes(); }
  };

  KvCache(Shape shape, int blocks)
      : shape(checked(shape, blocks)), blocks(blocks), pages_(blocks * shape.block_bytes()) {}

  // In block 0.
  uint8_t* head(int layer, int head) const {
    return pages_.data() + (size_t(layer) * shape.heads + head) * shape.head_bytes();
  }

  uint8_t* block(int index) const { return Blocks{pages_.data(), shape.block_bytes(), blocks}.at(index); }

  const Shape shape;
  const int blocks;

 private:
  static Shape checked(Shape shape, int blocks) {
    require(shape.layers > 0 && shape.heads > 0 && shape.head_dim > 0 && blocks > 0,
            "a KV cache cannot be empty");
    require(shape.format == Format::f32 || shape.format == Format::f16 || shape.format == Format::i16 ||
                shape.format == Format::q8_0,
            "a KV cache holds f32, f16, i16 or q8_0");
    return shape;
  }

  Pages pages_;
};

}  // namespace tailrace
