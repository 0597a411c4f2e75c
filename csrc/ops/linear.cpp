#include "ops/ops.h"
#include "ops/product.h"

namespace tailrace::ops {
namespace {

Op product_with(std::shared_ptr<Matrix> matrix, Norm norm, Product operands) {
  return [=, norm = std::move(norm)](const Device& device, const Batch&, int rows) {
    Product product = operands;
    product.norm = norm.weight.empty() ? nullptr : norm.weight.data();
    product.epsilon = norm.epsilon;
    const ProductJob job(device, *matrix, product, rows,
                         device.pool->shared.get<uint8_t>(ProductJob::packed_bytes(*matrix, rows)));
    ProductJob::run(device, {&job, 1});
  };
}

}  // namespace

Op linear(Tensor x, const std::vector<std::shared_ptr<Matrix>>& matrices, Norm norm, Tensor residual,
          Tensor y, bool has_gelu, Gate gate) {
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
    products.push_back(
        product_with(matrix, norm,
                     {.x = x, .y = part(y), .residual = part(residual), .gate = gate, .has_gelu = has_gelu}));
    start += width;
  }
  require(start == y.columns, "linear: the widths do not match");
  return [products](const Device& device, const Batch& batch, int rows) {
    for (const Op& product : products) product(device, batch, rows);
  };
}

}  // namespace tailrace::ops
