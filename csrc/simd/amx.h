// Intel AMX: eight tile registers of up to 16 rows of 64 bytes, and products of bytes between them.
#pragma once

#include "simd/simd.h"

namespace tailrace::TAILRACE_ISA::tmm {

constexpr int ROWS = 16, ROW_BYTES = 64;

struct alignas(64) Config {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};

  ALWAYS_INLINE void set(int first_tile, int tiles, int height, int bytes) {
    for (int tile = first_tile; tile < first_tile + tiles; tile++)
      rows[tile] = height, row_bytes[tile] = bytes;
  }
};

}  // namespace tailrace::TAILRACE_ISA::tmm

#ifdef TAILRACE_EMULATE
#include "tests/amx_emulation.h"
#else

namespace tailrace::TAILRACE_ISA::tmm {

ALWAYS_INLINE void configure(const Config& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }
ALWAYS_INLINE void release() { asm volatile("tilerelease"); }

template <int TILE>
ALWAYS_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(TILE));
}

template <int TILE>
ALWAYS_INLINE void load(const void* from, size_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(TILE), "r"(from), "r"(stride) : "memory");
}

template <int TILE>
ALWAYS_INLINE void store(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(TILE), "r"(to), "r"(stride) : "memory");
}

// SUMS[row][channel] += X[row][input] * W[input / 4][channel][input % 4]
template <int SUMS, int X, bool X_IS_SIGNED, int W, bool W_IS_SIGNED>
ALWAYS_INLINE void add_products() {
#define TILE_PRODUCT(name) asm volatile(#name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(X), "i"(W))
  if (X_IS_SIGNED && W_IS_SIGNED) TILE_PRODUCT(tdpbssd);
  if (X_IS_SIGNED && !W_IS_SIGNED) TILE_PRODUCT(tdpbsud);
  if (!X_IS_SIGNED && W_IS_SIGNED) TILE_PRODUCT(tdpbusd);
  if (!X_IS_SIGNED && !W_IS_SIGNED) TILE_PRODUCT(tdpbuud);
#undef TILE_PRODUCT
}

}  // namespace tailrace::TAILRACE_ISA::tmm

#endif
