#include "runtime/segment.h"

#include <chrono>

namespace tailrace {
namespace {

std::vector<AdaptedRows> group_by_adapter(const Batch& batch, Rows kind) {
  std::vector<AdaptedRows> groups;
  for (const Adapter* adapter : batch.adapters) groups.push_back({adapter, {}});
  int rows = groups.empty() ? 0 : kind == Rows::tokens ? batch.tokens : batch.wanted_count;
  for (int row = 0; row < rows; row++) {
    require(kind == Rows::tokens || size_t(row) < batch.wanted.size(), "a wanted row is missing");
    size_t token = kind == Rows::tokens ? row : batch.wanted[row];
    require(token < batch.adapter_ids.size() && batch.adapter_ids[token] < int(groups.size()),
            "a row's adapter is unknown");
    if (int id = batch.adapter_ids[token]; id >= 0) groups[id].rows.push_back(row);
  }
  std::erase_if(groups, [](const AdaptedRows& group) { return group.rows.empty(); });
  return groups;
}

}  // namespace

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
  const auto of_tokens = group_by_adapter(batch, Rows::tokens),
             of_wanted = group_by_adapter(batch, Rows::wanted);
  Batch for_op = batch;
  ThreadPool::Turn turn(*device.pool);
  for (size_t i = 0; i < entries_.size(); i++) {
    int rows = entries_[i].rows == Rows::tokens ? batch.tokens : batch.wanted_count;
    require(rows >= 0 && rows <= entries_[i].capacity, "the step has more rows than the buffers");
    if (rows == 0) continue;
    auto start = seconds.empty() ? Clock::time_point() : Clock::now();
    for_op.adapted = entries_[i].rows == Rows::tokens ? of_tokens : of_wanted;
    entries_[i].op(device, for_op, rows);
    if (!seconds.empty()) seconds[i] += std::chrono::duration<double>(Clock::now() - start).count();
  }
}

}  // namespace tailrace
