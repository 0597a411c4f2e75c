#include "runtime/segment.h"

#include <chrono>

namespace tailrace {

void Batch::require_places(int rows) const {
  require(positions.size() >= size_t(rows) && slots.size() >= size_t(rows),
          "a row has no position or no slot");
  for (int row = 0; row < rows; row++)
    require(slots[row] >= 0 && slots[row] < table_slots && positions[row] >= 0 &&
                positions[row] / BLOCK < table_width,
            "a slot or a position is outside the block tables");
}

void Segment::run(const Batch& batch, std::span<double> seconds) const {
  using Clock = std::chrono::steady_clock;
  require(seconds.empty() || seconds.size() == entries_.size(), "a profile has one entry for each op");
  ThreadPool::Turn turn(*device.pool);
  for (size_t i = 0; i < entries_.size(); i++) {
    int rows = entries_[i].rows == Rows::tokens ? batch.tokens : batch.wanted_count;
    require(rows >= 0 && rows <= entries_[i].capacity, "the step has more rows than the buffers");
    if (rows == 0) continue;
    auto start = seconds.empty() ? Clock::time_point() : Clock::now();
    entries_[i].op(device, batch, rows);
    if (!seconds.empty()) seconds[i] += std::chrono::duration<double>(Clock::now() - start).count();
  }
}

}  // namespace tailrace
