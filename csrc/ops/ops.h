// Each function checks its operands and returns an op bound to them. The op cuts its work into
// chunks for the pool. The caller keeps the tensors alive, and an output overlaps no input.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/kv_cache.h"
#include "runtime/matrix.h"
#include "runtime/segment.h"

namespace tailrace::ops {

struct Norm {
  std::vector<float> weight;
  float epsilon = 0;
  int size = 0;  // of the runs that are normalized apart, if it is not the weights' own
};

// y = norm(x) @ matrices + residual, where the matrices' outputs lie side by side. An empty norm or
// residual is left out. With `has_gelu`, the product goes through it before the residual is added.
// A row that has an adapter gets that adapter's update to each matrix.
Op linear(Tensor x, const std::vector<std::shared_ptr<Matrix>>& matrices, Norm norm, Tensor residual,
          Tensor y, bool has_gelu = false, Gate gate = {});

// A matmul for each head, as in MLA's weight absorption. A head's remaining columns are copied.
Op head_linear(Tensor x, std::vector<std::shared_ptr<Matrix>> matrices, Tensor y);

// Top-k routing. Each row gets its best experts, with ties to the lowest id, and then their weights: a
// softmax over all experts or, if it `renormalizes`, over the chosen ones, times each expert's scale if any.
Op choose_experts(Tensor logits, bool renormalizes, Tensor y, std::vector<float> scales = {});
// Experts rank by sigmoid(logit) + bias, within the `best` of `groups` by the sum of their top two.
struct Grouping {
  std::vector<float> bias;
  int groups, best;
  float factor;  // multiplies the shares, which are the sigmoids
};
Op choose_experts(Tensor logits, bool renormalizes, Grouping grouping, Tensor y);
// The MoE layer: sums each row's chosen experts' outputs, scaled by their routing weights. The
// `activation` is for experts that are not gated.
Op experts(Tensor x, Tensor choices, std::vector<std::shared_ptr<Matrix>> gate_up,
           std::vector<std::shared_ptr<Matrix>> down, Gate gate, Tensor y,
           std::optional<Activation> activation = {});

struct AttentionExtras {
  float cap = 0;              // if not 0, a score becomes cap * tanh(score / cap)
  std::vector<float> sinks;   // for each query head, one more score, which has no value
  bool sees_ahead = false;    // up to the batch's `ends`, whose rows are all in the step
  int cache_group = 0;        // which of the batch's block tables the cache has
  bool is_two_sided = false;  // the window also limits how far it sees ahead
};

// Stores k and v in the cache, then attends over it. A `window` of 0 means the whole sequence.
// With k and v empty, it only reads what another op has stored.
Op paged_attention(Tensor q, Tensor k, Tensor v, std::shared_ptr<KvCache> cache, int layer, float scale,
                   int window, Tensor y, AttentionExtras extras = {});

// The ops from here to `agreement` are as ops/interface.py describes them. An empty operand is left out.
struct RowLayout {
  int heads, key_width, value_start, value_width;
};
Op row_attention(Tensor q, Tensor row, Tensor chosen, RowLayout layout, Blocks blocks, Format format,
                 float scale, Tensor y);
Op choose_positions(Tensor q, Tensor key, Tensor weights, int group, Blocks blocks, Format format, Tensor y);
Op convolve(Tensor x, Tensor taps, int dilation, bool has_silu, Blocks states, Tensor y, int cache_group = 0,
            std::vector<float> bias = {});
Op delta_rule(Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, std::vector<float> rates,
              std::vector<float> biases, int key_heads, Blocks states, Tensor y, int cache_group = 0);
struct StateSpace {
  std::vector<float> rates, biases, skips;
  int groups;
  std::array<float, 2> step_limits;
};
Op selective_scan(Tensor x, Tensor b, Tensor c, Tensor dt, StateSpace space, Blocks states, Tensor y,
                  int cache_group = 0);

struct NgramHash {
  std::vector<int64_t> multipliers, sizes, offsets;
  int64_t boundary;
};
struct TablePart {
  Source source;
  std::vector<float> byte_values;  // if there are any, each number is a byte that stands for one of these 256
};
Op ngram_embedding(std::vector<TablePart> table, NgramHash hash, Tensor y);

Op overlay(Tensor x, Tensor rows, Tensor flags, Tensor y);
Op concatenate(Tensor a, Tensor b, Tensor y);
Op gated(Tensor x, Tensor by, bool is_silu, Tensor y);
Op mix_streams(Tensor x, Tensor logits, Tensor y);
Op spread(Tensor x, Tensor logits, Tensor onto, float factor, Tensor y);
Op agreement(Tensor a, Tensor b, Tensor y);

// The table's row for each token's position, or for its type.
Op position_embedding(Tensor table, Tensor y);
Op type_embedding(Tensor table, Tensor y);
Op embedding(std::shared_ptr<Matrix> table, Tensor y);
// Copies the wanted rows of x.
Op gather(Tensor x, Tensor y);
Op scale(Tensor x, float factor, Tensor y);
Op scale_by_position(Tensor x, float beta, int period, Tensor y);
Op add(Tensor a, Tensor b, Tensor y);
// The weights repeat along the row.
Op rms_norm(Tensor x, Norm norm, Tensor y);
Op layer_norm(Tensor x, Norm norm, std::vector<float> bias, Tensor y);
Op gelu(Tensor x, Tensor y);
// activation(x) * times, where `times` may be empty, and tanh is cap * tanh(x / cap).
Op activate(Tensor x, Activation activation, Tensor times, Tensor y, float cap = 1);
// Each row gets the cosines, then the sines, of its position times the frequencies; all scaled.
// With `shifts`, the column that `axes` names for a frequency is added to the position.
Op rotary_angles(std::vector<float> frequencies, float scale, Tensor y, Tensor shifts = {},
                 std::vector<float> axes = {});
// Rotates as many dimensions of each head as `angles` has, from `start`. A `head_dim` of 0 is that many.
Op rope(Tensor x, Tensor angles, Tensor y, int head_dim = 0, int start = 0, bool in_pairs = false);

}  // namespace tailrace::ops
