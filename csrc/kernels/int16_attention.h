// Paged attention on 16-bit integers. Queries and softmax weights are rounded too, so every sum is exact.
//
// A slice is [pair][BLOCK]: pairs of dimensions for each token's key, or pairs of tokens for each dimension
// of the values. After the slices, each token has a word with its key's and its value's scale in bfloat16.
#pragma once

#include "kernels/attention_span.h"
#include "kernels/int16_rounding.h"

namespace tailrace::TAILRACE_ISA {

class Int16Attention : Span {
 public:
  static void store_token(const float* key, const float* value, int head_dim, int token, uint8_t* head) {
    const int slices = ceil_div(head_dim, BLOCK);
    auto* keys = reinterpret_cast<int32_t*>(head);
    auto* values = reinterpret_cast<int16_t*>(keys + slices * SLICE + token % PAIRS * BLOCK) + token / PAIRS;
    const float key_scale = stored_scale(int16_scale(key, head_dim, INT16_MAX));
    const float value_scale = stored_scale(int16_scale(value, head_dim, LARGEST_VALUE));
    keys[2 * slices * SLICE + token] = bits_of(key_scale) | bits_of(value_scale) >> 16;
    const float key_inverse = inverse_of(key_scale), value_inverse = inverse_of(value_scale);
    for (int d = 0; d < head_dim; d += BLOCK, keys += SLICE, values += 2 * SLICE) {
      int32_t key_pairs[PAIRS], value_pairs[PAIRS];
      round_to_pairs(key + d, head_dim - d, key_inverse, key_pairs);
      round_to_pairs(value + d, head_dim - d, value_inverse, value_pairs);
      // Another thread may be storing the other token of a pair, so each half is written by itself.
      UNROLL for (int i = 0; i < PAIRS; i++) {
        keys[i * BLOCK + token] = key_pairs[i];
        values[2 * i] = value_pairs[i];
        values[2 * (PAIRS + i)] = value_pairs[i] >> 16;
      }
    }
  }

  static void summarize(const AttentionTask& task, int span, float* summaries, float* scratch,
                        bool has_queries) {
    Int16Attention self(task, span, scratch);
    const RowTiles tiles{self.rows_, ceil_div(self.rows_, TILE_ROWS)};
    for (int tile = 0; tile < tiles.count; tile++) {
      const Range rows{tiles.start(tile), tiles.start(tile + 1)};
      if (!has_queries) self.round_queries(rows);
      self.attend(rows, summaries + rows.begin * summary_floats(task.head_dim), tile == tiles.count - 1);
    }
  }

 private:
  static constexpr int SLICE = PAIRS * BLOCK, TILE_ROWS = ACCUMULATORS / 2;
  // A span's weighted values fit 32 bits, since its weights sum to at most LARGEST_TOTAL before rounding.
  static constexpr int LARGEST_VALUE = 8191, LARGEST_TOTAL = INT32_MAX / LARGEST_VALUE - SPAN;

  // out[row] = a[row] times the slices, scaled by row or else by column. `a` is [slice][row][pair].
  struct SliceProduct {
    const int32_t* a;
    int slices;
    const float *row_scales, *column_scales;
    float* out;
    ptrdiff_t out_stride;
  };

  Int16Attention(const AttentionTask& task, int span, float* scratch)
      : Span(task, span),
        slices_(padded_ / BLOCK),
        queries_(reinterpret_cast<int32_t*>(scratch)),
        query_scales_(scratch + rows_ * padded_ / 2) {
    const size_t scales_at = 2 * slices_ * SLICE * sizeof(int32_t);
    for (int block = 0; block < next_count_; block++)
      for (int line = 0; line < 2; line++) __builtin_prefetch(next_[block] + scales_at + 64 * line, 0, 2);
    for (int at = first_block_ * BLOCK; at < end_block_ * BLOCK; at += LANES) {
      // Past the last token lies what an earlier owner of the block left, which may not be finite.
      Words both = load<Words>(head_in(at / BLOCK) + scales_at + at % BLOCK * sizeof(int32_t));
      both &= Words(lane_numbers() + at < seen_.end);
      store(key_scales_ + at, Floats(both & 0xffff0000u));
      store(value_scales_ + at, Floats(both << 16));
    }
  }

  // Rounded up to a bfloat16, so that the codes stay within their limits.
  static ALWAYS_INLINE float stored_scale(float scale) {
    return float_from_bits(scale < INF ? (bits_of(scale) + 0xffff) & 0xffff0000u : 0x7fc00000u);
  }

  void round_queries(Range rows) {
    const int height = rows.end - rows.begin;
    for (int row = rows.begin; row < rows.end; row++) {
      const float* q = query_of(row);
      const float scale = int16_scale(q, task_.head_dim, INT16_MAX);
      const float inverse = __builtin_copysignf(inverse_of(scale), task_.scale);
      int32_t* to = queries_ + (rows.begin * slices_ + row - rows.begin) * PAIRS;
      for (int d = 0; d < padded_; d += BLOCK, to += height * PAIRS)
        round_to_pairs(q + d, task_.head_dim - d, inverse, to);
      // It is never 0, which would make NaN of a masked score.
      query_scales_[row] = scale * __builtin_fabsf(task_.scale) + 0x1p-126f;
    }
  }

  // `slice(i)` gives a slice, and `ahead(i)` what to prefetch beside it.
  template <int ROWS, class Slice, class AheadOf>
  static ALWAYS_INLINE void multiply(const SliceProduct& product, Slice slice, AheadOf ahead, bool fetches) {
    for (int column = 0; column < BLOCK; column += 2 * LANES, fetches = false) {
      Ints sums[ROWS][2] = {};
      const int32_t* a = product.a;
      for (int index = 0; index < product.slices; index++, a += (ROWS - 1) * PAIRS) {
        const int32_t* b = slice(index) + column;
        if (fetches) {
          const Ahead<Half> streams = ahead(index);
          UNROLL for (int row = 0; row < BLOCK; row += 4) streams.fetch(row);
        }
        _Pragma("GCC unroll 1") for (int step = 0; step < PAIRS; step += 4) {
          UNROLL for (int i = 0; i < 4; i++, a++, b += BLOCK) {
            const Ints low = load<Ints>(b), high = load<Ints>(b + LANES);
            UNROLL for (int row = 0; row < ROWS; row++) {
              const Ints pair = Ints{} + a[row * PAIRS];
              add_int16_products(sums[row][0], low, pair);
              add_int16_products(sums[row][1], high, pair);
            }
          }
        }
      }
      auto [_, slices, row_scales, column_scales, out, stride] = product;
      UNROLL for (int i = 0; i < 2 * ROWS; i++) {
        const int row = i / 2, at = column + i % 2 * LANES;
        const Floats scale = row_scales ? splat(row_scales[row]) : load(column_scales + at);
        store(out + row * stride + at, to_floats(sums[row][i % 2]) * scale);
      }
    }
  }

  const int32_t* slice_of(int block, int index) const {
    return reinterpret_cast<const int32_t*>(head_in(block)) + index * SLICE;
  }

  template <int ROWS = TILE_ROWS>
  NEVER_INLINE void score(int rows, const int32_t* queries, Range blocks, bool fetches) {
    if constexpr (ROWS > 1)
      if (rows < ROWS) return score<ROWS - 1>(rows, queries, blocks, fetches);
    for (int block = blocks.begin; block < blocks.end; block++) {
      const int32_t* keys = slice_of(block, 0);
      multiply<ROWS>(
          {queries, slices_, nullptr, key_scales_ + block * BLOCK, scores_ + block * BLOCK, SCORES_STRIDE},
          [&](int index) INLINED { return keys + index * SLICE; },
          [&](int index) INLINED { return ahead_of<Half>(block, false, index * BLOCK); }, fetches);
    }
  }

  template <int ROWS = TILE_ROWS>
  NEVER_INLINE void weigh(int rows, float* summaries, Range blocks, bool fetches) {
    if constexpr (ROWS > 1)
      if (rows < ROWS) return weigh<ROWS - 1>(rows, summaries, blocks, fetches);
    for (int d = 0; d < padded_; d += BLOCK) {
      multiply<ROWS>(
          {weights_, blocks.end - blocks.begin, weight_scales_, nullptr, summaries + d,
           summary_floats(padded_)},
          [&](int index) INLINED { return slice_of(blocks.begin + index, slices_ + d / BLOCK); },
          [&](int index) INLINED { return ahead_of<Half>(blocks.begin + index, true, d); }, fetches);
    }
  }

  // 2^x for x <= 0, to 3 parts in 10^6: exactly 1 at 0, and exactly 0 from -127 down.
  static ALWAYS_INLINE Floats power_of_two(Floats x) {
    x = max(splat(-127.f), x);  // keeps NaN
    const Floats shifted = x + (ROUNDER + 127), rest = x - (shifted - (ROUNDER + 127));
    Floats series = splat(9.582853e-3f);
    constexpr float COEFFICIENTS[] = {5.590643e-2f, 0.24024099f, 0.69312419f, 1};
    UNROLL for (float coefficient : COEFFICIENTS) series = fma(series, rest, splat(coefficient));
    return series * Floats(Words(shifted) << 23);
  }

  // Turns scores into softmax weights times their values' scales, and writes the row's maximum score and sum
  // of weights. Returns the scale for rounding them.
  ALWAYS_INLINE float softmax(float* scores, Range computed, float top, float scale,
                              float* statistics) const {
    const Floats factor = splat(scale * 1.44269504f);
    Floats totals{}, sums{}, tops{};
    for (int at = computed.begin; at < computed.end; at += 2 * LANES) {
      Floats weights[2], scaled[2];
      UNROLL for (int v = 0; v < 2; v++) {
        weights[v] = power_of_two((load(scores + at + v * LANES) - top) * factor);
        store(scores + at + v * LANES, scaled[v] = weights[v] * load(value_scales_ + at + v * LANES));
      }
      totals += weights[0] + weights[1];
      sums += scaled[0] + scaled[1];
      tops = max(tops, max(scaled[0], scaled[1]));
    }
    statistics[0] = top * scale;
    statistics[1] = sum_of(totals);
    const float by_top = max_of(tops) * (1.f / INT16_MAX), by_sum = sum_of(sums) * (1.f / LARGEST_TOTAL);
    return by_top > by_sum ? by_top : by_sum;
  }

  void attend(Range rows, float* summaries, bool fetches) {
    const int height = rows.end - rows.begin, end = seen_by(rows.end - 1).end;
    const int first = seen_by(rows.begin).begin / BLOCK;
    const Range blocks{first, end > first * BLOCK ? ceil_div(end, BLOCK) : first};
    const Range computed{blocks.begin * BLOCK, blocks.end * BLOCK};
    score(height, queries_ + rows.begin * slices_ * PAIRS, blocks, fetches);
    // Each stage ends in a slow reduction, so all rows go through one stage before the next.
    float tops[TILE_ROWS], scales[TILE_ROWS];
    for (int row = 0; row < height; row++) {
      float* scores = scores_ + row * SCORES_STRIDE;
      scales[row] = query_scales_[rows.begin + row];
      if (task_.cap) {
        for (int at = computed.begin; at < computed.end; at += LANES)
          store(scores + at, soft_cap(load(scores + at) * scales[row], task_.cap));
        scales[row] = 1;
      }
      tops[row] = masked_maximum(scores, computed, seen_by(rows.begin + row));
    }
    for (int row = 0; row < height; row++)
      weight_scales_[row] = softmax(scores_ + row * SCORES_STRIDE, computed, tops[row], scales[row],
                                    summaries + row * summary_floats(padded_) + padded_);
    for (int row = 0; row < height; row++) {
      const float inverse = inverse_of(weight_scales_[row]);
      int32_t* to = weights_ + row * PAIRS;
      for (int at = computed.begin; at < computed.end; at += BLOCK, to += height * PAIRS)
        round_to_pairs(scores_ + row * SCORES_STRIDE + at, BLOCK, inverse, to);
    }
    weigh(height, summaries, blocks, fetches);
  }

  const int slices_;
  int32_t* const queries_;  // by tile, as a SliceProduct takes them
  float* const query_scales_;
  alignas(64) float key_scales_[SPAN], value_scales_[SPAN];
  // These are for one tile of rows, so that they stay in the L1 cache.
  alignas(64) float scores_[TILE_ROWS * SCORES_STRIDE];
  alignas(64) int32_t weights_[TILE_ROWS * SPAN / 2];
  float weight_scales_[TILE_ROWS];
};

}  // namespace tailrace::TAILRACE_ISA
