// Paged attention. Scores put positions across the lanes and values put dimensions there, so both
// are summed in one order for every row. A hidden position has weight 0 and changes no sum.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace tailrace::TAILRACE_ISA {

constexpr int BLOCK_VECTORS = BLOCK / LANES;
constexpr int ATTENTION_ROWS = ACCUMULATORS / BLOCK_VECTORS;

template <class Stored>
void store_token(const float* key, const float* value, int head_dim, int token, uint8_t* head) {
  auto convert = [](const float* from, int count, Stored* to) {
    Floats vector = load_first(from, count);
    if (sizeof(Stored) == 2) vector = min(splat(HALF_MAX), max(splat(-HALF_MAX), vector));  // keeps NaN
    narrow(to, vector);
  };
  auto* keys = reinterpret_cast<Stored*>(head);
  Stored* values = keys + head_dim * BLOCK;
  for (int d = 0; d < round_up(head_dim, BLOCK); d += LANES) {
    Stored lanes[LANES];
    convert(key + d, head_dim - d, lanes);
    for (int i = 0; i < LANES && d + i < head_dim; i++) keys[(d + i) * BLOCK + token] = lanes[i];
    convert(value + d, head_dim - d, values + (d / BLOCK * BLOCK + token) * BLOCK + d % BLOCK);
  }
}

// sums[row] += a[row][i] * b[i] for i below `count`, where b[i] is BLOCK wide.
// Meanwhile fetches as many bytes from `ahead`.
template <int ROWS, class Stored>
ALWAYS_INLINE void accumulate_block(const float* a, ptrdiff_t stride, const Stored* b, int count,
                                    const Stored* ahead, Floats (&sums)[ROWS][BLOCK_VECTORS]) {
  _Pragma("GCC unroll 2") for (int i = 0; i < count; i++) {
    UNROLL for (size_t line = 0; line < BLOCK; line += 64 / sizeof(Stored))
        __builtin_prefetch(ahead + i * BLOCK + line, 0, 3);
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
      Floats stored = widen(b + i * BLOCK + v * LANES);
      UNROLL for (int row = 0; row < ROWS; row++) sums[row][v] =
          fma(stored, splat(a[row * stride + i]), sums[row][v]);
    }
  }
}

template <int ROWS>
ALWAYS_INLINE void store_sums(const Floats (&sums)[ROWS][BLOCK_VECTORS], float* to, ptrdiff_t stride) {
  UNROLL for (int row = 0; row < ROWS; row++) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) store(to + row * stride + v * LANES, sums[row][v]);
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

template <class Stored, int ROWS = ATTENTION_ROWS>
void summarize_rows(int rows, const AttentionTask& task, int span, int first_row, const float* queries,
                    float* summaries) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return summarize_rows<Stored, ROWS - 1>(rows, task, span, first_row, queries, summaries);
  const int head_dim = task.head_dim, padded = round_up(head_dim, BLOCK), stride = summary_floats(head_dim);

  // Positions are counted from the start of the span.
  auto seen_by = [&](int row) {
    int end = task.position + (first_row + row) / task.group + 1 - span * SPAN;
    return Range{end > task.window ? end - task.window : 0, end < SPAN ? end : SPAN};
  };
  const int end = seen_by(ROWS - 1).end;
  const int first_block = seen_by(0).begin / BLOCK, end_block = ceil_div(end, BLOCK);
  const int last_block = (task.position + task.tokens - 1) / BLOCK - span * (SPAN / BLOCK);
  auto keys_of = [&](int block) {
    int id = task.blocks[span * (SPAN / BLOCK) + (block < last_block ? block : last_block)];
    return reinterpret_cast<const Stored*>(task.cache + id * task.block_stride);
  };
  auto values_of = [&](int block, int dimension) { return keys_of(block) + (head_dim + dimension) * BLOCK; };

  alignas(64) float scores[ROWS][SPAN];
  for (int block = first_block; block < end_block; block++) {
    Floats sums[ROWS][BLOCK_VECTORS] = {};
    const Stored* ahead = block + 1 < end_block ? keys_of(block + 1) : values_of(first_block, 0);
    accumulate_block(queries, head_dim, keys_of(block), head_dim, ahead, sums);
    store_sums(sums, scores[0] + block * BLOCK, SPAN);
  }
  for (int row = 0; row < ROWS; row++)
    softmax(scores[row], {first_block * BLOCK, end_block * BLOCK}, seen_by(row),
            summaries + row * stride + padded);

  for (int d = 0; d < padded; d += BLOCK) {
    Floats sums[ROWS][BLOCK_VECTORS] = {};
    for (int block = first_block; block < end_block; block++) {
      // Stops at the last token: past it lies what an earlier owner of the block left.
      int tokens = end - block * BLOCK < BLOCK ? end - block * BLOCK : BLOCK;
      const Stored* ahead = d + BLOCK < padded ? values_of(block, d + BLOCK) : keys_of(block + SPAN / BLOCK);
      accumulate_block(scores[0] + block * BLOCK, SPAN, values_of(block, d), tokens, ahead, sums);
    }
    store_sums(sums, summaries + d, stride);
  }
}

template <class Stored>
void summarize(const AttentionTask& task, int span, float* summaries, float* queries) {
  int rows = task.tokens * task.group, head_dim = task.head_dim;
  RowTiles tiles{rows, ceil_div(rows, ATTENTION_ROWS)};
  for (int tile = 0; tile < tiles.count; tile++) {
    int first = tiles.start(tile), height = tiles.start(tile + 1) - first;
    for (int row = 0; row < height; row++) {
      const float* q = task.q.row((first + row) / task.group) + (first + row) % task.group * head_dim;
      for (int d = 0; d < head_dim; d += LANES)
        store_first(queries + row * head_dim + d, load_first(q + d, head_dim - d) * task.scale, head_dim - d);
    }
    summarize_rows<Stored>(height, task, span, first, queries, summaries + first * summary_floats(head_dim));
  }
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
