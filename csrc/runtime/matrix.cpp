#include "runtime/matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace tailrace {
namespace {

size_t row_bytes(Format format, int inputs) { return size_t(inputs) * (format == Format::f32 ? 4 : 2); }

template <class From>
void convert_from(const uint8_t* bytes, int count, Format format, uint8_t* out) {
  for (int i = 0; i < count; i++) {
    float value = to_float(reinterpret_cast<const From*>(bytes)[i]);
    if (format == Format::f32) {
      reinterpret_cast<float*>(out)[i] = value;
    } else if (format == Format::bf16) {
      reinterpret_cast<Bfloat*>(out)[i] = to_bfloat(value);
    } else {
      if (std::abs(value) > HALF_MAX) throw std::runtime_error("a weight is too large for float16");
      reinterpret_cast<Half*>(out)[i] = to_half(value);
    }
  }
}

void convert(Format from, const uint8_t* bytes, int count, Format to, uint8_t* out) {
  if (from == to) {
    memcpy(out, bytes, row_bytes(to, count));
  } else if (from == Format::f32) {
    convert_from<float>(bytes, count, to, out);
  } else if (from == Format::f16) {
    convert_from<Half>(bytes, count, to, out);
  } else {
    convert_from<Bfloat>(bytes, count, to, out);
  }
}

}  // namespace

Matrix::Matrix(const Device& device, Format format, std::vector<Source> sources, int inputs, bool gated,
               const std::vector<float>& bias)
    : isa_(device.kernels), format_(format), sources_(std::move(sources)), inputs_(inputs), gated_(gated) {
  for (const Source& source : sources_) {
    require(source.rows > 0, "a source has no rows");
    rows_ += source.rows;
  }
  require(rows_ > 0 && inputs > 0, "a matrix cannot be empty");
  require(!gated || rows_ % 2 == 0, "a gated matrix has two equal halves");
  if (bias.empty()) return;
  require(bias.size() == size_t(rows_), "a bias has one value for each row");
  bias_.resize(size_t(panels()) * 2 * isa_->lanes);
  for (int vector = 0; vector < 2 * panels(); vector++) {
    Rows rows = rows_of(vector / 2, vector % 2);
    if (rows.count) std::copy_n(&bias[rows.first], rows.count, &bias_[size_t(vector) * isa_->lanes]);
  }
}

Matrix::Rows Matrix::rows_of(int panel, int vector) const {
  int channel = (gated_ ? panel : 2 * panel + vector) * isa_->lanes;
  return {channel + (gated_ ? vector * outputs() : 0), std::clamp(outputs() - channel, 0, isa_->lanes)};
}

void Matrix::read_rows(Rows rows, uint8_t* out, size_t stride, uint8_t* staging) const {
  int source_start = 0;
  for (const Source& source : sources_) {
    int begin = std::max(rows.first, source_start);
    int end = std::min(rows.first + rows.count, source_start + source.rows);
    if (begin < end) {
      size_t bytes = row_bytes(source.format, inputs_), skipped = (begin - source_start) * bytes;
      source.file->read(source.offset + skipped, (end - begin) * bytes, staging);
      for (int row = begin; row < end; row++)
        convert(source.format, staging + (row - begin) * bytes, inputs_, format_,
                out + (row - rows.first) * stride);
    }
    source_start += source.rows;
  }
}

void Matrix::pack_panel(int panel, Scratch& scratch) {
  // The extra line keeps rows of a power-of-two length from sharing one cache set.
  size_t stride = row_bytes(format_, groups() * GROUP) + 64, lanes = isa_->lanes;
  uint8_t* padded = scratch.get<uint8_t>(lanes * (stride + row_bytes(Format::f32, inputs_)));
  for (int vector = 0; vector < 2; vector++) {
    Rows rows = rows_of(panel, vector);
    if (size_t(rows.count) < lanes || inputs_ % GROUP) memset(padded, 0, lanes * stride);
    read_rows(rows, padded, stride, padded + lanes * stride);
    kernels().pack_weights(padded, stride, groups(), vector, data_ + panel * panel_bytes());
  }
}

void Matrix::load(const Device& device, const std::vector<std::shared_ptr<Matrix>>& matrices) {
  size_t bytes = 0;
  std::vector<int> first_panel{0};
  for (const auto& matrix : matrices) {
    require(!matrix->pages_, "a matrix is loaded once");
    bytes += matrix->bytes();
    first_panel.push_back(first_panel.back() + matrix->panels());
  }
  auto pages = std::make_shared<Pages>(bytes + 64);  // kernels may read a little past a panel
  uint8_t* next = pages->data();
  for (const auto& matrix : matrices) {
    matrix->data_ = next;
    next += matrix->bytes();
  }
  ThreadPool::Turn turn(*device.pool);
  device.pool->run(first_panel.back(), [&](int panel, Scratch& scratch) {
    size_t index = std::upper_bound(first_panel.begin(), first_panel.end(), panel) - first_panel.begin() - 1;
    matrices[index]->pack_panel(panel - first_panel[index], scratch);
  });
  for (const auto& matrix : matrices) {
    matrix->pages_ = pages;
    matrix->sources_.clear();
  }
}

void Matrix::read_row(int row, float* out) const {
  int channels = 2 * isa_->lanes;
  kernels().unpack_channel(data_ + row / channels * panel_bytes(), row % channels, inputs_, out);
}

}  // namespace tailrace
