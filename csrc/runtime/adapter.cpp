#include "runtime/adapter.h"

#include <algorithm>

namespace tailrace {
namespace {

constexpr int LINE_FLOATS = 16;

// The block's part of a vector's rows. It may be empty.
Matrix::Rows shared_rows(Matrix::Rows rows, const UpBlock& block) {
  int first = std::max(rows.first, block.first_row);
  return {first, std::min(rows.first + rows.count, block.first_row + block.weights.rows) - first};
}

RankBand band_of(const Matrix& base, int panel, std::span<const UpBlock> up, int all_ranks) {
  RankBand band{nullptr, {all_ranks, all_ranks}, 0};
  for (int vector = 0; vector < 2; vector++) {
    int &first = band.first_ranks[vector], end = 0;
    for (const UpBlock& block : up) {
      if (shared_rows(base.rows_of(panel, vector), block).count <= 0) continue;
      first = std::min(first, block.first_rank);
      end = std::max(end, block.first_rank + block.weights.columns);
    }
    band.ranks = std::max(band.ranks, end - first);
  }
  // The vector with fewer ranks is padded with zeros, which must meet values that exist.
  for (int& first : band.first_ranks) first = std::min(first, all_ranks - band.ranks);
  return band;
}

}  // namespace

LowRank::LowRank(const Matrix& base, std::shared_ptr<Matrix> down, std::span<const UpBlock> up)
    : down_(std::move(down)) {
  require(down_->inputs() == base.inputs() && !down_->gated(), "adapter: the inputs do not match");
  for (const UpBlock& block : up)
    require(block.first_row >= 0 && block.first_rank >= 0 &&
                block.weights.rows <= base.outputs() * (1 + base.gated()) - block.first_row &&
                block.weights.columns <= down_->outputs() - block.first_rank,
            "adapter: a block is outside the matrix");
  const int lanes = base.lanes();
  size_t floats = LINE_FLOATS;
  for (int panel = 0; panel < base.panels(); panel++) {
    bands_.push_back(band_of(base, panel, up, down_->outputs()));
    floats += size_t(bands_.back().ranks) * 2 * lanes;
  }
  weights_.resize(floats);
  float* next = weights_.data() + -reinterpret_cast<uintptr_t>(weights_.data()) / sizeof(float) % LINE_FLOATS;
  for (int panel = 0; panel < base.panels(); next += size_t(bands_[panel++].ranks) * 2 * lanes) {
    bands_[panel].weights = next;
    for (int vector = 0; vector < 2; vector++) {
      Matrix::Rows rows = base.rows_of(panel, vector);
      for (const UpBlock& block : up) {
        auto [first, count] = shared_rows(rows, block);
        int skipped = block.first_rank - bands_[panel].first_ranks[vector];
        for (int row = first; row < first + count; row++)
          for (int rank = 0; rank < block.weights.columns; rank++)
            next[((skipped + rank) * 2 + vector) * lanes + row - rows.first] =
                block.weights.row(row - block.first_row)[rank];
      }
    }
  }
}

void Adapter::add(const Matrix& base, std::shared_ptr<Matrix> down, std::span<const UpBlock> up) {
  require(updates_.try_emplace(&base, base, std::move(down), up).second, "adapter: a matrix is updated once");
}

const LowRank* Adapter::find(const Matrix& base) const {
  auto found = updates_.find(&base);
  return found == updates_.end() ? nullptr : &found->second;
}

}  // namespace tailrace
