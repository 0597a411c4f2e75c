// MLA and sparse attention, which cache one row for each token, and the indexer that selects positions.
#include <bit>
#include <functional>

#include "ops/by_row.h"
#include "ops/ops.h"

namespace tailrace::ops {
namespace {

class RowCache {
 public:
  RowCache(Blocks blocks, Format format, int width, int group)
      : blocks_(blocks),
        is_half_(format == Format::f16),
        group_(group),
        row_bytes_(width * (is_half_ ? 2 : 4)) {
    require(is_half_ || format == Format::f32, "cached rows are f32 or f16");
    require(group > 0 && blocks.bytes >= ceil_div(BLOCK, group) * row_bytes_,
            "the blocks are too small for their rows");
  }

  const RowKernels& kernels(const Device& device) const {
    return is_half_ ? device.kernels->rows_f16 : device.kernels->rows_f32;
  }

  uint8_t* at(const Batch& batch, int row, int position) const {
    int within = group_ == 1 ? position % BLOCK : position % BLOCK / group_;
    return blocks_.at(batch.block_table(0, batch.slots[row])[position / BLOCK]) + within * row_bytes_;
  }

  // All rows are stored before any is read: a sequence may read blocks that another fills in this step.
  void store(const Device& device, const Batch& batch, int rows, Tensor x) const {
    batch.require_places(rows);
    for_each_row(device, rows, x.columns, [&](int row) {
      if (int position = batch.positions[row]; (position + 1) % group_ == 0)
        kernels(device).store(x.row(row), x.columns, at(batch, row, position));
    });
  }

 private:
  Blocks blocks_;
  bool is_half_;
  int group_;
  size_t row_bytes_;
};

// The task's scratch, which also has room for the addresses of `count` rows.
std::pair<float*, const uint8_t**> room_for(const RowsTask& task, int count, Scratch& scratch) {
  size_t floats = rows_scratch_floats(task.heads, task.key_width, task.value_width);
  float* start = scratch.get<float>(floats + 2 * size_t(count));
  return {start, reinterpret_cast<const uint8_t**>(start + floats)};
}

struct RowAttention {
  Tensor q, stored, chosen, y;
  RowLayout layout;
  RowCache cache;
  float scale;

  void operator()(const Device& device, const Batch& batch, int rows) const {
    cache.store(device, batch, rows, stored);
    // With few tokens, the heads that share a key are cut into parts, each of which reads it again.
    const int group = q.columns / layout.key_width / layout.heads, keys = rows * layout.heads;
    const int part =
        round_up(ceil_div(group, ceil_div(device.pool->size(), keys)), 2 * device.kernels->lanes);
    const int parts = ceil_div(group, part);
    device.pool->run(keys * parts, [&](int chunk, Scratch& scratch) {
      int key = chunk / parts % layout.heads, skipped = chunk % parts * part, head = key * group + skipped;
      // Early and late tokens alternate, so that each thread's share has both short and long tasks.
      int turn = chunk / parts / layout.heads, row = turn % 2 ? turn / 2 : rows - 1 - turn / 2;
      RowsTask task{.q = q.row(row) + head * layout.key_width,
                    .out = y.row(row) + head * layout.value_width,
                    .heads = std::min(part, group - skipped),
                    .key_start = key * layout.key_width,
                    .key_width = layout.key_width,
                    .value_start = layout.value_start + key * layout.value_width,
                    .value_width = layout.value_width,
                    .scale = scale};
      int most = chosen.data ? chosen.columns : batch.positions[row] + 1;
      auto [floats, addresses] = room_for(task, most, scratch);
      for (; task.count < most && (!chosen.data || chosen.row(row)[task.count] >= 0); task.count++) {
        require(!chosen.data || chosen.row(row)[task.count] <= batch.positions[row],
                "row_attention: a chosen position lies ahead");
        addresses[task.count] =
            cache.at(batch, row, chosen.data ? int(chosen.row(row)[task.count]) : task.count);
      }
      task.rows = addresses;
      cache.kernels(device).attend(task, floats);
    });
  }
};

struct PositionChoice {
  // Groups that one chunk scores, and the most scores that are held at once but for one token's.
  static constexpr int PIECE = 32 * ROW_TILE, MOST_SCORES = 1 << 22;

  Tensor q, keys, weights, y;
  RowCache cache;
  int group;

  int budget() const { return (y.columns + 1) / group - 1; }  // in groups
  int groups_of(const Batch& batch, int row) const { return (batch.positions[row] + 1) / group; }

  void score(const Device& device, const Batch& batch, int row, int first, float* scores,
             Scratch& scratch) const {
    RowsTask task{.q = q.row(row),
                  .out = scores + first,
                  .heads = q.columns / keys.columns,
                  .key_width = keys.columns,
                  .scale = 1};
    task.count = std::min(PIECE, groups_of(batch, row) - first);
    auto [floats, addresses] = room_for(task, task.count, scratch);
    for (int i = 0; i < task.count; i++) addresses[i] = cache.at(batch, row, (first + i + 1) * group - 1);
    task.rows = addresses;
    cache.kernels(device).score(task, weights.row(row), floats);
  }

  // A total order, even with NaN. Of equal scores, the earlier position ranks higher.
  static uint64_t rank_of(const float* scores, int index) {
    uint32_t bits = std::bit_cast<uint32_t>(scores[index] + 0.f);
    return uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~uint32_t(index);
  }

  void choose(const Batch& batch, int row, const float* scores, Scratch& scratch) const {
    const int groups = groups_of(batch, row), kept = budget();
    uint64_t lowest = 0;
    if (groups > kept) {
      uint64_t* ranks = scratch.get<uint64_t>(groups);
      for (int i = 0; i < groups; i++) ranks[i] = rank_of(scores, i);
      std::nth_element(ranks, ranks + kept - 1, ranks + groups, std::greater());
      lowest = ranks[kept - 1];
    }
    float* out = y.row(row);
    for (int i = 0; i < groups; i++)
      if (groups <= kept || rank_of(scores, i) >= lowest)
        for (int position = i * group; position < (i + 1) * group; position++) *out++ = position;
    for (int position = groups * group; position <= batch.positions[row]; position++) *out++ = position;
    std::fill(out, y.row(row) + y.columns, -1.f);
  }

  void operator()(const Device& device, const Batch& batch, int rows) const {
    cache.store(device, batch, rows, keys);
    for (int first = 0, end = 0; first < rows; first = end) {
      std::vector<std::pair<int, int>> pieces;  // a row, and its first group
      std::vector<size_t> offsets{0};
      for (; end < rows && offsets.back() < MOST_SCORES; end++) {
        require(batch.positions[end] < 1 << 24, "choose_positions: a position is too high for a float");
        int scored = groups_of(batch, end) > budget() ? groups_of(batch, end) : 0;
        for (int start = 0; start < scored; start += PIECE) pieces.emplace_back(end, start);
        offsets.push_back(offsets.back() + scored);
      }
      float* scores = device.pool->shared.get<float>(offsets.back() + 1);
      device.pool->run(pieces.size(), [&](int chunk, Scratch& scratch) {
        auto [row, start] = pieces[chunk];
        score(device, batch, row, start, scores + offsets[row - first], scratch);
      });
      device.pool->run(end - first, [&](int i, Scratch& scratch) {
        choose(batch, first + i, scores + offsets[i], scratch);
      });
    }
  }
};

}  // namespace

Op row_attention(Tensor q, Tensor row, Tensor chosen, RowLayout layout, Blocks blocks, Format format,
                 float scale, Tensor y) {
  auto [heads, key_width, value_start, value_width] = layout;
  require(heads > 0 && key_width > 0 && value_start >= 0 && value_width > 0 &&
              heads * key_width <= row.columns && value_start + heads * value_width <= row.columns,
          "row_attention: the keys or the values lie outside the row");
  require(
      q.columns && q.columns % (heads * key_width) == 0 && y.columns == q.columns / key_width * value_width,
      "row_attention: q or y has the wrong width");
  return RowAttention{q, row, chosen, y, layout, RowCache(blocks, format, row.columns, 1), scale};
}

Op choose_positions(Tensor q, Tensor key, Tensor weights, int group, Blocks blocks, Format format, Tensor y) {
  RowCache cache(blocks, format, key.columns, group);
  require(key.columns && q.columns && q.columns % key.columns == 0 &&
              (!weights.data || weights.columns == q.columns / key.columns),
          "choose_positions: the widths do not match");
  require((y.columns + 1) % group == 0 && y.columns + 1 >= 2 * group,
          "choose_positions: the budget is whole groups");
  auto ones = std::make_shared<std::vector<float>>(q.columns / key.columns, 1.f);
  PositionChoice choice{q, key, weights.data ? weights : Tensor{ones->data(), 0}, y, cache, group};
  return [choice, ones](const Device& device, const Batch& batch, int rows) { choice(device, batch, rows); };
}

}  // namespace tailrace::ops
