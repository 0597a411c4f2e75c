// What paged attention does with a span of positions, whatever the KV cache's type: masks, prefetches,
// merges.
#pragma once

#include "kernels/kernels.h"
#include "kernels/rowwise.h"

namespace tailrace::TAILRACE_ISA {

constexpr int BLOCK_VECTORS = BLOCK / LANES, SPAN_BLOCKS = SPAN / BLOCK;

// Prefetch pointers into the next span. While one slice of this span is read, a quarter of a slice is
// prefetched from each, since several streams get more memory bandwidth than one.
template <class Stored>
struct Ahead {
  static constexpr int STREAMS = 4, SLICE_SHARE = slice_bytes(sizeof(Stored)) / STREAMS;
  const uint8_t* streams[STREAMS];

  // For rows `row` to `row + STREAMS` of the slices.
  ALWAYS_INLINE void fetch(int row) const {
    UNROLL for (const uint8_t* stream : streams) {
      UNROLL for (int line = 0; line < SLICE_SHARE * STREAMS / BLOCK; line += 64)
          __builtin_prefetch(stream + unsigned(row) * SLICE_SHARE / BLOCK + line, 0, 2);
    }
  }
};

struct Range {
  int begin, end;
};

inline void cap_scores(float* scores, Range computed, float cap) {
  for (int i = computed.begin; i < computed.end; i += LANES)
    store(scores + i, soft_cap(load(scores + i), cap));
}

// Sets the `computed` scores outside `seen` to minus infinity, and returns the largest of the others.
ALWAYS_INLINE float masked_maximum(float* scores, Range computed, Range seen) {
  for (int i = computed.begin; i < seen.begin && i < computed.end; i++) scores[i] = -INF;
  for (int i = seen.end > computed.begin ? seen.end : computed.begin; i < computed.end; i++) scores[i] = -INF;
  Floats tops = splat(-0x1p127f);  // finite, so that a row that sees nothing gets no NaN
  for (int i = computed.begin; i < computed.end; i += 2 * LANES)
    tops = max(tops, max(load(scores + i), load(scores + i + LANES)));
  return max_of(tops);
}

// One task's work on one span. Positions and blocks are counted from the start of the span.
class Span {
 protected:
  Span(const AttentionTask& task, int span)
      : task_(task),
        span_(span),
        rows_(task.tokens * task.group),
        padded_(round_up(task.head_dim, BLOCK)),
        seen_{seen_by(0).begin, seen_by(rows_ - 1).end},
        first_block_(seen_.begin / BLOCK),
        end_block_(ceil_div(seen_.end, BLOCK)) {
    find_next_span();
  }

  Range seen_by(int row) const {
    int token = row / task_.group, after = task_.position + token + 1 - span_ * SPAN;
    return {after > task_.window ? after - task_.window : 0,
            smaller(task_.end_seen_by(token) - span_ * SPAN, SPAN)};
  }

  const float* query_of(int row) const {
    return task_.q.row(row / task_.group) + row % task_.group * task_.head_dim;
  }

  const uint8_t* head_in(int block) const { return task_.head_in(span_ * SPAN_BLOCKS + block); }

  // The span that this thread is likely to read next: the task's, or else the next task's first.
  void find_next_span() {
    bool continues = span_ + 1 < task_.end_span() || !task_.next;
    const AttentionTask& task = continues ? task_ : *task_.next;
    int first = smaller(continues ? span_ + 1 : task.first_span(), task.end_span() - 1) * SPAN_BLOCKS;
    next_count_ = smaller(SPAN_BLOCKS, ceil_div(task.end_seen_by(task.tokens - 1), BLOCK) - first);
    for (int i = 0; i < next_count_; i++) next_[i] = task.head_in(first + i);
  }

  // The next span is cut into eighths of a block, and each stream gets a quarter of those. Reading a
  // block's keys or values takes each stream one eighth further.
  template <class Stored>
  Ahead<Stored> ahead_of(int block, bool are_values, int dimension) const {
    constexpr int SHARE = Ahead<Stored>::SLICE_SHARE;
    int progress =
        smaller(block - first_block_ + are_values * (end_block_ - first_block_), 2 * next_count_ - 1);
    Ahead<Stored> ahead;
    UNROLL for (int stream = 0; stream < 4; stream++) {
      unsigned eighth = stream * 2 * next_count_ + progress;
      ahead.streams[stream] = next_[eighth / 8] + (eighth % 8 * padded_ + dimension) / BLOCK * SHARE;
    }
    return ahead;
  }

  const AttentionTask& task_;
  const int span_, rows_, padded_;
  const Range seen_;  // by any row
  const int first_block_, end_block_;
  const uint8_t* next_[SPAN_BLOCKS];
  int next_count_;
};

inline void merge_summaries(float* total, const float* next, int rows, int head_dim) {
  const int padded = round_up(head_dim, BLOCK), stride = summary_floats(head_dim);
  for (int row = 0; row < rows; row++, total += stride, next += stride) {
    if (next[padded + 1] == 0) continue;
    if (total[padded + 1] == 0) {
      memcpy(total, next, (padded + 2) * sizeof(float));
      continue;
    }
    float top = total[padded] > next[padded] ? total[padded] : next[padded];
    Floats factors[] = {splat(total[padded] - top), splat(next[padded] - top)};
    exp_negative(factors);
    auto [keep, take] = factors;
    for (int d = 0; d < padded; d += LANES)
      store(total + d, fma(load(total + d), keep, load(next + d) * take));
    total[padded] = top;
    total[padded + 1] = total[padded + 1] * keep[0] + next[padded + 1] * take[0];
  }
}

}  // namespace tailrace::TAILRACE_ISA
