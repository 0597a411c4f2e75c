// Gates, and the ops on rows that hold several residual streams side by side.
#include <cmath>

#include "ops/by_row.h"
#include "ops/ops.h"

namespace tailrace::ops {

Op concatenate(Tensor a, Tensor b, Tensor y) {
  require(a.columns + b.columns == y.columns, "concatenate: the widths do not match");
  return [=](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, y.columns, [&](int row) {
      std::copy_n(b.row(row), b.columns, std::copy_n(a.row(row), a.columns, y.row(row)));
    });
  };
}

Op gated(Tensor x, Tensor by, bool is_silu, Tensor y) {
  require(x.columns == y.columns && by.columns == y.columns, "gated: the widths do not match");
  return [=](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, 4 * y.columns, [&](int row) {
      device.kernels->gated(x.row(row), by.row(row), is_silu ? Activation::silu : Activation::sigmoid, 0,
                            y.columns, y.row(row));
    });
  };
}

Op mix_streams(Tensor x, Tensor logits, Tensor y) {
  require(y.columns && x.columns % y.columns == 0 && logits.columns == x.columns,
          "mix_streams: the widths do not match");
  return [=](const Device& device, const Batch&, int rows) {
    device.pool->run(rows, [&](int row, Scratch& scratch) {
      float* taken = scratch.get<float>(x.columns);
      device.kernels->gated(x.row(row), logits.row(row), Activation::sigmoid, 0, x.columns, taken);
      std::fill_n(y.row(row), y.columns, 0.f);
      for (int at = 0; at < x.columns; at += y.columns)
        device.kernels->add_scaled(taken + at, float(y.columns) / x.columns, y.columns, y.row(row));
    });
  };
}

Op spread(Tensor x, Tensor logits, Tensor onto, float factor, Tensor y) {
  require(x.columns * logits.columns == y.columns && (!onto.data || onto.columns == y.columns),
          "spread: the widths do not match");
  return [=](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, y.columns, [&](int row) {
      onto.data ? std::copy_n(onto.row(row), y.columns, y.row(row)) : std::fill_n(y.row(row), y.columns, 0.f);
      for (int i = 0; i < logits.columns; i++)
        device.kernels->add_scaled(x.row(row), factor / (1 + std::exp(-logits.row(row)[i])), x.columns,
                                   y.row(row) + i * x.columns);
    });
  };
}

Op agreement(Tensor a, Tensor b, Tensor y) {
  require(y.columns && a.columns % y.columns == 0 && b.columns == a.columns,
          "agreement: the widths do not match");
  return [=, size = a.columns / y.columns](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, a.columns, [&](int row) {
      for (int i = 0; i < y.columns; i++) {
        float dot =
            device.kernels->dot(a.row(row) + i * size, b.row(row) + i * size, size) / std::sqrt(float(size));
        y.row(row)[i] = dot ? std::copysign(std::sqrt(std::max(std::abs(dot), 1e-6f)), dot) : 0;
      }
    });
  };
}

}  // namespace tailrace::ops
