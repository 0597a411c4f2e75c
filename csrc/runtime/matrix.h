// Weight matrices, repacked into one instruction set's panels.
#pragma once

#include <memory>
#include <vector>

#include "runtime/device.h"

namespace tailrace {

// Row-major weights in a file.
struct Source {
  std::shared_ptr<InputFile> file;
  uint64_t offset = 0;
  Format format;
  int rows;
  // If not 0, the file alternates the rows of the two halves of each head of this size.
  int interleaved_head = 0;
};

class Matrix {
 public:
  // The sources' rows are stacked. If `gated`, the first half of them gate the second half.
  // In the format `mixed`, each half keeps the format of its sources.
  // `bias` is empty, or has one value for each row.
  Matrix(const Device& device, Format format, std::vector<Source> sources, int inputs, bool gated,
         const std::vector<float>& bias);

  // The load then rounds it to int16, unless that would lose some of its columns.
  void prefer_int16();
  void keep_format();  // Undoes that.
  bool is_int16() const { return has_int16_codes(format_); }

  // Reads and packs the matrices into one run of memory, in the order given.
  static void load(const Device& device, const std::vector<std::shared_ptr<Matrix>>& matrices);

  bool is_loaded_for(const Device& device) const { return pages_ && device.kernels == isa_; }
  const MatmulKernels& kernels() const { return kernels_; }
  int lanes() const { return isa_->lanes; }
  int inputs() const { return inputs_; }
  int outputs() const { return gated_ ? rows_ / 2 : rows_; }
  bool gated() const { return gated_; }
  int groups() const { return groups_; }
  int panels() const { return ceil_div(outputs(), isa_->lanes * (gated_ ? 1 : 2)); }
  size_t bytes() const;
  const uint8_t* data() const { return data_; }
  const float* bias() const { return bias_.empty() ? nullptr : bias_.data(); }

  void read_row(int row, float* out) const;

  struct Rows {
    int first, count;
  };

  // Those of the sources' rows that lie across the vector's lanes.
  Rows rows_of(int panel, int vector) const;

 private:
  size_t panel_bytes() const { return kernels_.panel_bytes(groups_); }
  void split_halves(const Device& device);
  void fit_halves();  // Takes the sizes that their kernels need.
  void set_format(Format format);
  bool rounds_by_run() const { return format_ != asked_format_ || kernels_.with_exact_scales; }
  bool has_lost_columns(Scratch& scratch) const;
  void stop_rounding();
  void place(uint8_t* data);
  void read_rows(Rows rows, Format format, uint8_t* out, size_t stride, float* floats,
                 uint8_t* staging) const;
  void pack_panel(int panel, Scratch& scratch);

  const Kernels* isa_;
  Format format_, asked_format_;
  MatmulKernels kernels_;
  std::vector<Source> sources_;
  std::vector<Matrix> halves_;  // of a mixed matrix
  int inputs_, groups_, rows_ = 0;
  bool gated_;
  std::vector<float> bias_;
  std::shared_ptr<Pages> pages_;
  uint8_t* data_ = nullptr;
};

}  // namespace tailrace
