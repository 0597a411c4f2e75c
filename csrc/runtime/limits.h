// The best rates that a device reaches on loops that do nothing else.
#pragma once

#include "runtime/device.h"

namespace tailrace {

struct Limits {
  double read_bytes, float_ops, int8_ops;  // each second
};

// `memory_bytes` should be several times the last-level cache.
Limits measure_limits(const Device& device, size_t memory_bytes);

}  // namespace tailrace
