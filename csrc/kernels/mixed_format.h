// A gated matrix whose gate and up halves differ in format. Each half has ordinary panels of its own, so one
// panel of each stands for two gated panels, and the even one of those does the work of both.
#pragma once

#include "kernels/matmul.h"

namespace tailrace::TAILRACE_ISA {

struct MixedFormat {
  // The matrix sets the sizes, from those of its halves.
  static constexpr MatmulKernels kernels() {
    return {.streams = [](int) { return 1; }, .pack_activations = pack, .multiply = multiply};
  }

 private:
  static const MixedHalf& half_of(const Product& product, int half) {
    return reinterpret_cast<const MixedHalf*>(product.weights)[half];
  }

  static Product product_of(Product product, int half) {
    const MixedHalf &gate = half_of(product, 0), &own = half_of(product, half);
    product.packed_x +=
        half * size_t(product.tiles.rows) * gate.groups * gate.kernels->activation_group_bytes;
    product.weights = own.weights;
    product.groups = own.groups;
    product.gated = false;
    product.update_count = 0;
    return product;
  }

  static void pack(const Product& product, int tile) {
    for (int half = 0; half < 2; half++)
      half_of(product, half).kernels->pack_activations(product_of(product, half), tile);
  }

  static void multiply(const Product& product, const ProductChunk& chunk) {
    if (chunk.panel % 2) return;
    Floats sums[2][MAX_BAND_ROWS][2];
    for (int half = 0; half < 2; half++)
      half_of(product, half)
          .kernels->sum_products(product_of(product, half),
                                 {chunk.first_tile, chunk.end_tile, chunk.panel / 2, 0, 1}, sums[half]);
    int first_row = product.tiles.start(chunk.first_tile),
        rows = product.tiles.start(chunk.end_tile) - first_row;
    for (int row = 0; row < rows; row++) {
      Floats second_gate = sums[0][row][1];
      sums[0][row][1] = sums[1][row][0];
      sums[1][row][0] = second_gate;
    }
    for (int i = 0; i < 2 && (chunk.panel + i) * LANES < product.y.columns; i++)
      finish_rows(product, first_row, rows, chunk.panel + i, sums[i]);
  }
};

}  // namespace tailrace::TAILRACE_ISA
