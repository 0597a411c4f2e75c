// A mixture of experts. A step's tokens are grouped by expert, so each expert's weights are read once.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/by_row.h"
#include "ops/ops.h"
#include "ops/product.h"

namespace tailrace::ops {
namespace {

using Matrices = std::vector<std::shared_ptr<Matrix>>;

struct Experts {
  Tensor x, choices, y;
  Matrices gate_up, down;
  Gate gate;
  std::optional<Activation> activation;

  int chosen() const { return choices.columns / 2; }

  // A place is one token with one of its experts. Each expert's places are together, in the tokens' order.
  struct Places {
    std::vector<int> first;       // by expert, and then the end
    std::vector<int32_t> tokens;  // by place
    std::vector<int> of_choice;   // by token and choice
  };

  Places sort_by_expert(int rows) const {
    auto expert_of = [&](int choice) { return choices.row(choice / chosen())[choice % chosen()]; };
    int count = rows * chosen();
    Places places{std::vector<int>(down.size() + 1), std::vector<int32_t>(count), std::vector<int>(count)};
    for (int choice = 0; choice < count; choice++) {
      require(expert_of(choice) >= 0 && expert_of(choice) < down.size(), "experts: a choice is out of range");
      places.first[int(expert_of(choice)) + 1]++;
    }
    std::partial_sum(places.first.begin(), places.first.end(), places.first.begin());
    std::vector<int> next = places.first;
    for (int choice = 0; choice < count; choice++)
      places.tokens[places.of_choice[choice] = next[int(expert_of(choice))]++] = choice / chosen();
    return places;
  }

  void operator()(const Device& device, const Batch&, int rows) const {
    const Places places = sort_by_expert(rows);
    size_t packed_bytes = 0, count = places.tokens.size();
    int busy = 0;
    for (size_t expert = 0; expert < down.size(); expert++) {
      if (int own = places.first[expert + 1] - places.first[expert]) {
        busy++;
        packed_bytes += std::max(ProductJob::packed_bytes(*gate_up[expert], own),
                                 ProductJob::packed_bytes(*down[expert], own));
      }
    }
    // An odd number of cache lines to a row, as in a plan's buffers.
    auto stride_of = [](int columns) { return (ceil_div(columns, 16) | 1) * 16; };
    Tensor inner{nullptr, stride_of(down[0]->inputs()), down[0]->inputs()},
        outputs{nullptr, stride_of(y.columns), y.columns};
    uint8_t* packed = device.pool->shared.get<uint8_t>(
        packed_bytes + count * (inner.stride + outputs.stride) * sizeof(float));
    inner.data = reinterpret_cast<float*>(packed + packed_bytes);
    outputs.data = inner.row(count);

    auto multiply = [&](const Matrices& matrices, auto operands_from) {
      std::vector<ProductJob> jobs;
      jobs.reserve(busy);
      uint8_t* next = packed;
      for (size_t expert = 0; expert < matrices.size(); expert++) {
        if (int own = places.first[expert + 1] - places.first[expert]) {
          jobs.emplace_back(device, *matrices[expert], operands_from(places.first[expert]), own, next, busy);
          next += ProductJob::packed_bytes(*matrices[expert], own);
        }
      }
      ProductJob::run(device, jobs);
    };
    auto from = [](Tensor whole, int row) { return Tensor{whole.row(row), whole.stride, whole.columns}; };
    multiply(gate_up, [&](int first) {
      return Product{.x = x, .y = from(inner, first), .x_rows = &places.tokens[first], .gate = gate};
    });
    if (activation) {
      for_each_row(device, count, inner.columns, [&](int place) {
        device.kernels->gated(nullptr, inner.row(place), *activation, 1, inner.columns, inner.row(place));
      });
    }
    multiply(down, [&](int first) { return Product{.x = from(inner, first), .y = from(outputs, first)}; });

    // Expert outputs are added in the token's own top-k order, so other tokens cannot change the sum.
    device.pool->run(rows, [&](int row, Scratch&) {
      std::fill_n(y.row(row), y.columns, 0.f);
      for (int i = 0; i < chosen(); i++)
        device.kernels->add_scaled(outputs.row(places.of_choice[row * chosen() + i]),
                                   choices.row(row)[chosen() + i], y.columns, y.row(row));
    });
  }
};

// Moves the `wanted` indices with the highest scores to the front. Ties go to the lowest index.
void sort_best(int* indices, int count, int wanted, const float* scores) {
  // A NaN would break the ordering. It goes first, and so reaches the output.
  auto key = [&](int i) { return std::pair(std::isnan(scores[i]) ? -INFINITY : -scores[i], i); };
  std::partial_sort(indices, indices + wanted, indices + count,
                    [&](int a, int b) { return key(a) < key(b); });
}

}  // namespace

Op choose_experts(Tensor logits, bool renormalizes, Tensor y, std::vector<float> scales) {
  int chosen = y.columns / 2;
  require(y.columns % 2 == 0 && chosen > 0 && chosen <= logits.columns &&
              (scales.empty() || scales.size() == size_t(logits.columns)),
          "choose_experts: the widths do not match");
  return [=](const Device& device, const Batch&, int rows) {
    device.pool->run(rows, [&](int row, Scratch& scratch) {
      const float* scores = logits.row(row);
      int* order = scratch.get<int>(logits.columns);
      std::iota(order, order + logits.columns, 0);
      sort_best(order, logits.columns, chosen, scores);
      float top = scores[order[0]], total = 0;
      for (int i = 0; i < (renormalizes ? chosen : logits.columns); i++)
        total += std::exp(scores[order[i]] - top);
      for (int i = 0; i < chosen; i++) {
        y.row(row)[i] = order[i];
        y.row(row)[chosen + i] =
            std::exp(scores[order[i]] - top) / total * (scales.empty() ? 1 : scales[order[i]]);
      }
    });
  };
}

Op choose_experts(Tensor logits, bool renormalizes, Grouping grouping, Tensor y) {
  const int chosen = y.columns / 2, count = logits.columns, groups = grouping.groups;
  require(groups > 0 && count % groups == 0 && count / groups >= 2 && grouping.bias.size() == size_t(count) &&
              grouping.best <= groups && y.columns % 2 == 0 && chosen > 0 &&
              chosen <= grouping.best * (count / groups),
          "choose_experts: the groups do not match");
  return [=, size = count / groups](const Device& device, const Batch&, int rows) {
    device.pool->run(rows, [&](int row, Scratch& scratch) {
      float *shares = scratch.get<float>(3 * count + 2 * groups), *ranks = shares + count,
            *group_ranks = ranks + count;
      int *order = reinterpret_cast<int*>(group_ranks + groups), *group_order = order + count;
      for (int i = 0; i < count; i++) {
        shares[i] = 1 / (1 + std::exp(-logits.row(row)[i]));
        ranks[i] = shares[i] + grouping.bias[i];
      }
      for (int group = 0; group < groups; group++) {
        std::iota(order, order + size, group * size);
        sort_best(order, size, 2, ranks);
        group_ranks[group_order[group] = group] = ranks[order[0]] + ranks[order[1]];
      }
      sort_best(group_order, groups, grouping.best, group_ranks);
      for (int i = 0; i < grouping.best; i++)
        std::iota(order + i * size, order + (i + 1) * size, group_order[i] * size);
      sort_best(order, grouping.best * size, chosen, ranks);
      float total = 1e-20f;
      for (int i = 0; i < chosen; i++) total += shares[order[i]];
      for (int i = 0; i < chosen; i++) {
        y.row(row)[i] = order[i];
        y.row(row)[chosen + i] = shares[order[i]] / (renormalizes ? total : 1) * grouping.factor;
      }
    });
  };
}

Op experts(Tensor x, Tensor choices, Matrices gate_up, Matrices down, Gate gate, Tensor y,
           std::optional<Activation> activation) {
  require(!down.empty() && gate_up.size() == down.size() && choices.columns > 0 && choices.columns % 2 == 0,
          "experts: each has two matrices, and each choice has a weight");
  for (size_t i = 0; i < down.size(); i++)
    require(gate_up[i]->inputs() == x.columns && gate_up[i]->outputs() == down[0]->inputs() &&
                down[i]->inputs() == down[0]->inputs() && down[i]->outputs() == y.columns,
            "experts: the widths do not match");
  return Experts{x, choices, y, std::move(gate_up), std::move(down), gate, activation};
}

}  // namespace tailrace::ops
