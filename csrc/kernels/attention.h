// Paged attention with GQA. SIMD lanes hold positions for the scores and dimensions for the values, so every
// row is summed in the same order. A masked position has weight 0 and changes no sum.
#pragma once

#include "kernels/attention_span.h"
#include "kernels/rounding.h"

namespace tailrace::TAILRACE_ISA {

// With more than 8 query rows, their addresses and inputs no longer fit in registers.
constexpr int ATTENTION_ROWS = smaller(8, ACCUMULATORS / BLOCK_VECTORS);

// The stride between consecutive slices of a block.
template <class Stored>
constexpr int SLICE = slice_bytes(sizeof(Stored)) / sizeof(Stored);

// Writes up to BLOCK dimensions of one token to `to`, and its scale, if it has one, to `slice`.
template <class Stored>
ALWAYS_INLINE void convert_slice(const float* from, int count, Stored* to, Stored* slice, int token) {
  static_assert(BLOCK == GROUP);
  Floats values[BLOCK_VECTORS];
  UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) values[v] = load_first(from + v * LANES, count - v * LANES);
  if constexpr (sizeof(Stored) == 1) {
    Rounded rounded = round_group(values);
    narrow_group(to, rounded.codes);
    memcpy(slice + BLOCK * BLOCK + token * sizeof(float), &rounded.scale, sizeof(float));
  } else {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
      if (sizeof(Stored) == 2) values[v] = nan_beyond_half(values[v]);
      narrow(to + v * LANES, values[v]);
    }
  }
}

template <class Stored>
void store_token(const float* key, const float* value, int head_dim, int token, uint8_t* head) {
  auto* keys = reinterpret_cast<Stored*>(head);
  Stored* values = keys + ceil_div(head_dim, BLOCK) * SLICE<Stored>;
  for (int d = 0; d < head_dim; d += BLOCK, keys += SLICE<Stored>, values += SLICE<Stored>) {
    Stored column[BLOCK];
    convert_slice(key + d, head_dim - d, column, keys, token);
    UNROLL for (int i = 0; i < BLOCK; i++) keys[i * BLOCK + token] = column[i];
    convert_slice(value + d, head_dim - d, values + token * BLOCK, values, token);
  }
}

// out[row] += a[row][i] * b[i] for i below `count`, where b[i] and out[row] are BLOCK wide.
struct BlockProduct {
  const float* a;
  ptrdiff_t a_stride;
  float* out;
  ptrdiff_t out_stride;
  bool adds;  // or starts from zero
};

struct NothingAhead {
  ALWAYS_INLINE void fetch(int) const {}
};

// Rows of BLOCK numbers. Bytes are one slice, and are scaled by token: a key's lane, or a value's row.
template <class Number, bool ARE_KEYS = false>
struct NumberRows {
  const Number* data;

  ALWAYS_INLINE Floats at(ptrdiff_t row, int column) const {
    Floats numbers = widen(data + row * BLOCK + column);
    if constexpr (sizeof(Number) == 1) {
      auto* scales = reinterpret_cast<const float*>(data + BLOCK * BLOCK);
      numbers *= ARE_KEYS ? load(scales + column) : splat(scales[row]);
    }
    return numbers;
  }
};

template <class Numbers, class Fetcher, int ROWS = ATTENTION_ROWS>
ALWAYS_INLINE void multiply_block(int rows, const BlockProduct& product, Numbers b, int count,
                                  Fetcher ahead) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return multiply_block<Numbers, Fetcher, ROWS - 1>(rows, product, b, count, ahead);
  // Before Clang 16, a lambda cannot capture a structured binding.
  const float* const a = product.a;
  float* const out = product.out;
  const ptrdiff_t a_stride = product.a_stride, out_stride = product.out_stride;
  const bool adds = product.adds;
  Floats sums[ROWS][BLOCK_VECTORS];
  UNROLL for (int row = 0; row < ROWS; row++) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) sums[row][v] =
        adds ? load(out + row * out_stride + v * LANES) : Floats{};
  }
  auto accumulate = [&](ptrdiff_t i) INLINED {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
      Floats numbers = b.at(i, v * LANES);
      UNROLL for (int row = 0; row < ROWS; row++)
          add_product(sums[row][v], numbers, splat(a[row * a_stride + i]));
    }
  };
  ptrdiff_t i = 0;
  _Pragma("GCC unroll 1") for (; i + 4 <= count; i += 4) {
    ahead.fetch(i);
    UNROLL for (int next = 0; next < 4; next++) accumulate(i + next);
  }
  _Pragma("GCC unroll 1") for (; i < count; i++) accumulate(i);
  UNROLL for (int row = 0; row < ROWS; row++) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) store(out + row * out_stride + v * LANES, sums[row][v]);
  }
}

template <class Numbers, class Fetcher>
NEVER_INLINE void multiply_rows(int rows, BlockProduct product, Numbers b, int count, const Fetcher& ahead) {
  for (; rows > 0; rows -= ATTENTION_ROWS) {
    multiply_block(rows, product, b, count, ahead);
    product.a += ATTENTION_ROWS * product.a_stride;
    product.out += ATTENTION_ROWS * product.out_stride;
  }
}

// Turns `computed` scores into weights, which are 0 outside `seen`. Writes the maximum and the total.
inline void softmax(float* scores, Range computed, Range seen, float* statistics) {
  const float top = masked_maximum(scores, computed, seen);
  Floats total{};
  constexpr int COUNT = smaller(4, BLOCK_VECTORS);
  for (int i = computed.begin; i < computed.end; i += COUNT * LANES) {
    Floats weights[COUNT], sum{};
    UNROLL for (int v = 0; v < COUNT; v++) weights[v] = load(scores + i + v * LANES) - top;
    exp_negative(weights);
    UNROLL for (int v = 0; v < COUNT; v++) store(scores + i + v * LANES, weights[v]),
        sum = v ? sum + weights[v] : weights[v];
    total += sum;
  }
  statistics[0] = top;
  statistics[1] = sum_of(total);
}

template <class Stored>
class SpanAttention : Span {
 public:
  SpanAttention(const AttentionTask& task, int span, float* summaries, float* scratch)
      : Span(task, span),
        scores_(scratch),
        queries_(scratch + rows_ * SCORES_STRIDE),
        summaries_(summaries) {}

  void run(bool has_queries) {
    if (!has_queries) scale_queries();
    for (int block = first_block_; block < end_block_; block++) score(block);
    for (int row = 0; task_.cap && row < rows_; row++)
      cap_scores(scores_ + row * SCORES_STRIDE, {first_block_ * BLOCK, end_block_ * BLOCK}, task_.cap);
    for (int row = 0; row < rows_; row++)
      softmax(scores_ + row * SCORES_STRIDE, {first_block_ * BLOCK, end_block_ * BLOCK}, seen_by(row),
              summaries_ + row * summary_floats(padded_) + padded_);
    if (widens()) {
      for (int d = 0; d < padded_; d += BLOCK)
        for (int block = first_block_; block < end_block_; block += WIDENED_BLOCKS) weigh_widened(block, d);
    } else {
      for (int block = first_block_; block < end_block_; block++) weigh(block);
    }
  }

 private:
  static constexpr bool IS_SCALED = sizeof(Stored) == 1;
  static constexpr int WIDENED_BLOCKS = 4;  // half of an L1 cache
  static constexpr int WIDENED_ROWS = WIDENED_BLOCKS * BLOCK;

  // With many rows it pays to convert the stored numbers once, for all of their tiles.
  bool widens() const { return rows_ > (IS_SCALED ? 1 : 3) * ATTENTION_ROWS; }
  static int slice_at(int dimension) { return dimension / BLOCK * SLICE<Stored>; }

  // Past the last token lies what an earlier owner of the block left, which may not be finite.
  int tokens_in(int block, int blocks) const { return smaller(seen_.end - block * BLOCK, blocks * BLOCK); }

  const Stored* keys_of(int block) const { return reinterpret_cast<const Stored*>(head_in(block)); }
  const Stored* values_of(int block) const { return keys_of(block) + slice_at(padded_); }

  Ahead<Stored> ahead_of(int block, bool are_values, int dimension) const {
    return Span::ahead_of<Stored>(block, are_values, dimension);
  }

  void scale_queries() {
    for (int row = 0; row < rows_; row++) {
      const float* q = query_of(row);
      for (int d = 0; d < task_.head_dim; d += LANES)
        store(queries_ + row * padded_ + d, load_first(q + d, task_.head_dim - d) * task_.scale);
    }
  }

  template <bool ARE_KEYS>
  static void widen_slice(const Stored* from, int count, Ahead<Stored> ahead, float* to) {
    for (int i = 0; i < count; i++) {
      if (i % 4 == 0) ahead.fetch(i);
      UNROLL for (int v = 0; v < BLOCK; v += LANES)
          store(to + i * BLOCK + v, NumberRows<Stored, ARE_KEYS>{from}.at(i, v));
    }
  }

  void score(int block) {
    const Stored* keys = keys_of(block);
    BlockProduct product{queries_, padded_, scores_ + block * BLOCK, SCORES_STRIDE, false};
    // Without scales between them, a head's slices are one run of rows.
    int piece = widens() ? WIDENED_ROWS : IS_SCALED ? BLOCK : task_.head_dim;
    for (int d = 0; d < task_.head_dim; d += piece, product.a += piece, product.adds = true) {
      int count = smaller(piece, task_.head_dim - d);
      if (!widens()) {
        NumberRows<Stored, IS_SCALED> stored{keys + slice_at(d)};
        multiply_rows(rows_, product, stored, count, ahead_of(block, false, d));
        continue;
      }
      for (int i = 0; i < count; i += BLOCK)
        widen_slice<true>(keys + slice_at(d + i), BLOCK, ahead_of(block, false, d + i), widened_ + i * BLOCK);
      multiply_rows(rows_, product, NumberRows<float>{widened_}, count, NothingAhead());
    }
  }

  BlockProduct weighing(int block, int d) const {
    return {scores_ + block * BLOCK, SCORES_STRIDE, summaries_ + d, summary_floats(padded_),
            block > first_block_};
  }

  void weigh(int block) {
    for (int d = 0; d < padded_; d += BLOCK)
      multiply_rows(rows_, weighing(block, d), NumberRows<Stored>{values_of(block) + slice_at(d)},
                    tokens_in(block, 1), ahead_of(block, true, d));
  }

  void weigh_widened(int first, int d) {
    for (int block = first; block < smaller(first + WIDENED_BLOCKS, end_block_); block++)
      widen_slice<false>(values_of(block) + slice_at(d), tokens_in(block, 1), ahead_of(block, true, d),
                         widened_ + (block - first) * BLOCK * BLOCK);
    multiply_rows(rows_, weighing(first, d), NumberRows<float>{widened_}, tokens_in(first, WIDENED_BLOCKS),
                  NothingAhead());
  }

  float *const scores_, *const queries_, *const summaries_;
  alignas(64) float widened_[WIDENED_ROWS * BLOCK];
};

template <class Stored>
void summarize(const AttentionTask& task, int span, float* summaries, float* scratch, bool has_queries) {
  SpanAttention<Stored>(task, span, summaries, scratch).run(has_queries);
}

}  // namespace tailrace::TAILRACE_ISA
