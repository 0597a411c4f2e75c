// Paged attention. Scores put positions across the lanes and values put dimensions there, so both
// are summed in one order for every row. A hidden position has weight 0 and changes no sum.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace tailrace::TAILRACE_ISA {

constexpr int BLOCK_VECTORS = BLOCK / LANES;
constexpr int ATTENTION_ROWS = ACCUMULATORS / BLOCK_VECTORS;

// From one slice to the next.
template <class Stored>
constexpr int SLICE = slice_bytes(sizeof(Stored)) / sizeof(Stored);

// Writes up to BLOCK dimensions of one token to `to`, and its scale, if it has one, to `slice`.
template <class Stored>
ALWAYS_INLINE void convert_slice(const float* from, int count, Stored* to, Stored* slice, int token) {
  static_assert(BLOCK == GROUP);
  Floats values[BLOCK_VECTORS];
  UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) values[v] = load_first(from + v * LANES, count - v * LANES);
  if constexpr (sizeof(Stored) == 1) {
    Rounded rounded = round_group(values, 127);
    narrow_group(to, rounded.codes);
    memcpy(slice + BLOCK * BLOCK + token * sizeof(float), &rounded.scale, sizeof(float));
  } else {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
      if (sizeof(Stored) == 2)
        values[v] = min(splat(HALF_MAX), max(splat(-HALF_MAX), values[v]));  // keeps NaN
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

// Stored numbers are read once, from memory, so as many bytes are fetched from `ahead` meanwhile.
template <class Stored, bool FETCHES, int ROWS = ATTENTION_ROWS>
void multiply_block(int rows, const BlockProduct& product, const Stored* b, int count, const Stored* ahead) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return multiply_block<Stored, FETCHES, ROWS - 1>(rows, product, b, count, ahead);
  auto [a, a_stride, out, out_stride, adds] = product;
  Floats sums[ROWS][BLOCK_VECTORS];
  UNROLL for (int row = 0; row < ROWS; row++) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) sums[row][v] =
        adds ? load(out + row * out_stride + v * LANES) : Floats{};
  }
  for (int i = 0; i < count; i++) {
    UNROLL for (size_t line = 0; FETCHES && line < BLOCK; line += 64 / sizeof(Stored))
        __builtin_prefetch(ahead + i * BLOCK + line, 0, 3);
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
      Floats stored = widen(b + i * BLOCK + v * LANES);
      UNROLL for (int row = 0; row < ROWS; row++)
          add_product(sums[row][v], stored, splat(a[row * a_stride + i]));
    }
  }
  UNROLL for (int row = 0; row < ROWS; row++) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) store(out + row * out_stride + v * LANES, sums[row][v]);
  }
}

struct Range {
  int begin, end;
};

// Turns `computed` scores into weights, which are 0 outside `seen`. Writes the maximum and the total.
inline void softmax(float* scores, Range computed, Range seen, float* statistics) {
  for (int i = computed.begin; i < seen.begin && i < computed.end; i++) scores[i] = -INF;
  for (int i = seen.end > computed.begin ? seen.end : computed.begin; i < computed.end; i++) scores[i] = -INF;
  Floats tops = splat(-0x1p127f), total{};  // finite, so that a row that sees nothing gets no NaN
  for (int i = computed.begin; i < computed.end; i += LANES) tops = max(tops, load(scores + i));
  float top = max_of(tops);
  for (int i = computed.begin; i < computed.end; i += LANES) {
    Floats weights = exp_negative(load(scores + i) - top);
    store(scores + i, weights);
    total += weights;
  }
  statistics[0] = top;
  statistics[1] = sum_of(total);
}

// One task's work on one span. Positions and blocks are counted from the start of the span.
template <class Stored>
class SpanAttention {
 public:
  SpanAttention(const AttentionTask& task, int span, float* summaries, float* scratch)
      : task_(task),
        span_(span),
        rows_(task.tokens * task.group),
        padded_(round_up(task.head_dim, BLOCK)),
        seen_{seen_by(0).begin, seen_by(rows_ - 1).end},
        first_block_(seen_.begin / BLOCK),
        end_block_(ceil_div(seen_.end, BLOCK)),
        scores_(scratch),
        queries_(scratch + rows_ * SCORES_STRIDE),
        summaries_(summaries) {}

  void run() {
    scale_queries();
    for (int block = first_block_; block < end_block_; block++) score(block);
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
  bool widens() const { return IS_SCALED || rows_ > 3 * ATTENTION_ROWS; }
  static int slice_at(int dimension) { return dimension / BLOCK * SLICE<Stored>; }

  Range seen_by(int row) const {
    int end = task_.position + row / task_.group + 1 - span_ * SPAN;
    return {end > task_.window ? end - task_.window : 0, end < SPAN ? end : SPAN};
  }

  // Past the last token lies what an earlier owner of the block left, which may not be finite.
  int tokens_in(int block, int blocks) const { return smaller(seen_.end - block * BLOCK, blocks * BLOCK); }

  static const Stored* keys_of(const AttentionTask& task, int span, int block) {
    int index = smaller(span * (SPAN / BLOCK) + block, (task.position + task.tokens - 1) / BLOCK);
    return reinterpret_cast<const Stored*>(task.cache + task.blocks[index] * task.block_stride);
  }

  const Stored* values_of(int block) const { return keys_of(task_, span_, block) + slice_at(padded_); }

  // While a block's keys are read its values are fetched, and while those are read, these.
  const Stored* later_keys_of(int block) const {
    if (span_ + 1 < task_.end_span() || !task_.next) return keys_of(task_, span_ + 1, block);
    return keys_of(*task_.next, task_.next->first_span(), block);
  }

  void scale_queries() {
    for (int row = 0; row < rows_; row++) {
      const float* q = task_.q.row(row / task_.group) + row % task_.group * task_.head_dim;
      for (int d = 0; d < task_.head_dim; d += LANES)
        store(queries_ + row * padded_ + d, load_first(q + d, task_.head_dim - d) * task_.scale);
    }
  }

  template <bool FETCHES, class Number>
  ALWAYS_INLINE void multiply_tiles(BlockProduct product, const Number* b, int count,
                                    const Number* ahead) const {
    for (int left = rows_; left > 0; left -= ATTENTION_ROWS) {
      multiply_block<Number, FETCHES>(left, product, b, count, ahead);
      product.a += ATTENTION_ROWS * product.a_stride;
      product.out += ATTENTION_ROWS * product.out_stride;
    }
  }

  template <bool ARE_KEYS>
  static void widen_slice(const Stored* from, int count, const Stored* ahead, float* to) {
    auto* scales = reinterpret_cast<const float*>(from + BLOCK * BLOCK);
    for (int line = 0; IS_SCALED && line < 2; line++)
      __builtin_prefetch(ahead + BLOCK * BLOCK + 64 * line, 0, 2);
    for (int i = 0; i < count; i++) {
      __builtin_prefetch(ahead + i * BLOCK, 0, 2);
      UNROLL for (int v = 0; v < BLOCK; v += LANES) {
        Floats numbers = widen(from + i * BLOCK + v);
        if constexpr (IS_SCALED) numbers *= ARE_KEYS ? load(scales + v) : splat(scales[i]);
        store(to + i * BLOCK + v, numbers);
      }
    }
  }

  void score(int block) {
    const Stored *keys = keys_of(task_, span_, block), *ahead = values_of(block);
    BlockProduct product{queries_, padded_, scores_ + block * BLOCK, SCORES_STRIDE, false};
    if (!widens()) return multiply_tiles<true>(product, keys, task_.head_dim, ahead);
    for (int d = 0; d < task_.head_dim; d += WIDENED_ROWS, product.a += WIDENED_ROWS, product.adds = true) {
      int count = smaller(WIDENED_ROWS, task_.head_dim - d);
      for (int i = 0; i < count; i += BLOCK)
        widen_slice<true>(keys + slice_at(d + i), BLOCK, ahead + slice_at(d + i), widened_ + i * BLOCK);
      multiply_tiles<false, float>(product, widened_, count, nullptr);
    }
  }

  BlockProduct weighing(int block, int d) const {
    return {scores_ + block * BLOCK, SCORES_STRIDE, summaries_ + d, summary_floats(padded_),
            block > first_block_};
  }

  void weigh(int block) {
    const Stored *values = values_of(block), *ahead = later_keys_of(block);
    for (int d = 0; d < padded_; d += BLOCK)
      multiply_tiles<true>(weighing(block, d), values + slice_at(d), tokens_in(block, 1),
                           ahead + slice_at(d));
  }

  void weigh_widened(int first, int d) {
    for (int block = first; block < smaller(first + WIDENED_BLOCKS, end_block_); block++)
      widen_slice<false>(values_of(block) + slice_at(d), tokens_in(block, 1),
                         later_keys_of(block) + slice_at(d), widened_ + (block - first) * BLOCK * BLOCK);
    multiply_tiles<false, float>(weighing(first, d), widened_, tokens_in(first, WIDENED_BLOCKS), nullptr);
  }

  const AttentionTask& task_;
  const int span_, rows_, padded_;
  const Range seen_;  // by any row
  const int first_block_, end_block_;
  float *const scores_, *const queries_, *const summaries_;
  alignas(64) float widened_[WIDENED_ROWS * BLOCK];
};

template <class Stored>
void summarize(const AttentionTask& task, int span, float* summaries, float* scratch) {
  SpanAttention<Stored>(task, span, summaries, scratch).run();
}

inline void merge_summaries(float* total, const float* next, int rows, int head_dim) {
  const int padded = round_up(head_dim, BLOCK), stride = summary_floats(head_dim);
  for (int row = 0; row < rows; row++, total += stride, next += stride) {
    if (next[padded + 1] == 0) continue;
    if (total[padded + 1] == 0) {
      memcpy(total, next, (padded + 2) * sizeof(float));
      continue;
    }
    float top = total[padded] > next[padded] ? total[padded] : next[padded];
    Floats keep = exp_negative(splat(total[padded] - top)), take = exp_negative(splat(next[padded] - top));
    for (int d = 0; d < padded; d += LANES)
      store(total + d, fma(load(total + d), keep, load(next + d) * take));
    total[padded] = top;
    total[padded + 1] = total[padded + 1] * keep[0] + next[padded + 1] * take[0];
  }
}

}  // namespace tailrace::TAILRACE_ISA
