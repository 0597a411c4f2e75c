// Loops that only read or only multiply, to measure the roofline.
#pragma once

#include "simd/simd.h"

namespace tailrace::TAILRACE_ISA {

template <int STREAMS>
void read_streams(const uint8_t* data, size_t bytes, int prefetch_distance) {
  // An odd number of lines apart, so that the streams do not share cache sets.
  size_t length = ((bytes / STREAMS / 64 - 1) | 1) * 64;
  Words sum{};
  for (size_t at = 0; at < length; at += 64) {
    UNROLL for (int stream = 0; stream < STREAMS; stream++) {
      const uint8_t* line = data + stream * length + at;
      if (prefetch_distance) __builtin_prefetch(line + prefetch_distance, 0, 3);
      UNROLL for (size_t i = 0; i < 64; i += sizeof sum) sum ^= load<Words>(line + i);
    }
  }
  volatile uint32_t used = sum[0];
  (void)used;
}

inline void read_memory(const uint8_t* data, size_t bytes, int streams, int prefetch_distance) {
  (streams >= 8   ? read_streams<8>
   : streams >= 4 ? read_streams<4>
                  : read_streams<1>)(data, bytes, prefetch_distance);
}

// Returns the number of operations, two for each multiply-add.
template <class Sum, class Weights, class Inputs, class Step>
double repeat_products(int turns, int products_per_lane, Step step) {
  volatile int unknown = 0;
  Sum sums[ACCUMULATORS];
  UNROLL for (int i = 0; i < ACCUMULATORS; i++) sums[i] = Sum(Ints{} + unknown);
  auto weights = Weights(Ints{} + unknown);
  auto inputs = Inputs(Ints{} + unknown);
  for (int turn = 0; turn < turns; turn++) {
    UNROLL for (int i = 0; i < ACCUMULATORS; i++) settle(inputs), step(sums[i], weights, inputs);
  }
  UNROLL for (int i = 0; i < ACCUMULATORS; i++) unknown = Ints(sums[i])[0];
  return 2.0 * turns * ACCUMULATORS * LANES * products_per_lane;
}

// The products that 16-bit weights use.
inline double multiply_floats(int turns) {
#ifdef HAS_INT16_PRODUCTS
  return repeat_products<Ints, Ints, Ints>(turns, 2,
                                           [](auto&... operands) { add_int16_products(operands...); });
#else
  return repeat_products<Floats, Floats, Floats>(turns, 1,
                                                 [](auto&... operands) { add_product(operands...); });
#endif
}

inline double multiply_bytes(int turns) {
  return repeat_products<Ints, Words, Ints>(turns, 4,
                                            [](auto&... operands) { add_byte_products(operands...); });
}

}  // namespace tailrace::TAILRACE_ISA
