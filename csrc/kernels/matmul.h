// Matrix products over packed panels. Output channels lie across the lanes and activations are
// broadcast, so each output is summed in input order whatever the number of rows.
#pragma once

#include "kernels/float_formats.h"
#include "kernels/rowwise.h"

namespace tailrace::TAILRACE_ISA {

constexpr int STREAM_PREFETCH_BYTES = 2048;

template <class F>
void pack_activations(const Product& product, int tile) {
  int first = product.tiles.start(tile), height = product.tiles.start(tile + 1) - first;
  int inputs = product.x.columns;
  uint8_t* packed = product.packed_x + size_t(first) * product.groups * F::ACTIVATION_BYTES;
  for (int row = 0; row < height; row++) {
    const float* x = product.x.row(first + row);
    float scale = product.norm ? inverse_rms(x, inputs, product.epsilon) : 1;
    for (int group = 0; group < product.groups; group++) {
      Floats values[GROUP / LANES];
      UNROLL for (int i = 0; i < GROUP / LANES; i++) {
        int at = group * GROUP + i * LANES;
        values[i] = load_first(x + at, inputs - at);
        if (product.norm) values[i] = values[i] * scale * load_first(product.norm + at, inputs - at);
      }
      F::pack_group(values, packed + (size_t(group) * height + row) * F::ACTIVATION_BYTES);
    }
  }
}

// Adds the bias, gates, adds the residual, and stores.
inline void finish_rows(const Product& product, int first_row, int rows, int panel, const Floats (*sums)[2]) {
  int vectors = product.gated ? 1 : 2;
  for (int row = 0; row < rows; row++) {
    Floats out[2] = {sums[row][0], sums[row][1]};
    if (product.bias)
      for (int v = 0; v < 2; v++) out[v] += load(product.bias + panel * PANEL + v * LANES);
    if (product.gated) out[0] = silu(out[0]) * out[1];
    for (int v = 0; v < vectors; v++) {
      int column = (panel * vectors + v) * LANES, left = product.y.columns - column;
      if (product.residual.data) out[v] += load_first(product.residual.row(first_row + row) + column, left);
      store_first(product.y.row(first_row + row) + column, out[v], left);
    }
  }
}

template <class F, int ROWS = F::TILE_ROWS>
void multiply_tile(int rows, const uint8_t* weights, const uint8_t* x, int groups, Prefetcher prefetcher,
                   Floats (*out)[2]) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return multiply_tile<F, ROWS - 1>(rows, weights, x, groups, prefetcher, out);
  Floats sums[ROWS][2];
  UNROLL for (int row = 0; row < ROWS; row++) sums[row][0] = sums[row][1] = Floats{};
  for (int group = 0; group < groups; group++) {
    F::accumulate(weights, x, sums, prefetcher);
    weights += F::GROUP_BYTES;
    x += ROWS * F::ACTIVATION_BYTES;
  }
  UNROLL for (int row = 0; row < ROWS; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

template <class F>
void multiply(const Product& product, int first_tile, int end_tile, int panel) {
  size_t panel_bytes = size_t(product.groups) * F::GROUP_BYTES;
  const uint8_t* weights = product.weights + panel * panel_bytes;
  int tiles = end_tile - first_tile;
  // One tile streams the weights. Several tiles reuse them, and between them fetch the next panel
  // at an even pace, so that memory and arithmetic overlap.
  Prefetcher prefetcher{weights + (tiles == 1 ? STREAM_PREFETCH_BYTES : panel_bytes), ceil_div(64, tiles)};
  for (int tile = first_tile; tile < end_tile; tile++) {
    int first = product.tiles.start(tile), rows = product.tiles.start(tile + 1) - first;
    const uint8_t* x = product.packed_x + size_t(first) * product.groups * F::ACTIVATION_BYTES;
    Floats sums[F::TILE_ROWS][2];
    multiply_tile<F>(rows, weights, x, product.groups, prefetcher, sums);
    finish_rows(product, first, rows, panel, sums);
    prefetcher.next += panel_bytes / 64 * prefetcher.step;
  }
}

template <class F>
constexpr MatmulKernels matmul_kernels() {
  return {F::TILE_ROWS,      F::ACTIVATION_BYTES, F::GROUP_BYTES, F::pack_weights,
          F::unpack_channel, pack_activations<F>, multiply<F>};
}

}  // namespace tailrace::TAILRACE_ISA
