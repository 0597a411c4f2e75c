// The instructions of simd/amx.h in plain C++, for tests. It traps on the shapes that the processor would.
#pragma once

namespace tailrace::TAILRACE_ISA::tmm {

inline thread_local Config configured{.palette = 0};
inline thread_local uint8_t tiles[8][ROWS][ROW_BYTES];

inline void configure(const Config& config) {
  for (int tile = 0; tile < 16; tile++) {
    const int rows = config.rows[tile], bytes = config.row_bytes[tile];
    if (rows > (tile < 8) * ROWS || bytes > ROW_BYTES || !rows != !bytes) __builtin_trap();
  }
  configured = config;
  memset(tiles, 0, sizeof tiles);
}

inline void release() { configured = {.palette = 0}; }

inline int rows_of(int tile) {
  if (!configured.palette || !configured.rows[tile] || configured.row_bytes[tile] % 4) __builtin_trap();
  return configured.rows[tile];
}

template <int TILE>
void zero() {
  memset(tiles[TILE], 0, rows_of(TILE) * ROW_BYTES);
}

template <int TILE>
void load(const void* from, size_t stride) {
  for (int row = 0; row < rows_of(TILE); row++)
    memcpy(tiles[TILE][row], static_cast<const uint8_t*>(from) + row * stride, configured.row_bytes[TILE]);
}

template <int TILE>
void store(void* to, size_t stride) {
  for (int row = 0; row < rows_of(TILE); row++)
    memcpy(static_cast<uint8_t*>(to) + row * stride, tiles[TILE][row], configured.row_bytes[TILE]);
}

template <int SUMS, int X, bool X_IS_SIGNED, int W, bool W_IS_SIGNED>
void add_products() {
  static_assert(SUMS != X && SUMS != W && X != W);
  if (rows_of(SUMS) != rows_of(X) || configured.row_bytes[X] != 4 * rows_of(W) ||
      configured.row_bytes[W] != configured.row_bytes[SUMS])
    __builtin_trap();
  for (int row = 0; row < rows_of(SUMS); row++) {
    Words sums = TAILRACE_ISA::load<Words>(tiles[SUMS][row]);
    for (int input = 0; input < configured.row_bytes[X]; input++) {
      const Words top = TAILRACE_ISA::load<Words>(tiles[W][input / 4]) << (24 - input % 4 * 8);
      const uint8_t x = tiles[X][row][input];
      sums += (W_IS_SIGNED ? Words(Ints(top) >> 24) : top >> 24) * uint32_t(X_IS_SIGNED ? int8_t(x) : x);
    }
    memcpy(tiles[SUMS][row], &sums, sizeof sums);
  }
}

}  // namespace tailrace::TAILRACE_ISA::tmm
