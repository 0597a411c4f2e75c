// MLA and sparse attention, over cached rows that may be scattered. Many query heads share each key, so the
// heads lie across the SIMD lanes and the cached values are broadcast. The lanes are independent.
#pragma once

#include "kernels/kernels.h"
#include "kernels/rounding.h"

namespace tailrace::TAILRACE_ISA {

template <class Stored>
void store_row(const float* row, int count, uint8_t* to) {
  for (int i = 0; i < count; i += LANES) {
    Floats values = load_first(row + i, count - i);
    if (sizeof(Stored) == 2) values = nan_beyond_half(values);
    Stored numbers[LANES];
    narrow(numbers, values);
    memcpy(to + i * sizeof(Stored), numbers, smaller(LANES, count - i) * sizeof(Stored));
  }
}

// One task, a tile of positions at a time. A band is the heads that fill VECTORS vectors.
template <class Stored, int VECTORS>
class CachedRows {
 public:
  CachedRows(const RowsTask& task, float* scratch)
      : task_(task),
        bands_(ceil_div(task.heads, BAND)),
        stride_(row_tile_stride(task.key_width, task.value_width)),
        sums_size_((round_up(task.value_width, MOST_PRODUCT_ROWS) + 2) * BAND),
        keys_(scratch),
        values_(keys_ + ROW_TILE * stride_),
        queries_(values_ + ROW_TILE * stride_),
        sums_(queries_ + bands_ * task.key_width * BAND) {
    for (int head = 0; head < bands_ * BAND; head++) {
      float* column = queries_of(head / BAND) + head % BAND;
      const float* q = task.q + smaller(head, task.heads - 1) * task.key_width;
      for (int d = 0; d < task.key_width; d++) column[d * BAND] = q[d] * task.scale;
    }
  }

  void attend() {
    memset(sums_, 0, bands_ * sums_size_ * sizeof(float));
    for (int band = 0; band < bands_; band++)
      for (int i = 0; i < BAND; i++) tops_of(band)[i] = -0x1p127f;
    const bool overlaps = task_.value_start == task_.key_start && task_.value_width <= task_.key_width;
    for (int first = 0; first < task_.count; first += ROW_TILE) {
      int count = smaller(ROW_TILE, task_.count - first);
      widen_tile(first, count, task_.key_start, task_.key_width, keys_);
      if (!overlaps) widen_tile(first, count, task_.value_start, task_.value_width, values_);
      for (int band = 0; band < bands_; band++) {
        Floats kept[VECTORS];
        score_tile(band, count);
        weigh(band, count, kept);
        for (int d = 0; d < task_.value_width; d += ROWS)
          multiply<true>((overlaps ? keys_ : values_) + d, scores_, count, kept, sums_of(band) + d * BAND);
      }
    }
    for (int head = 0; head < task_.heads; head++) {
      const float* column = sums_of(head / BAND) + head % BAND;
      float inverse = 1 / tops_of(head / BAND)[BAND + head % BAND];
      for (int d = 0; d < task_.value_width; d++)
        task_.out[head * task_.value_width + d] = column[d * BAND] * inverse;
    }
  }

  void score(const float* weights) {
    for (int first = 0; first < task_.count; first += ROW_TILE) {
      int count = smaller(ROW_TILE, task_.count - first);
      Floats totals[ROW_TILE] = {};
      widen_tile(first, count, task_.key_start, task_.key_width, keys_);
      for (int head = 0; head < task_.heads; head += LANES) {
        if (head % BAND == 0) score_tile(head / BAND, count);
        Floats weight = load_first(weights + head, task_.heads - head);
        for (int i = 0; i < count; i++)
          totals[i] = fma(max(Floats{}, load(scores_ + i * BAND + head % BAND)), weight, totals[i]);
      }
      for (int i = 0; i < count; i++) task_.out[first + i] = sum_of(totals[i]);
    }
  }

 private:
  static constexpr int BAND = VECTORS * LANES, ROWS = MOST_PRODUCT_ROWS / VECTORS;

  float* queries_of(int band) const { return queries_ + band * task_.key_width * BAND; }
  float* sums_of(int band) const { return sums_ + band * sums_size_; }
  // The online softmax's state: the running maxima, and then the running sums.
  float* tops_of(int band) const { return sums_of(band + 1) - 2 * BAND; }

  void widen_tile(int first, int count, int start, int width, float* to) const {
    for (int row = first; row < first + count; row++, to += stride_) {
      auto* from = reinterpret_cast<const Stored*>(task_.rows[row]) + start;
      auto* ahead =
          reinterpret_cast<const Stored*>(task_.rows[smaller(row + ROW_TILE, task_.count - 1)]) + start;
      int d = 0;
      for (; d + LANES <= width; d += LANES) {
        if (d * sizeof(Stored) % 64 == 0) __builtin_prefetch(ahead + d, 0, 2);
        store(to + d, widen(from + d));
      }
      if (d == width) continue;
      Stored rest[LANES] = {};
      memcpy(rest, from + d, (width - d) * sizeof(Stored));
      store(to + d, widen(rest));
    }
  }

  // out[row] = kept * out[row] + the sum of tile[i][row] * b[i], or else just that of tile[row][i] * b[i].
  // Rows past the tile's last position or dimension are computed from leftovers, and never read.
  template <bool OVER_POSITIONS>
  NEVER_INLINE void multiply(const float* tile, const float* b, int count, const Floats* kept,
                             float* out) const {
    const ptrdiff_t stride = stride_;
    Floats sums[ROWS][VECTORS];
    UNROLL for (int i = 0; i < ROWS * VECTORS; i++) sums[i / VECTORS][i % VECTORS] =
        OVER_POSITIONS ? load(out + i * LANES) * kept[i % VECTORS] : Floats{};
    _Pragma("GCC unroll 2") for (const float* end = b + count * BAND; b != end; b += BAND) {
      Floats lanes[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) lanes[v] = load(b + v * LANES);
      UNROLL for (int row = 0; row < ROWS; row++) {
        Floats number = splat(tile[OVER_POSITIONS ? row : row * stride]);
        UNROLL for (int v = 0; v < VECTORS; v++) add_product(sums[row][v], lanes[v], number);
      }
      tile += OVER_POSITIONS ? stride : 1;
    }
    UNROLL for (int i = 0; i < ROWS * VECTORS; i++) store(out + i * LANES, sums[i / VECTORS][i % VECTORS]);
  }

  void score_tile(int band, int count) {
    for (int i = 0; i < count; i += ROWS)
      multiply<false>(keys_ + i * stride_, queries_of(band), task_.key_width, nullptr, scores_ + i * BAND);
  }

  // The online softmax step: turns the tile's scores into weights. `kept` rescales the earlier tiles' sums.
  void weigh(int band, int count, Floats (&kept)[VECTORS]) {
    float *tops = tops_of(band), *totals = tops + BAND;
    Floats top[VECTORS], total[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) {
      top[v] = load(tops + v * LANES);
      for (int i = 0; i < count; i++) top[v] = max(top[v], load(scores_ + i * BAND + v * LANES));
      kept[v] = load(tops + v * LANES) - top[v];
    }
    exp_negative(kept);
    UNROLL for (int v = 0; v < VECTORS; v++) total[v] = load(totals + v * LANES) * kept[v];
    for (float* at = scores_; at < scores_ + count * BAND; at += BAND) {
      Floats weights[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) weights[v] = load(at + v * LANES) - top[v];
      exp_negative(weights);
      UNROLL for (int v = 0; v < VECTORS; v++) store(at + v * LANES, weights[v]), total[v] += weights[v];
    }
    UNROLL for (int v = 0; v < VECTORS; v++) store(tops + v * LANES, top[v]),
        store(totals + v * LANES, total[v]);
  }

  const RowsTask& task_;
  const int bands_, stride_, sums_size_;
  float *const keys_, *const values_, *const queries_, *const sums_;
  alignas(64) float scores_[ROW_TILE * BAND];
};

template <class Stored>
constexpr RowKernels row_kernels() {
  return {
      store_row<Stored>,
      [](const RowsTask& task, float* scratch) {
        task.heads > LANES ? CachedRows<Stored, 2>(task, scratch).attend()
                           : CachedRows<Stored, 1>(task, scratch).attend();
      },
      [](const RowsTask& task, const float* weights, float* scratch) {
        task.heads > LANES ? CachedRows<Stored, 2>(task, scratch).score(weights)
                           : CachedRows<Stored, 1>(task, scratch).score(weights);
      },
  };
}

}  // namespace tailrace::TAILRACE_ISA
