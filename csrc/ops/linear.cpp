#include <algorithm>

#include "ops/ops.h"

namespace tailrace::ops {
namespace {

// A band of rows meets every panel in turn, so its activations should stay in the L2 cache...
constexpr size_t BAND_BYTES = 192 << 10;
// ...but each band reads the weights again, and needs enough rows to pay for that.
constexpr int MIN_BAND_ROWS = 48;

Op product_with(std::shared_ptr<Matrix> matrix, Tensor x, Norm norm, Tensor residual, Tensor y,
                bool has_gelu) {
  return [=, norm = std::move(norm)](const Device& device, const Batch&, int rows) {
    require(matrix->is_loaded_for(device), "linear: the matrix is not loaded for this device");
    const MatmulKernels& kernels = matrix->kernels();
    size_t row_bytes = size_t(matrix->groups()) * kernels.activation_group_bytes;
    Product product{
        .x = x,
        .y = y,
        .residual = residual,
        .norm = norm.weight.empty() ? nullptr : norm.weight.data(),
        .epsilon = norm.epsilon,
        .weights = matrix->data(),
        .bias = matrix->bias(),
        .gated = matrix->gated(),
        .has_gelu = has_gelu,
        .groups = matrix->groups(),
        .tiles = {rows, ceil_div(rows, kernels.tile_rows)},
        .packed_x = device.pool->shared.get<uint8_t>(rows * row_bytes),
    };
    device.pool->run(product.tiles.count,
                     [&](int tile, Scratch&) { kernels.pack_activations(product, tile); });

    int panels = matrix->panels(), tiles = product.tiles.count;
    if (tiles == 1) {
      // Memory sets the pace, and delivers more over several streams than over one. Each thread's
      // share of the panels is cut into streams, and a chunk takes the next panel of each.
      RowTiles shares{panels, std::min(panels, device.pool->size())};
      int length = ceil_div(ceil_div(panels, shares.count), kernels.streams(rows));
      return device.pool->run(shares.count * length, [&](int chunk, Scratch&) {
        int first = shares.start(chunk / length) + chunk % length, end = shares.start(chunk / length + 1);
        if (first < end) kernels.multiply(product, {0, 1, first, length, ceil_div(end - first, length)});
      });
    }
    int band_rows = std::clamp<int>(BAND_BYTES / row_bytes, MIN_BAND_ROWS, MAX_BAND_ROWS);
    RowTiles bands{tiles, ceil_div(tiles, band_rows / kernels.tile_rows)};
    device.pool->run(bands.count * panels, [&](int chunk, Scratch&) {
      int band = chunk / panels;
      kernels.multiply(product, {bands.start(band), bands.start(band + 1), chunk % panels, 0, 1});
    });
  };
}

}  // namespace

Op linear(Tensor x, const std::vector<std::shared_ptr<Matrix>>& matrices, Norm norm, Tensor residual,
          Tensor y, bool has_gelu) {
  require(norm.weight.empty() || norm.weight.size() == size_t(x.columns),
          "linear: the norm is not as wide as x");
  require(!residual.data || residual.columns == y.columns, "linear: the residual is not as wide as y");
  std::vector<Op> products;
  int start = 0;
  for (const auto& matrix : matrices) {
    int width = matrix->outputs();
    require(x.columns == matrix->inputs() && start + width <= y.columns, "linear: the widths do not match");
    auto part = [&](Tensor whole) {
      return Tensor{whole.data ? whole.data + start : nullptr, whole.stride, width};
    };
    products.push_back(product_with(matrix, x, norm, part(residual), part(y), has_gelu));
    start += width;
  }
  require(start == y.columns, "linear: the widths do not match");
  return [products](const Device& device, const Batch& batch, int rows) {
    for (const Op& product : products) product(device, batch, rows);
  };
}

}  // namespace tailrace::ops
