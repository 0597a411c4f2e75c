// LoRA adapters. A row that uses one gets x @ down.T @ up.T added to each adapted matmul.
#pragma once

#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/matrix.h"

namespace tailrace {

// A part of `up`, as [row][rank]. All else is zero, since stacked modules have ranks of their own.
struct UpBlock {
  int first_row, first_rank;
  Tensor weights;
};

class LowRank {
 public:
  // `down` has an output for each rank. The blocks' rows count as the base's sources do.
  LowRank(const Matrix& base, std::shared_ptr<Matrix> down, std::span<const UpBlock> up);
  LowRank(const LowRank&) = delete;

  const Matrix& down() const { return *down_; }
  // One for each of the base's panels.
  std::span<const RankBand> bands() const { return bands_; }

 private:
  std::shared_ptr<Matrix> down_;
  std::vector<RankBand> bands_;
  std::vector<float> weights_;
};

class Adapter {
 public:
  Adapter() = default;
  Adapter(const Adapter&) = delete;

  void add(const Matrix& base, std::shared_ptr<Matrix> down, std::span<const UpBlock> up);
  // Null if the adapter leaves the matrix as it is.
  const LowRank* find(const Matrix& base) const;

 private:
  std::unordered_map<const Matrix*, LowRank> updates_;
};

}  // namespace tailrace
