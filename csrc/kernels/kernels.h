// The kernels of one instruction set, as a table. Each call does one chunk on one thread.
//
// All kernels are batch-invariant: a row's result never depends on the other rows or on the chunking.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/formats.h"

namespace tailrace {

// Row-major floats. Rows are `stride` floats apart.
struct Tensor {
  float* data = nullptr;
  ptrdiff_t stride = 0;
  int columns = 0;
  int rows = 0;

  __attribute__((always_inline)) float* row(ptrdiff_t index) const { return data + index * stride; }
};

// ---- Matmul ----
//
// Weights lie in panels of two vectors of output channels. A panel runs along the inputs in groups
// of GROUP, zero-padded. Activations lie in tiles of a few rows, as [group][row][input].

// Rows cut into tiles whose heights differ by one at most.
struct RowTiles {
  int rows, count;

  __attribute__((always_inline)) int start(int tile) const { return int64_t(tile) * rows / count; }
};

// g * sigmoid(slope * g + cubic * g^3) * (up + shift), where g is at most `limit` and up within it of 0.
// A slope of 0 stands for silu(g) * up.
struct Gate {
  float slope = 0, cubic = 0, limit = 0, shift = 0;
};

// One panel's part of a LoRA B matrix, as [rank][channel]. Each vector starts at its own rank.
struct RankBand {
  const float* weights;
  int first_ranks[2];
  int ranks;
};

// What one LoRA adapter adds to a matmul.
struct RowsUpdate {
  const RankBand* bands;  // by panel
  const int32_t* rows;    // those that have the adapter, in order
  Tensor reduced;         // each of them times the adapter's first matrix
};

struct Product {
  Tensor x, y;
  Tensor residual;                  // added to y, if it has data
  const int32_t* x_rows = nullptr;  // the row of x for each row, if it is not its own
  const float* norm = nullptr;      // weights of an RMS norm to apply to x first
  float epsilon = 0;
  const uint8_t* weights;
  const float* bias;  // in panel order, or null
  bool gated;         // a panel's two vectors are gate and up, which `gate` joins
  Gate gate;
  bool has_gelu;  // before the residual
  int groups;
  RowTiles tiles;
  uint8_t* packed_x;
  const RowsUpdate* updates = nullptr;
  int update_count = 0;
};

// One chunk of a matmul: some tiles of rows, against panels `panel`, `panel + panel_step`, ...
struct ProductChunk {
  int first_tile, end_tile;
  int panel, panel_step, panels;  // more than one panel only with one tile
};

constexpr int MAX_BAND_ROWS = 256;  // in one chunk

struct MatmulKernels {
  int tile_rows;
  // How many panels one tile of this many rows can read side by side.
  int (*streams)(int rows);
  int activation_group_bytes;  // one group of one row
  size_t (*panel_bytes)(int groups);
  // Rows are `stride` bytes apart, in their unpacked form. Fills one vector of a panel.
  void (*pack_weights)(const uint8_t* rows, size_t stride, int groups, int vector, uint8_t* panel);
  void (*unpack_channel)(const uint8_t* panel, int channel, int inputs, float* out);
  void (*pack_activations)(const Product&, int tile);
  void (*multiply)(const Product&, const ProductChunk&);
  // `multiply` without its epilogue. It gives a panel's floats for each row, aligned as vectors.
  void (*sum_products)(const Product&, const ProductChunk&, void* sums);
  int largest_code;  // of activations, if they are rounded to 8 bits
  // Null, unless these kernels round the blocks' float scales. It is then for matrices whose scales differ
  // too much for that, and its panels are no larger.
  const MatmulKernels* with_exact_scales;
};

// Two of these start the weights of a mixed matrix.
struct MixedHalf {
  const MatmulKernels* kernels;
  int groups;
  const uint8_t* weights;
};

// ---- Attention ----
//
// One head's part of a block holds its keys, then its values, in slices of BLOCK dimensions. A
// slice of keys is [dimension][token] and one of values is [token][dimension]; in 8 bits, each is
// followed by a scale for each token. kernels/int16_attention.h describes int16. Softmax runs over spans of
// SPAN positions counted from position 0, and spans are merged in order.

constexpr int BLOCK = 32;
constexpr int SPAN = 8 * BLOCK;

static constexpr int slice_bytes(int number_bytes) {
  return BLOCK * BLOCK * number_bytes + (number_bytes == 1 ? BLOCK * sizeof(float) : 0);
}

// Consecutive tokens of one sequence, and the query heads that share one KV head (GQA). Row r is head r %
// group of token r / group.
struct AttentionTask {
  Tensor q, out;  // start at the first token and the first head
  int tokens, group, head_dim;
  int position;  // of the first token
  int window;    // positions that a token sees, its own included
  int end;       // of the positions that all these tokens see, or 0 if each sees none after its own
  int reach;     // with an `end`: positions that a token sees from its own on
  float scale;
  float cap;             // on the scores, or 0
  const float* sinks;    // for each head, or null
  const uint8_t* cache;  // this layer and head, in block 0
  size_t block_stride;
  const int32_t* blocks;
  const AttentionTask* next;  // likely to run after this one, or null
  int shared_spans;           // at the start, which another task has done

  __attribute__((always_inline)) const uint8_t* head_in(int block) const {
    return cache + blocks[block] * block_stride;
  }
  __attribute__((always_inline)) int first_span() const {
    return position < window ? shared_spans : (position + 1 - window) / SPAN;
  }
  __attribute__((always_inline)) int end_seen_by(int token) const {
    const int own = position + token;
    return !end ? own + 1 : end - own > reach ? own + reach : end;
  }
  __attribute__((always_inline)) int end_span() const { return (end_seen_by(tokens - 1) - 1) / SPAN + 1; }
};

// A row's partial online softmax: its weighted values, then its maximum score and its sum of weights.
static constexpr int summary_floats(int head_dim) { return round_up(head_dim, BLOCK) + 16; }

static constexpr int SCORES_STRIDE = SPAN + 16;

static constexpr int attention_scratch_floats(int rows, int head_dim) {
  return rows * (SCORES_STRIDE + round_up(head_dim, BLOCK));
}

struct AttentionKernels {
  void (*store)(const float* key, const float* value, int head_dim, int token, uint8_t* head);
  // Writes one summary for each row. The scratch `has_queries` if its last use was for the same task.
  void (*summarize)(const AttentionTask&, int span, float* summaries, float* scratch, bool has_queries);
};

// ---- MLA and sparse attention ----

constexpr int MOST_PRODUCT_ROWS = 12, ROW_TILE = 4 * MOST_PRODUCT_ROWS;

// One token's query heads that share a key, against some cached rows. Starts and widths count numbers.
struct RowsTask {
  const float* q;
  float* out;
  int heads;
  int key_start, key_width, value_start, value_width;
  float scale;
  const uint8_t* const* rows;
  int count;
};

// An odd number of cache lines, with room to run over the last value.
static constexpr int row_tile_stride(int key_width, int value_width) {
  return (ceil_div((key_width > value_width ? key_width : value_width) + MOST_PRODUCT_ROWS, 16) | 1) * 16;
}

static constexpr size_t rows_scratch_floats(int heads, int key_width, int value_width) {
  return size_t(2) * ROW_TILE * row_tile_stride(key_width, value_width) +
         size_t(round_up(heads, 32)) * (key_width + round_up(value_width, MOST_PRODUCT_ROWS) + 2);
}

struct RowKernels {
  void (*store)(const float* row, int count, uint8_t* to);
  // Writes each head's values, weighted by the softmax of its scores.
  void (*attend)(const RowsTask&, float* scratch);
  // The sparse indexer: writes for each row the weighted sum over heads of relu(score).
  void (*score)(const RowsTask&, const float* weights, float* scratch);
};

// ---- Recurrent states ----

constexpr int STRIP = 32;

// Consecutive tokens of one head, over at most STRIP of its value dimensions.
// States are [key dimension][STRIP]. At each token the state S becomes decay * S + gain * kᵀv, and the
// output is qS + skip * v.
struct DeltaTask {
  Tensor q, k, v, out;
  const float *decays, *gains;
  int tokens;
  bool corrects;  // The delta rule first takes from v what the decayed state recalls for k. Mamba-2 does not.
  float skip;
};

// ---- Activations ----

enum class Activation { sigmoid, silu, gelu, gelu_tanh, relu2, tanh };

struct Kernels {
  const char* name;
  int lanes;
  MatmulKernels matmul[FORMATS];
  QuantizeRun quantize_run;
  AttentionKernels attention_f32, attention_f16, attention_int8, attention_int16;
  // Merges two partial softmax results, as split-KV needs. A sum of 0 marks a row with no positions yet.
  void (*merge_summaries)(float* total, const float* next, int rows, int head_dim);
  RowKernels rows_f32, rows_f16;
  // A null input or bias counts as zeros. Each tap's weights are `stride` after the last's.
  void (*convolve)(const float* const* inputs, const float* taps, int tap_count, int stride,
                   const float* bias, int count, bool has_silu, float* y);
  // Takes the state in `from` through the tokens, and leaves it in `to`, which may be the same.
  void (*delta_rule)(const DeltaTask&, const float* from, float* to);

  void (*rms_norm)(const float* x, const float* weight, float epsilon, int count, float* y);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float epsilon, int count,
                     float* y);
  void (*gelu)(const float* x, int count, float* y);
  // y = x * activation(by), where a null x counts as ones, and tanh is cap * tanh(by / cap). y may be `by`.
  void (*gated)(const float* x, const float* by, Activation, float cap, int count, float* y);
  float (*dot)(const float* a, const float* b, int count);
  void (*add_scaled)(const float* x, float factor, int count, float* sum);
  void (*add)(const float* a, const float* b, int count, float* y);
  // `angles` holds head_dim / 2 cosines, then as many sines.
  void (*rope)(const float* x, const float* angles, int head_dim, float* y);

  // NaN if any value is NaN.
  float (*maximum)(const float* x, int count);
  // The first index from `begin` whose value is at least `floor`, or `count`.
  int (*find_at_least)(const float* x, int begin, int count, float floor);
  int (*count_above)(const float* x, int count, float value);
  // The sum of exp((x - top) * scale), whose terms go to `terms` unless it is null.
  double (*exponentials)(const float* x, int count, float top, float scale, float* terms);

  void (*read_memory)(const uint8_t* data, size_t bytes, int streams, int prefetch_distance);
  // Each returns the number of operations that it did.
  double (*multiply_floats)(int turns);
  double (*multiply_bytes)(int turns);
};

}  // namespace tailrace
