#pragma once

#include <algorithm>

#include "runtime/device.h"

namespace tailrace::ops {

// Below this many floats, doing the work is quicker than handing it to another thread.
constexpr int CHUNK_FLOATS = 16384;

template <class Body>
void for_each_row(const Device& device, int rows, int cost_in_floats, const Body& body) {
  int per_chunk = std::max(1, CHUNK_FLOATS / std::max(1, cost_in_floats));
  device.pool->run(ceil_div(rows, per_chunk), [&](int chunk, Scratch&) {
    for (int row = chunk * per_chunk; row < std::min(rows, (chunk + 1) * per_chunk); row++) body(row);
  });
}

}  // namespace tailrace::ops
