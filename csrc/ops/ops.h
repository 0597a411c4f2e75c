// Each function checks its operands and returns an op bound to them. The op cuts its work into
// chunks for the pool. The caller keeps the tensors alive, and an output overlaps no input.
#pragma once

#include <memory>
#include <vector>

#include "runtime/kv_cache.h"
#include "runtime/matrix.h"
#include "runtime/segment.h"

namespace tailrace::ops {

struct Norm {
  std::vector<float> weight;
  float epsilon = 0;
};

// y = norm(x) @ matrices + residual, where the matrices' outputs lie side by side. An empty norm or
// residual is left out. With `has_gelu`, the product goes through it before the residual is added.
Op linear(Tensor x, const std::vector<std::shared_ptr<Matrix>>& matrices, Norm norm, Tensor residual,
          Tensor y, bool has_gelu = false, Gate gate = {});

// Each row gets its likeliest experts, the lowest of equals first, and then their shares of a softmax
// over all experts or, if it `renormalizes`, over the chosen ones.
Op choose_experts(Tensor logits, bool renormalizes, Tensor y);
// The sum of each row's chosen experts' outputs, by their shares.
Op experts(Tensor x, Tensor choices, std::vector<std::shared_ptr<Matrix>> gate_up,
           std::vector<std::shared_ptr<Matrix>> down, Gate gate, Tensor y);

struct AttentionExtras {
  float cap = 0;             // if not 0, a score becomes cap * tanh(score / cap)
  std::vector<float> sinks;  // for each query head, one more score, which has no value
  bool sees_ahead = false;   // up to the batch's `ends`, whose rows are all in the step
};

// Stores k and v in the cache, then attends over it. A `window` of 0 means the whole sequence.
Op paged_attention(Tensor q, Tensor k, Tensor v, std::shared_ptr<KvCache> cache, int layer, float scale,
                   int window, Tensor y, AttentionExtras extras = {});

// The table's row for each token's position, or for its type.
Op position_embedding(Tensor table, Tensor y);
Op type_embedding(Tensor table, Tensor y);
Op embedding(std::shared_ptr<Matrix> table, Tensor y);
// Copies the wanted rows of x.
Op gather(Tensor x, Tensor y);
Op scale(Tensor x, float factor, Tensor y);
Op add(Tensor a, Tensor b, Tensor y);
// Normalizes each run of as many columns as the norm has weights.
Op rms_norm(Tensor x, Norm norm, Tensor y);
Op layer_norm(Tensor x, Norm norm, std::vector<float> bias, Tensor y);
Op gelu(Tensor x, Tensor y);
Op tanh(Tensor x, Tensor y);
// Each row gets the cosines, then the sines, of its position times the frequencies; all scaled.
Op rotary_angles(std::vector<float> frequencies, float scale, Tensor y);
// Rotates as many dimensions of each head as `angles` has. A `head_dim` of 0 is that many.
Op rope(Tensor x, Tensor angles, Tensor y, int head_dim = 0);

}  // namespace tailrace::ops
