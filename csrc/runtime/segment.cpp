#include "runtime/segment.h"

#include <chrono>

namespace tailrace {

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
