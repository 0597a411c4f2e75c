#include <algorithm>
#include <cmath>

#include "ops/by_row.h"
#include "ops/ops.h"

namespace tailrace::ops {
namespace {

Op copy_rows(Tensor table, std::span<const int32_t> Batch::* indices, Tensor y) {
  require(table.columns == y.columns, "embedding: the table does not fit y");
  return [=](const Device& device, const Batch& batch, int rows) {
    require((batch.*indices).size() >= size_t(rows), "embedding: a row has no index");
    for_each_row(device, rows, y.columns, [&](int row) {
      int index = (batch.*indices)[row];
      require(index >= 0 && index < table.rows, "embedding: an index is out of range");
      std::copy_n(table.row(index), y.columns, y.row(row));
    });
  };
}

void rotate_pairs(const float* x, const float* angles, int count, float* y) {
  for (int i = 0; i < count / 2; i++) {
    float first = x[2 * i], second = x[2 * i + 1], cosine = angles[i], sine = angles[count / 2 + i];
    y[2 * i] = first * cosine - second * sine;
    y[2 * i + 1] = second * cosine + first * sine;
  }
}

}  // namespace

Op position_embedding(Tensor table, Tensor y) { return copy_rows(table, &Batch::positions, y); }

Op type_embedding(Tensor table, Tensor y) { return copy_rows(table, &Batch::types, y); }

Op embedding(std::shared_ptr<Matrix> table, Tensor y) {
  require(y.columns == table->inputs() && !table->gated(), "embedding: the table does not fit y");
  return [=](const Device& device, const Batch& batch, int rows) {
    require(table->is_loaded_for(device), "embedding: the table is not loaded for this device");
    require(batch.ids.size() >= size_t(rows), "embedding: a row has no id");
    for_each_row(device, rows, 8 * y.columns, [&](int row) {
      require(batch.ids[row] >= 0 && batch.ids[row] < table->outputs(), "embedding: an id is out of range");
      table->read_row(batch.ids[row], y.row(row));
    });
  };
}

Op overlay(Tensor x, Tensor others, Tensor flags, Tensor y) {
  require(x.columns == y.columns && others.columns == y.columns && flags.columns == 1,
          "overlay: the widths do not match");
  return [=](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, y.columns, [&](int row) {
      std::copy_n((*flags.row(row) ? others : x).row(row), y.columns, y.row(row));
    });
  };
}

Op gather(Tensor x, Tensor y) {
  require(x.columns == y.columns, "gather: the widths do not match");
  return [=](const Device& device, const Batch& batch, int rows) {
    require(batch.wanted.size() >= size_t(rows), "gather: a row has no index");
    for_each_row(device, rows, y.columns, [&](int row) {
      require(batch.wanted[row] >= 0 && batch.wanted[row] < std::min(batch.tokens, x.rows),
              "gather: a wanted row is out of range");
      std::copy_n(x.row(batch.wanted[row]), y.columns, y.row(row));
    });
  };
}

Op scale(Tensor x, float factor, Tensor y) {
  require(x.columns == y.columns, "scale: the widths do not match");
  return [=](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, y.columns, [&](int row) {
      std::transform(x.row(row), x.row(row) + y.columns, y.row(row),
                     [=](float value) { return value * factor; });
    });
  };
}

Op scale_by_position(Tensor x, float beta, int period, Tensor y) {
  require(x.columns == y.columns && period > 0, "scale_by_position: the widths or the period do not fit");
  return [=](const Device& device, const Batch& batch, int rows) {
    require(batch.positions.size() >= size_t(rows), "scale_by_position: a row has no position");
    for_each_row(device, rows, y.columns, [&](int row) {
      const float factor = 1 + beta * std::log1p(float(batch.positions[row] / period));
      std::transform(x.row(row), x.row(row) + y.columns, y.row(row),
                     [=](float value) { return value * factor; });
    });
  };
}

Op add(Tensor a, Tensor b, Tensor y) {
  require(a.columns == y.columns && b.columns == y.columns, "add: the widths do not match");
  return [=](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, y.columns,
                 [&](int row) { device.kernels->add(a.row(row), b.row(row), y.columns, y.row(row)); });
  };
}

Op rms_norm(Tensor x, Norm norm, Tensor y) {
  int width = norm.weight.size(), size = norm.size ? norm.size : width;
  require(x.columns == y.columns && width && x.columns % width == 0 && size > 0 && width % size == 0,
          "rms_norm: the widths do not match");
  return [=, norm = std::move(norm)](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, y.columns, [&](int row) {
      for (int at = 0; at < y.columns; at += size)
        device.kernels->rms_norm(x.row(row) + at, &norm.weight[at % width], norm.epsilon, size,
                                 y.row(row) + at);
    });
  };
}

Op layer_norm(Tensor x, Norm norm, std::vector<float> bias, Tensor y) {
  require(
      x.columns == y.columns && norm.weight.size() == size_t(x.columns) && bias.size() == norm.weight.size(),
      "layer_norm: the widths do not match");
  return [=, norm = std::move(norm), bias = std::move(bias)](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, y.columns, [&](int row) {
      device.kernels->layer_norm(x.row(row), norm.weight.data(), bias.data(), norm.epsilon, y.columns,
                                 y.row(row));
    });
  };
}

Op gelu(Tensor x, Tensor y) {
  require(x.columns == y.columns, "gelu: the widths do not match");
  return [=](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, 4 * y.columns,
                 [&](int row) { device.kernels->gelu(x.row(row), y.columns, y.row(row)); });
  };
}

Op activate(Tensor x, Activation activation, Tensor times, Tensor y, float cap) {
  require(x.columns == y.columns && (!times.data || times.columns == y.columns),
          "activate: the widths do not match");
  require(cap > 0, "activate: a soft cap is positive");
  return [=](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, 4 * y.columns, [&](int row) {
      device.kernels->gated(times.data ? times.row(row) : nullptr, x.row(row), activation, cap, y.columns,
                            y.row(row));
    });
  };
}

Op rotary_angles(std::vector<float> frequencies, float scale, Tensor y, Tensor shifts,
                 std::vector<float> axes) {
  int half = frequencies.size();
  require(!shifts.data ||
              (axes.size() == frequencies.size() &&
               std::ranges::all_of(axes, [&](float axis) { return axis >= 0 && axis < shifts.columns; })),
          "rotary_angles: each frequency names a column of the shifts");
  require(y.columns == 2 * half, "rotary_angles: y holds a cosine and a sine for each frequency");
  return [=, frequencies = std::move(frequencies)](const Device& device, const Batch& batch, int rows) {
    require(batch.positions.size() >= size_t(rows), "rotary_angles: a row has no position");
    for_each_row(device, rows, 16 * y.columns, [&](int row) {
      for (int i = 0; i < half; i++) {
        float position = batch.positions[row] + (shifts.data ? shifts.row(row)[int(axes[i])] : 0);
        float angle = position * frequencies[i];  // rounded as in training
        y.row(row)[i] = std::cos(angle) * scale;
        y.row(row)[half + i] = std::sin(angle) * scale;
      }
    });
  };
}

Op rope(Tensor x, Tensor angles, Tensor y, int head_dim, int start, bool in_pairs) {
  int rotated = angles.columns;
  head_dim = head_dim ? head_dim : rotated;
  require(x.columns == y.columns && rotated && rotated % 2 == 0 && start >= 0 &&
              start + rotated <= head_dim && x.columns % head_dim == 0,
          "rope: the widths do not match");
  return [=](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, y.columns, [&](int row) {
      if (rotated < head_dim) std::copy_n(x.row(row), y.columns, y.row(row));
      for (int at = start; at < y.columns; at += head_dim)
        (in_pairs ? rotate_pairs : device.kernels->rope)(x.row(row) + at, angles.row(row), rotated,
                                                         y.row(row) + at);
    });
  };
}

}  // namespace tailrace::ops
