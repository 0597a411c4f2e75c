#include "ops/product.h"

#include <algorithm>

namespace tailrace::ops {
namespace {

// A band of rows meets every panel in turn, so its activations should stay in the L2 cache...
constexpr size_t BAND_BYTES_PER_LANE = 24 << 10;  // Wider processors have larger ones.
// ...but each band reads and unpacks the weights again, and needs enough rows to pay for that.
constexpr int MIN_BAND_ROWS = 132;

// Calls body(job, its own chunk) for the chunks of all jobs.
template <class Count, class Body>
void run_all(const Device& device, std::span<const ProductJob> jobs, Count count, Body body) {
  if (jobs.size() == 1)
    return device.pool->run(count(jobs[0]), [&](int chunk, Scratch&) { body(jobs[0], chunk); });
  std::vector<int> firsts{0};
  for (const ProductJob& job : jobs) firsts.push_back(firsts.back() + count(job));
  device.pool->run(firsts.back(), [&](int chunk, Scratch&) {
    size_t index = std::upper_bound(firsts.begin(), firsts.end(), chunk) - firsts.begin() - 1;
    body(jobs[index], chunk - firsts[index]);
  });
}

}  // namespace

ProductJob::ProductJob(const Device& device, const Matrix& matrix, Product operands, int rows,
                       uint8_t* packed_x, int jobs)
    : kernels_(&matrix.kernels()), product_(operands), panels_(matrix.panels()) {
  require(matrix.is_loaded_for(device), "linear: the matrix is not loaded for this device");
  int tiles = ceil_div(rows, kernels_->tile_rows);
  product_.weights = matrix.data();
  product_.bias = matrix.bias();
  product_.gated = matrix.gated();
  product_.groups = matrix.groups();
  product_.tiles = {rows, tiles};
  product_.packed_x = packed_x;
  if (tiles == 1) {
    // This case is memory-bound, and several streams get more bandwidth than one. Each thread's share of the
    // panels is cut into streams, and a chunk takes the next panel of each.
    // Every stream starts cold, so a small expert is cut for no more threads than will read it.
    parts_ = {panels_, std::min(panels_, ceil_div(device.pool->size(), jobs))};
    chunks_ = parts_.count * ceil_div(ceil_div(panels_, parts_.count), kernels_->streams(rows));
  } else {
    size_t row_bytes = size_t(matrix.groups()) * kernels_->activation_group_bytes;
    int band_rows = std::clamp<int>(BAND_BYTES_PER_LANE * std::max(8, matrix.lanes()) / row_bytes,
                                    MIN_BAND_ROWS, MAX_BAND_ROWS);
    parts_ = {tiles, ceil_div(tiles, band_rows / kernels_->tile_rows)};
    chunks_ = parts_.count * panels_;
  }
}

size_t ProductJob::packed_bytes(const Matrix& matrix, int rows) {
  return round_up<size_t>(size_t(rows) * matrix.groups() * matrix.kernels().activation_group_bytes, 64);
}

void ProductJob::multiply(int chunk) const {
  int length = chunks_ / parts_.count, part = chunk / length, index = chunk % length;
  if (product_.tiles.count > 1)
    return kernels_->multiply(product_, {parts_.start(part), parts_.start(part + 1), index, 0, 1});
  int first = parts_.start(part) + index, end = parts_.start(part + 1);
  if (first < end) kernels_->multiply(product_, {0, 1, first, length, ceil_div(end - first, length)});
}

void ProductJob::run(const Device& device, std::span<const ProductJob> jobs,
                     std::span<const uint8_t> next_weights) {
  run_all(
      device, jobs, [](const ProductJob& job) { return job.product_.tiles.count; },
      [](const ProductJob& job, int tile) { job.kernels_->pack_activations(job.product_, tile); });
  device.pool->expect(next_weights);
  run_all(
      device, jobs, [](const ProductJob& job) { return job.chunks_; },
      [](const ProductJob& job, int chunk) { job.multiply(chunk); });
}

}  // namespace tailrace::ops
