#include "runtime/matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime/row_formats.h"

namespace tailrace {

// The bytes that each thread loads in one turn: enough to keep threads out of each other's huge pages, and
// few enough that other models on the same threads keep serving.
constexpr size_t TURN_BYTES_PER_THREAD = 16 << 20, CHECKS_PER_TURN = 64;

// In int16, a column that is so much smaller than a neighbour keeps only a few bits. It may be dead, but it
// may also meet huge activations, which would then cost the other activations their bits.
constexpr float LOST_BELOW = 0x1p-9f;
// The same goes for a group of columns, where kernels round each group's scale.
constexpr float GROUP_LOST_BELOW = 0x1p-5f;
constexpr int SAMPLED_ROWS = 8;

constexpr size_t MIXED_HEADER_BYTES = round_up<size_t>(2 * sizeof(MixedHalf), 64);

Matrix::Matrix(const Device& device, Format format, std::vector<Source> sources, int inputs, bool gated,
               const std::vector<float>& bias)
    : isa_(device.kernels),
      format_(format),
      asked_format_(format),
      kernels_(isa_->matmul[int(format)]),
      sources_(std::move(sources)),
      inputs_(inputs),
      groups_(padded_groups(format, inputs)),
      gated_(gated) {
  require(kernels_.multiply, "this instruction set has no kernel for the format");
  for (const Source& source : sources_) {
    require(source.rows > 0, "a source has no rows");
    require(can_convert(source.format, format == Format::mixed ? source.format : format),
            "that format cannot be made from another");
    require(inputs % block_inputs(source.format) == 0, "a row is not a whole number of blocks");
    int head = source.interleaved_head;
    require(head == 0 || (head > 0 && head % 2 == 0 && source.rows % head == 0),
            "the rows are not whole heads");
    rows_ += source.rows;
  }
  require(rows_ > 0 && inputs > 0, "a matrix cannot be empty");
  require(!gated || rows_ % 2 == 0, "a gated matrix has two equal halves");
  if (format == Format::mixed) split_halves(device);
  if (bias.empty()) return;
  require(bias.size() == size_t(rows_), "a bias has one value for each row");
  bias_.resize(size_t(panels()) * 2 * isa_->lanes);
  for (int vector = 0; vector < 2 * panels(); vector++) {
    Rows rows = rows_of(vector / 2, vector % 2);
    if (rows.count) std::copy_n(&bias[rows.first], rows.count, &bias_[size_t(vector) * isa_->lanes]);
  }
}

void Matrix::split_halves(const Device& device) {
  auto middle = std::find_if(sources_.begin(), sources_.end(),
                             [&](const Source& source) { return source.format != sources_[0].format; });
  require(gated_ && middle != sources_.end(), "a mixed matrix is gated, and has two formats");
  for (auto own : {std::vector(sources_.begin(), middle), std::vector(middle, sources_.end())})
    halves_.emplace_back(device, own[0].format, own, inputs_, false, std::vector<float>());
  require(halves_[0].rows_ == halves_[1].rows_, "a gated matrix has two equal halves");
  fit_halves();
}

void Matrix::fit_halves() {
  const Matrix &gate = halves_[0], &up = halves_[1];
  groups_ = std::max(gate.groups_, up.groups_);
  kernels_.tile_rows = std::min(gate.kernels_.tile_rows, up.kernels_.tile_rows);
  kernels_.activation_group_bytes = gate.kernels_.activation_group_bytes + up.kernels_.activation_group_bytes;
}

void Matrix::set_format(Format format) {
  format_ = format;
  kernels_ = isa_->matmul[int(format)];
  groups_ = padded_groups(format, inputs_);
}

void Matrix::prefer_int16() {
  require(!pages_ && (format_ == Format::f16 || format_ == Format::bf16), "int16 replaces 16-bit floats");
  const bool fits_12_bits = std::ranges::all_of(
      sources_, [](const Source& source) { return can_convert(source.format, Format::i12); });
  if (isa_->matmul[int(Format::i16)].multiply) set_format(fits_12_bits ? Format::i12 : Format::i16);
}

void Matrix::keep_format() {
  require(!pages_, "a matrix that is loaded has its format");
  if (format_ != asked_format_) set_format(asked_format_);
}

void Matrix::stop_rounding() {
  if (kernels_.with_exact_scales) kernels_ = *kernels_.with_exact_scales;
  keep_format();
}

// A column's size is its third largest weight in a few rows, which neither an outlier nor a zero can move.
bool Matrix::has_lost_columns(Scratch& scratch) const {
  constexpr int RANKS = 3;
  const size_t width = groups_ * GROUP;
  float *largest = scratch.get<float>((RANKS + 2) * width), *row = largest + RANKS * width;
  std::fill_n(largest, RANKS * width, 0.f);
  for (int sample = 0; sample < SAMPLED_ROWS; sample++) {
    read_rows({int(int64_t(sample) * rows_ / SAMPLED_ROWS), 1}, Format::f32, reinterpret_cast<uint8_t*>(row),
              0, nullptr, reinterpret_cast<uint8_t*>(row + width));
    for (float* rank = largest; rank < row; rank += width) {
      for (int i = 0; i < inputs_; i++) {
        const float size = std::abs(row[i]);
        row[i] = std::min(size, rank[i]), rank[i] = std::max(size, rank[i]);
      }
    }
  }
  float* const sizes = row - width;
  const bool is_by_group = kernels_.with_exact_scales;
  for (float* group = sizes; is_by_group && group < sizes + inputs_; group += GROUP)
    std::fill_n(group, GROUP, *std::max_element(group, group + GROUP));
  for (float *run = sizes, *end; run < sizes + inputs_; run = end) {
    end = run + std::min<int>(INT16_RUN * GROUP, sizes + inputs_ - run);
    const auto [least, most] = std::minmax_element(run, end);
    if (*least < *most * (is_by_group ? GROUP_LOST_BELOW : LOST_BELOW)) return true;
  }
  return false;
}

size_t Matrix::bytes() const {
  if (format_ == Format::mixed) return MIXED_HEADER_BYTES + halves_[0].bytes() + halves_[1].bytes();
  return round_up<size_t>(panels() * panel_bytes(), 64);
}

void Matrix::place(uint8_t* data) {
  data_ = data;
  for (size_t i = 0; i < halves_.size(); i++) {
    Matrix& half = halves_[i];
    half.place(data + MIXED_HEADER_BYTES + i * halves_[0].bytes());
    reinterpret_cast<MixedHalf*>(data)[i] = {&half.kernels_, half.groups_, half.data_};
  }
}

Matrix::Rows Matrix::rows_of(int panel, int vector) const {
  int channel = (gated_ ? panel : 2 * panel + vector) * isa_->lanes;
  return {channel + (gated_ ? vector * outputs() : 0), std::clamp(outputs() - channel, 0, isa_->lanes)};
}

void Matrix::read_rows(Rows rows, Format format, uint8_t* out, size_t stride, float* floats,
                       uint8_t* staging) const {
  int source_start = 0;
  for (const Source& source : sources_) {
    size_t bytes = stored_row_bytes(source.format, inputs_);
    int end = std::min(rows.first + rows.count - source_start, source.rows), head = source.interleaved_head;
    for (int row = std::max(rows.first - source_start, 0); row < end;) {
      int count = head ? 1 : end - row;
      int stored = head ? row / head * head + row % (head / 2) * 2 + row % head / (head / 2) : row;
      source.file->read(source.offset + stored * bytes, count * bytes, staging);
      for (int i = 0; i < count; i++, row++, out += stride)
        convert_row(source.format, staging + i * bytes, inputs_, format, out, floats, isa_->quantize_run);
    }
    source_start += source.rows;
  }
}

void Matrix::pack_panel(int panel, Scratch& scratch) {
  if (format_ == Format::mixed) {
    for (Matrix& half : halves_)
      if (panel % 2 == 0) half.pack_panel(panel / 2, scratch);
    return;
  }
  // The extra line keeps rows of a power-of-two length from sharing one cache set.
  size_t stride = round_up<size_t>(unpacked_row_bytes(format_, inputs_), 64) + 64, lanes = isa_->lanes;
  size_t float_bytes = sizeof(float) * groups_ * GROUP;
  uint8_t* unpacked = scratch.get<uint8_t>(lanes * stride + (1 + lanes) * float_bytes);
  uint8_t* floats = unpacked + lanes * stride;
  for (int vector = 0; vector < 2; vector++) {
    Rows rows = rows_of(panel, vector);
    if (size_t(rows.count) < lanes || inputs_ < groups_ * GROUP) memset(unpacked, 0, lanes * stride);
    read_rows(rows, format_, unpacked, stride, reinterpret_cast<float*>(floats), floats + float_bytes);
    kernels().pack_weights(unpacked, stride, groups(), vector, data_ + panel * panel_bytes());
  }
}

void Matrix::load(const Device& device, const std::vector<std::shared_ptr<Matrix>>& matrices) {
  std::vector<Matrix*> rounded;
  for (const auto& matrix : matrices) {
    require(!matrix->pages_, "a matrix is loaded once");
    if (matrix->rounds_by_run()) rounded.push_back(matrix.get());
    for (Matrix& half : matrix->halves_)
      if (half.rounds_by_run()) rounded.push_back(&half);
  }
  // In turns, as below.
  for (size_t first = 0; first < rounded.size(); first += CHECKS_PER_TURN) {
    ThreadPool::Turn turn(*device.pool);
    device.pool->run(std::min(CHECKS_PER_TURN, rounded.size() - first), [&](int chunk, Scratch& scratch) {
      Matrix& matrix = *rounded[first + chunk];
      if (matrix.has_lost_columns(scratch)) matrix.stop_rounding();
    });
  }
  size_t bytes = 0;
  std::vector<int> first_panel{0};
  for (const auto& matrix : matrices) {
    if (matrix->format_ == Format::mixed) matrix->fit_halves();
    bytes += matrix->bytes();
    first_panel.push_back(first_panel.back() + matrix->panels());
  }
  auto pages = std::make_shared<Pages>(bytes + 64);  // kernels may read a little past a panel
  uint8_t* next = pages->data();
  for (const auto& matrix : matrices) {
    matrix->place(next);
    next += matrix->bytes();
  }
  auto pack = [&](int begin, int end) {
    ThreadPool::Turn turn(*device.pool);
    device.pool->run(end - begin, [&](int chunk, Scratch& scratch) {
      size_t index =
          std::upper_bound(first_panel.begin(), first_panel.end(), begin + chunk) - first_panel.begin() - 1;
      matrices[index]->pack_panel(begin + chunk - first_panel[index], scratch);
    });
  };
  // A page lands on the node that touches it first, so with several, each thread packs the panels of each
  // matrix that it will read.
  size_t turn_bytes = device.pool->spans_nodes() ? 0 : TURN_BYTES_PER_THREAD * device.pool->size();
  for (size_t first = 0, end = 1; end <= matrices.size(); end++) {
    if (end < matrices.size() && size_t(matrices[end]->data_ - matrices[first]->data_) < turn_bytes) continue;
    pack(first_panel[first], first_panel[end]);
    first = end;
  }
  for (const auto& matrix : matrices) {
    matrix->pages_ = pages;
    matrix->sources_.clear();
    for (Matrix& half : matrix->halves_) half.sources_.clear();
  }
}

void Matrix::read_row(int row, float* out) const {
  require(format_ != Format::mixed, "a mixed matrix is no embedding");
  int channels = 2 * isa_->lanes;
  kernels().unpack_channel(data_ + row / channels * panel_bytes(), row % channels, inputs_, out);
}

}  // namespace tailrace
