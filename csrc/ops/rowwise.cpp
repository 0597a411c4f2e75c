#include <algorithm>
#include <cmath>

#include "ops/ops.h"

namespace tailrace::ops {
namespace {

// Work on fewer floats than this is quicker done than handed to another thread.
constexpr int CHUNK_FLOATS = 16384;

template <class Body>
void for_each_row(const Device& device, int rows, int cost_in_floats, const Body& body) {
  int per_chunk = std::max(1, CHUNK_FLOATS / std::max(1, cost_in_floats));
  device.pool->run(ceil_div(rows, per_chunk), [&](int chunk, Scratch&) {
    for (int row = chunk * per_chunk; row < std::min(rows, (chunk + 1) * per_chunk); row++) body(row);
  });
}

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

Op add(Tensor a, Tensor b, Tensor y) {
  require(a.columns == y.columns && b.columns == y.columns, "add: the widths do not match");
  return [=](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, y.columns,
                 [&](int row) { device.kernels->add(a.row(row), b.row(row), y.columns, y.row(row)); });
  };
}

Op rms_norm(Tensor x, Norm norm, Tensor y) {
  int width = norm.weight.size();
  require(x.columns == y.columns && width && x.columns % width == 0, "rms_norm: the widths do not match");
  return [=, norm = std::move(norm)](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, y.columns, [&](int row) {
      for (int at = 0; at < y.columns; at += width)
        device.kernels->rms_norm(x.row(row) + at, norm.weight.data(), norm.epsilon, width, y.row(row) + at);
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

Op tanh(Tensor x, Tensor y) {
  require(x.columns == y.columns, "tanh: the widths do not match");
  return [=](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, 16 * y.columns, [&](int row) {
      std::transform(x.row(row), x.row(row) + y.columns, y.row(row),
                     [](float value) { return std::tanh(value); });
    });
  };
}

Op rotary_angles(std::vector<float> frequencies, float scale, Tensor y) {
  int half = frequencies.size();
  require(y.columns == 2 * half, "rotary_angles: y holds a cosine and a sine for each frequency");
  return [=, frequencies = std::move(frequencies)](const Device& device, const Batch& batch, int rows) {
    require(batch.positions.size() >= size_t(rows), "rotary_angles: a row has no position");
    for_each_row(device, rows, 16 * y.columns, [&](int row) {
      for (int i = 0; i < half; i++) {
        float angle = float(batch.positions[row]) * frequencies[i];  // rounded as in training
        y.row(row)[i] = std::cos(angle) * scale;
        y.row(row)[half + i] = std::sin(angle) * scale;
      }
    });
  };
}

Op rope(Tensor x, Tensor angles, Tensor y, int head_dim) {
  int rotated = angles.columns;
  head_dim = head_dim ? head_dim : rotated;
  require(x.columns == y.columns && rotated && rotated % 2 == 0 && rotated <= head_dim &&
              x.columns % head_dim == 0,
          "rope: the widths do not match");
  return [=](const Device& device, const Batch&, int rows) {
    for_each_row(device, rows, y.columns, [&](int row) {
      for (int at = 0; at < y.columns; at += head_dim) {
        device.kernels->rope(x.row(row) + at, angles.row(row), rotated, y.row(row) + at);
        std::copy_n(x.row(row) + at + rotated, head_dim - rotated, y.row(row) + at + rotated);
      }
    });
  };
}

}  // namespace tailrace::ops
