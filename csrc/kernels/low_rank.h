// LoRA's expand step, which is added to a matmul's accumulators before they are gated or stored.
#pragma once

#include "kernels/tile.h"

namespace tailrace::TAILRACE_ISA {

// Prefetches the LoRA weights a part at a time during the panel's own matmul, which hides the latency.
ALWAYS_INLINE void fetch_updates(const Product& product, int panel, int share, int shares) {
  for (int index = share; index < product.update_count; index += shares) {
    const RankBand& band = product.updates[index].bands[panel];
    for (int at = 0; at < band.ranks * PANEL; at += 16) __builtin_prefetch(band.weights + at, 0, 2);
  }
}

// The place of the first of the update's rows that is not before `row`.
ALWAYS_INLINE int place_of(const RowsUpdate& update, int row) {
  int low = 0, high = update.reduced.rows;
  while (low < high) {
    int middle = (low + high) / 2;
    if (update.rows[middle] < row)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

// Each row's update is summed from zero in the order of the ranks, however many go together.
template <int ROWS>
ALWAYS_INLINE void update_rows(const RowsUpdate& update, const RankBand& band, int place, int first_row,
                               Floats (*sums)[2]) {
  Floats added[ROWS][2] = {};
  const float* reduced = update.reduced.row(place);
  const ptrdiff_t stride = update.reduced.stride;
  for (int rank = 0; rank < band.ranks; rank++) {
    UNROLL for (int v = 0; v < 2; v++) {
      Floats weights = load(band.weights + rank * PANEL + v * LANES);
      UNROLL for (int row = 0; row < ROWS; row++)
          add_product(added[row][v], weights, splat(reduced[row * stride + band.first_ranks[v] + rank]));
    }
  }
  UNROLL for (int row = 0; row < ROWS; row++) {
    UNROLL for (int v = 0; v < 2; v++) sums[update.rows[place + row] - first_row][v] += added[row][v];
  }
}

inline void add_updates(const Product& product, int first_row, int rows, int panel, Floats (*sums)[2]) {
  for (int index = 0; index < product.update_count; index++) {
    const RowsUpdate& update = product.updates[index];
    const RankBand& band = update.bands[panel];
    if (!band.ranks) continue;
    int place = place_of(update, first_row), end = place_of(update, first_row + rows);
    for (; place + 4 <= end; place += 4) update_rows<4>(update, band, place, first_row, sums);
    for (; place < end; place++) update_rows<1>(update, band, place, first_row, sums);
  }
}

}  // namespace tailrace::TAILRACE_ISA
