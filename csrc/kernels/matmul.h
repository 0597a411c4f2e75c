// Matmul over packed weight panels. Output channels lie across the SIMD lanes and activations are broadcast,
// so each output is summed in input order whatever the batch size.
#pragma once

#include "kernels/low_rank.h"
#include "kernels/rowwise.h"
#include "kernels/tile.h"

namespace tailrace::TAILRACE_ISA {

constexpr int EXPANDED_BYTES = 20 << 10;  // 16 KB of weights, and their scales and offsets

// The group that a row ends in, or one after it. Out of line, because it is rare and long.
inline NEVER_INLINE void load_last_group(const float* from, int count, float* group) {
  for (int i = 0; i < GROUP; i++) group[i] = i < count ? from[i] : 0;
}

template <class F>
NEVER_INLINE void pack_activations(const Product& product, int tile) {
  int first = product.tiles.start(tile), height = product.tiles.start(tile + 1) - first;
  int inputs = product.x.columns;
  uint8_t* packed = product.packed_x + size_t(first) * product.groups * F::ACTIVATION_BYTES;
  for (int row = 0; row < height; row++) {
    const float* x = product.x.row(product.x_rows ? product.x_rows[first + row] : first + row);
    float scale = product.norm ? inverse_rms(x, inputs, product.epsilon) : 1;
    constexpr bool HAS_RUNS = requires { F::pack_run; };
    alignas(64) float run[INT16_RUN * GROUP];
    for (int group = 0; group < product.groups; group++) {
      const int at = group * GROUP;
      const float *from = x + at, *norm = product.norm ? product.norm + at : nullptr;
      float padded[2][GROUP];
      if (inputs - at < GROUP) {
        load_last_group(from, inputs - at, padded[0]), from = padded[0];
        if (norm) load_last_group(norm, inputs - at, padded[1]), norm = padded[1];
      }
      Floats values[GROUP / LANES];
      UNROLL for (int i = 0; i < GROUP / LANES; i++) values[i] = load(from + i * LANES);
      if (norm) {
        UNROLL for (int i = 0; i < GROUP / LANES; i++) values[i] = values[i] * scale * load(norm + i * LANES);
      }
      const size_t stride = height * F::ACTIVATION_BYTES;
      uint8_t* out = packed + group * stride + row * F::ACTIVATION_BYTES;
      if constexpr (HAS_RUNS) {
        const int index = group % F::RUN;
        memcpy(run + index * GROUP, values, sizeof values);
        if (index == F::RUN - 1 || group == product.groups - 1)
          F::pack_run(run, index + 1, out - index * stride, stride);
      } else {
        F::pack_group(values, out);
      }
    }
  }
}

template <class F>
bool expands(const Product& product) {
  if constexpr (requires { typename F::Expanded; }) return product.tiles.rows >= F::EXPANDS_FROM_ROWS;
  return false;
}

template <class F>
void pack_activations_for(const Product& product, int tile) {
  if constexpr (requires { typename F::ExpandedInputs; })
    if (expands<F>(product)) return pack_activations<typename F::ExpandedInputs>(product, tile);
  pack_activations<typename F::Inputs>(product, tile);
}

template <int ROWS>
ALWAYS_INLINE void gate_rows(Floats (*sums)[2]) {
  Floats gates[ROWS];
  UNROLL for (int row = 0; row < ROWS; row++) gates[row] = sums[row][0];
  silu(gates);
  UNROLL for (int row = 0; row < ROWS; row++) sums[row][0] = gates[row] * sums[row][1];
}

template <int ROWS>
ALWAYS_INLINE void gate_rows(Floats (*sums)[2], const Gate& gate) {
  if (!gate.slope) return gate_rows<ROWS>(sums);
  Floats values[ROWS], small[ROWS];
  UNROLL for (int row = 0; row < ROWS; row++) {
    values[row] = min(splat(gate.limit), sums[row][0]);  // keeps NaN
    Floats logit = values[row] * fma(values[row] * gate.cubic, values[row], splat(gate.slope));
    small[row] = Floats(Words(logit) | 0x80000000u);
  }
  exp_negative(small);
  UNROLL for (int row = 0; row < ROWS; row++) {
    Floats up = min(splat(gate.limit), max(splat(-gate.limit), sums[row][1])) + gate.shift;
    sums[row][0] = (values[row] < 0.f ? values[row] * small[row] : values[row]) / (small[row] + 1.f) * up;
  }
}

template <int ROWS>
ALWAYS_INLINE void gelu_rows(Floats (*sums)[2]) {
  Floats values[2 * ROWS];
  UNROLL for (int i = 0; i < 2 * ROWS; i++) values[i] = sums[i / 2][i % 2];
  gelu(values);
  UNROLL for (int i = 0; i < 2 * ROWS; i++) sums[i / 2][i % 2] = values[i];
}

// The matmul's epilogue: adds LoRA updates and the bias, activates, adds the residual, and stores.
inline NEVER_INLINE void finish_rows(const Product& product, int first_row, int rows, int panel,
                                     Floats (*sums)[2]) {
  if (product.update_count) add_updates(product, first_row, rows, panel, sums);
  for (int row = 0; product.bias && row < rows; row++)
    for (int v = 0; v < 2; v++) sums[row][v] += load(product.bias + panel * PANEL + v * LANES);
  if (product.gated) {
    int row = 0;
    for (; row + 4 <= rows; row += 4) gate_rows<4>(sums + row, product.gate);
    for (; row < rows; row++) gate_rows<1>(sums + row, product.gate);
  }
  if (product.has_gelu) {
    int row = 0;
    for (; row + 2 <= rows; row += 2) gelu_rows<2>(sums + row);
    if (row < rows) gelu_rows<1>(sums + row);
  }
  const Tensor y = product.y, residual = product.residual;
  for (int vectors = product.gated ? 1 : 2, v = 0; v < vectors; v++) {
    int column = (panel * vectors + v) * LANES, left = y.columns - column;
    for (int row = 0; row < rows; row++) {
      Floats out = sums[row][v];
      if (residual.data) out += load_first(residual.row(first_row + row) + column, left);
      store_first(y.row(first_row + row) + column, out, left);
    }
  }
}

template <class F>
constexpr int most_direct_rows() {
  if constexpr (requires { typename F::Expanded; }) return smaller(F::TILE_ROWS, F::EXPANDS_FROM_ROWS - 1);
  return F::TILE_ROWS;
}

template <class F, int ROWS = most_direct_rows<F>()>
void multiply_tile(int rows, const Tile& tile) {
  if constexpr (ROWS > 1 && !requires { requires ROWS <= F::LEAST_ROWS; })
    if (rows < ROWS) return multiply_tile<F, ROWS - 1>(rows, tile);
  F::template multiply<ROWS>(tile);
}

// A panel's outputs lie a row apart, which the processor's own prefetcher does not follow.
ALWAYS_INLINE void fetch_outputs(const Product& product, int first_row, int rows, int panel) {
  int column = panel * (product.gated ? LANES : PANEL);
  for (int row = first_row; row < first_row + rows; row++) {
    UNROLL for (int line = 0; line < PANEL; line += 16) {
      __builtin_prefetch(product.y.row(row) + column + line, 0, 2);
      if (product.residual.data) __builtin_prefetch(product.residual.row(row) + column + line, 0, 2);
    }
  }
}

// What the loop over tiles needs of a format. That loop is compiled once for all of them.
struct TileKernel {
  void (*multiply)(int rows, const Tile&);
  int activation_bytes, prefetches;
};

template <class F>
constexpr TileKernel TILE_KERNEL = {multiply_tile<F>, F::ACTIVATION_BYTES, F::PREFETCHES};

// Groups [first_group, first_group + groups) of `weights`, against each tile of the chunk.
inline NEVER_INLINE void multiply_tiles(const TileKernel& kernel, const Product& product,
                                        const ProductChunk& chunk, int first_group, Tile tile) {
  for (int index = chunk.first_tile, first = product.tiles.start(index); index < chunk.end_tile; index++) {
    int rows = product.tiles.start(index + 1) - first;
    tile.x =
        product.packed_x + (size_t(first) * product.groups + first_group * rows) * kernel.activation_bytes;
    if (chunk.end_tile - chunk.first_tile > 1 && !first_group)
      fetch_outputs(product, first, rows, chunk.panel);
    for (int panel = 0; product.update_count && !first_group && panel < chunk.panels; panel++)
      fetch_updates(product, chunk.panel + panel * chunk.panel_step, index - chunk.first_tile,
                    chunk.end_tile - chunk.first_tile);
    kernel.multiply(rows, tile);
    tile.prefetcher.next += tile.prefetcher.step * tile.groups * kernel.prefetches;
    tile.sums += rows;
    first += rows;
  }
}

// Paces the prefetches of `tiles` tiles, so that together they fetch one group for each group multiplied.
template <class F>
Prefetcher pace(const uint8_t* start, int group_bytes, int tiles) {
  return {start, ceil_div(group_bytes, F::PREFETCHES * tiles)};
}

// Of a panel's first groups.
template <class F>
ALWAYS_INLINE size_t bytes_of(int groups) {
  if constexpr (requires { F::bytes_of; }) return F::bytes_of(groups);
  return size_t(groups) * F::GROUP_BYTES;
}

// Formats that are costly to dequantize do it once for all tiles, in pieces that fit the cache. Meanwhile the
// tiles fetch the next piece.
template <class F>
void multiply_expanded(const Product& product, const ProductChunk& chunk, Tile tile) {
  using Expanded = typename F::Expanded;
  constexpr int GROUPS = EXPANDED_BYTES / Expanded::GROUP_BYTES / F::RUN * F::RUN;
  alignas(64) uint8_t expanded[GROUPS * Expanded::GROUP_BYTES];
  const uint8_t* weights = tile.weights;
  const size_t piece_bytes = bytes_of<F>(smaller(GROUPS, product.groups));
  tile.weights = expanded;
  for (int first = 0; first < product.groups; first += GROUPS) {
    tile.groups = smaller(GROUPS, product.groups - first);
    for (int group = 0; group < tile.groups; group += F::RUN) {
      const uint8_t* run = weights + bytes_of<F>(first + group);
      uint8_t* out = expanded + group * Expanded::GROUP_BYTES;
      if constexpr (requires { F::expand(run, out); }) {
        F::expand(run, out);
      } else {
        F::expand(run, out, tile.groups - group);  // Its last run may be short.
      }
    }
    tile.prefetcher = pace<Expanded>(weights + piece_bytes + bytes_of<F>(first), F::GROUP_BYTES,
                                     chunk.end_tile - chunk.first_tile);
    multiply_tiles(TILE_KERNEL<Expanded>, product, chunk, first, tile);
  }
}

template <class F>
size_t panel_bytes_of(int groups) {
  if constexpr (requires { F::TRAILER_BYTES; }) return bytes_of<F>(groups) + F::TRAILER_BYTES;
  return bytes_of<F>(groups);
}

// Fills `out`, as [panel][row].
template <class F>
NEVER_INLINE void sum_products(const Product& product, const ProductChunk& chunk, void* out) {
  auto* sums = static_cast<Floats(*)[2]>(out);
  constexpr bool HAS_SCALES = requires { F::TRAILER_BYTES; };
  const size_t panel_bytes = panel_bytes_of<F>(product.groups);
  int first_row = product.tiles.start(chunk.first_tile),
      rows = product.tiles.start(chunk.end_tile) - first_row;
  int tiles = chunk.end_tile - chunk.first_tile;
  memset(sums, 0, rows * chunk.panels * sizeof sums[0]);
  Tile tile{.weights = product.weights + chunk.panel * panel_bytes,
            .panel_stride = chunk.panel_step * panel_bytes,
            .panels = chunk.panels,
            .groups = product.groups,
            .sums = sums};
  if constexpr (requires { typename F::Expanded; })
    if (expands<F>(product)) multiply_expanded<F>(product, chunk, tile);
  if constexpr (most_direct_rows<F>() > 0) {
    if (!expands<F>(product)) {
      // One tile streams the weights. Several tiles reuse them, and between them fetch the next panel
      // at an even pace, so that memory and arithmetic overlap.
      int piece = product.groups;
      if constexpr (requires { F::PIECE_GROUPS; }) piece = tiles > 1 ? F::PIECE_GROUPS : piece;
      for (int first = 0; first < product.groups; first += piece) {
        Tile part = tile;
        part.groups = smaller(piece, product.groups - first);
        part.weights += bytes_of<F>(first);
        size_t distance =
            tiles > 1 ? bytes_of<F>(smaller(piece, product.groups)) : PREFETCH_BYTES / chunk.panels;
        part.prefetcher = pace<F>(part.weights + distance, F::GROUP_BYTES, tiles);
        multiply_tiles(TILE_KERNEL<F>, product, chunk, first, part);
      }
    }
  }
  for (int panel = 0; HAS_SCALES && panel < chunk.panels; panel++) {
    const uint8_t* scales = tile.weights + panel * tile.panel_stride + bytes_of<F>(product.groups);
    for (int row = panel * rows; row < (panel + 1) * rows; row++)
      for (int v = 0; v < 2; v++) sums[row][v] *= load(scales + v * sizeof(Floats));
  }
}

template <class F>
void multiply(const Product& product, const ProductChunk& chunk) {
  int first_row = product.tiles.start(chunk.first_tile),
      rows = product.tiles.start(chunk.end_tile) - first_row;
  Floats sums[MAX_BAND_ROWS][2];
  sum_products<F>(product, chunk, sums);
  for (int panel = 0; panel < chunk.panels; panel++)
    finish_rows(product, first_row, rows, chunk.panel + panel * chunk.panel_step, sums + panel * rows);
}

template <class F>
constexpr MatmulKernels matmul_kernels();

template <class F>
inline constexpr MatmulKernels MATMUL_KERNELS = matmul_kernels<F>();

template <class F>
constexpr MatmulKernels matmul_kernels() {
  const MatmulKernels* with_exact_scales = nullptr;
  if constexpr (requires { typename F::WithExactScales::Inputs; })
    with_exact_scales = &MATMUL_KERNELS<typename F::WithExactScales>;
  using Inputs = typename F::Inputs;
  int largest_code = 127;
  if constexpr (requires { Inputs::LARGEST_CODE; }) largest_code = Inputs::LARGEST_CODE;
  return {F::TILE_ROWS,    F::streams,        Inputs::ACTIVATION_BYTES, panel_bytes_of<F>,
          F::pack_weights, F::unpack_channel, pack_activations_for<F>,  multiply<F>,
          sum_products<F>, largest_code,      with_exact_scales};
}

}  // namespace tailrace::TAILRACE_ISA
