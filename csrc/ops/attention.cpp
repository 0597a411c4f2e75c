#include <algorithm>
#include <climits>
#include <cmath>

#include "ops/ops.h"
#include "ops/shared_prefixes.h"

namespace tailrace::ops {
namespace {

// Query rows that share one pass over a span's keys and values.
constexpr int TASK_ROWS = 96;
// With fewer tasks than this for each thread, attention is split-KV: each span is a chunk of its own.
constexpr int TASKS_PER_THREAD = 8;

// Consecutive tokens of one sequence.
struct Run {
  int row, tokens;
  int end;  // as in AttentionTask
};

struct Task : AttentionTask {
  const float* earlier = nullptr;  // the merged summaries of its shared spans
  float* kept = nullptr;           // if set, its merged summaries go here, and it writes no output
};

struct Attention {
  Tensor q, k, v, y;
  std::shared_ptr<KvCache> cache;
  int layer;
  float scale;
  int window;
  AttentionExtras extras;

  int head_dim() const { return cache->shape.head_dim; }
  int group() const { return q.columns / (cache->shape.heads * head_dim()); }
  size_t summaries_floats(int tokens) const { return size_t(tokens) * group() * summary_floats(head_dim()); }

  const AttentionKernels& kernels_of(const Device& device) const {
    if (cache->shape.format == Format::q8_0) return device.kernels->attention_int8;
    if (cache->shape.format == Format::i16) return device.kernels->attention_int16;
    return cache->shape.format == Format::f32 ? device.kernels->attention_f32 : device.kernels->attention_f16;
  }

  const int32_t* blocks_of(const Batch& batch, int row) const {
    return batch.block_table(extras.cache_group, batch.slots[row]);
  }

  std::vector<Run> find_runs(const Batch& batch, int rows) const {
    require(batch.positions.size() >= size_t(rows) && batch.slots.size() >= size_t(rows),
            "attention: a row has no position or no slot");
    require(!extras.sees_ahead || batch.ends.size() >= size_t(rows), "attention: a row has no end");
    require(unsigned(extras.cache_group) < unsigned(batch.cache_groups),
            "attention: its cache group has no block tables");
    std::vector<Run> runs;
    for (int row = 0; row < rows; row++) {
      int slot = batch.slots[row], position = batch.positions[row];
      int end = extras.sees_ahead && batch.ends[row] > position ? batch.ends[row] : 0;
      int last = std::max(position, end - 1);
      require(slot >= 0 && slot < batch.table_slots && position >= 0 && last / BLOCK < batch.table_width,
              "attention: a slot or a position is outside the block tables");
      bool continues = row && slot == batch.slots[row - 1] && position == batch.positions[row - 1] + 1 &&
                       end == runs.back().end;
      const int32_t* blocks = blocks_of(batch, row);
      uint32_t highest = 0;
      for (int i = continues ? position / BLOCK : 0; i <= last / BLOCK; i++)
        highest = std::max<uint32_t>(highest, blocks[i]);
      require(highest < uint32_t(cache->blocks), "attention: a block is outside the cache");
      if (continues && (runs.back().tokens + 1) * group() <= TASK_ROWS) {
        runs.back().tokens++;
      } else {
        runs.push_back({row, 1, end});
      }
    }
    return runs;
  }

  void store(const Device& device, const Batch& batch, Run run, int head) const {
    for (int row = run.row; row < run.row + run.tokens; row++) {
      int position = batch.positions[row];
      size_t block = blocks_of(batch, row)[position / BLOCK];
      kernels_of(device).store(k.row(row) + head * head_dim(), v.row(row) + head * head_dim(), head_dim(),
                               position % BLOCK,
                               cache->head(layer, head) + block * cache->shape.block_bytes());
    }
  }

  AttentionTask task_of(const Batch& batch, Run run, int head) const {
    int column = head * group() * head_dim();
    return {
        .q = {q.row(run.row) + column, q.stride},
        .out = {y.row(run.row) + column, y.stride},
        .tokens = run.tokens,
        .group = group(),
        .head_dim = head_dim(),
        .position = batch.positions[run.row],
        .window = window,
        .end = run.end,
        .reach = extras.is_two_sided ? window : INT_MAX,
        .scale = scale,
        .cap = extras.cap,
        .sinks = extras.sinks.empty() ? nullptr : &extras.sinks[head * group()],
        .cache = cache->head(layer, head),
        .block_stride = cache->shape.block_bytes(),
        .blocks = blocks_of(batch, run.row),
    };
  }

  static size_t scratch_floats(const AttentionTask& task) {
    return attention_scratch_floats(task.tokens * task.group, task.head_dim);
  }

  static void write_output(const AttentionTask& task, const float* summary) {
    for (int token = 0; token < task.tokens; token++) {
      for (int head = 0; head < task.group; head++, summary += summary_floats(task.head_dim)) {
        const float* statistics = summary + round_up(task.head_dim, BLOCK);
        float inverse =
            1 / (task.sinks ? statistics[1] + std::exp(task.sinks[head] - statistics[0]) : statistics[1]);
        float* out = task.out.row(token) + head * task.head_dim;
        for (int d = 0; d < task.head_dim; d++) out[d] = summary[d] * inverse;
      }
    }
  }

  void finish(const Task& task, const float* total) const {
    if (!task.kept) return write_output(task, total);
    std::copy_n(total, summaries_floats(task.tokens), task.kept);
  }

  void attend_whole(const Device& device, const Task& task, Scratch& scratch) const {
    size_t floats = summaries_floats(task.tokens);
    float* total = scratch.get<float>(2 * floats + scratch_floats(task));
    float *next = total + floats, *working = next + floats;
    if (task.earlier) std::copy_n(task.earlier, floats, total);
    for (int span = task.first_span(); span < task.end_span(); span++) {
      const bool is_later = span > task.first_span(), merges = is_later || task.earlier;
      kernels_of(device).summarize(task, span, merges ? next : total, working, is_later);
      if (merges) device.kernels->merge_summaries(total, next, task.tokens * task.group, task.head_dim);
    }
    finish(task, total);
  }

  // Split-KV attention. It does the same sums and merges as attend_whole, in the same order.
  void attend_by_span(const Device& device, const std::vector<Task>& tasks) const {
    struct Piece {
      const Task* task;
      int span;
      size_t offset;
    };
    std::vector<Piece> pieces;
    std::vector<size_t> offsets{0};
    for (const Task& task : tasks) {
      size_t floats = summaries_floats(task.tokens), offset = offsets.back() + (task.earlier ? floats : 0);
      for (int span = task.first_span(); span < task.end_span(); span++, offset += floats)
        pieces.push_back({&task, span, offset});
      offsets.push_back(offset);
    }
    float* summaries = device.pool->shared.get<float>(offsets.back());
    device.pool->run(pieces.size(), [&](int chunk, Scratch& scratch) {
      auto [task, span, offset] = pieces[chunk];
      kernels_of(device).summarize(*task, span, summaries + offset, scratch.get<float>(scratch_floats(*task)),
                                   false);
    });
    device.pool->run(tasks.size(), [&](int chunk, Scratch&) {
      const Task& task = tasks[chunk];
      size_t floats = summaries_floats(task.tokens);
      float* total = summaries + offsets[chunk];
      if (task.earlier) std::copy_n(task.earlier, floats, total);
      for (size_t next = offsets[chunk] + floats; next < offsets[chunk + 1]; next += floats)
        device.kernels->merge_summaries(total, summaries + next, task.tokens * task.group, task.head_dim);
      finish(task, total);
    });
  }

  void attend(const Device& device, std::vector<Task>& tasks) const {
    for (size_t i = 1; i < tasks.size(); i++) tasks[i - 1].next = &tasks[i];
    const bool has_spans =
        std::ranges::any_of(tasks, [](const Task& task) { return task.end_span() - task.first_span() > 1; });
    const int threads = device.pool->size();
    if (has_spans && threads > 1 && tasks.size() < size_t(TASKS_PER_THREAD) * threads)
      return attend_by_span(device, tasks);
    device.pool->run(tasks.size(),
                     [&](int chunk, Scratch& scratch) { attend_whole(device, tasks[chunk], scratch); });
  }

  std::vector<SharedPrefix> find_prefixes(const Batch& batch, const std::vector<Run>& runs) const {
    std::vector<PrefixReader> readers;
    for (size_t i = 0; window == INT_MAX && runs.size() > 1 && i < runs.size(); i++) {
      const int spans = batch.positions[runs[i].row] / SPAN, rows = runs[i].tokens * group();
      if (spans && rows <= TASK_ROWS / 4)
        readers.push_back({int(i), rows, blocks_of(batch, runs[i].row), spans});
    }
    return shared_prefixes(std::move(readers), TASK_ROWS);
  }

  // Attends to each prefix once, for all of its runs, and lets their tasks go on from there. The result
  // holds the summaries that those tasks refer to.
  std::vector<float> attend_prefixes(const Device& device, const Batch& batch, const std::vector<Run>& runs,
                                     std::vector<Task>& tasks) const {
    const std::vector<SharedPrefix> prefixes = find_prefixes(batch, runs);
    size_t tokens = 0;
    for (const SharedPrefix& prefix : prefixes)
      for (int run : prefix.runs) tokens += runs[run].tokens;
    const int heads = cache->shape.heads, width = group() * head_dim();
    std::vector<float> queries(tokens * q.columns), summaries(heads * summaries_floats(tokens));
    float *next_query = queries.data(), *next_summary = summaries.data();
    std::vector<Task> shared;
    for (int head = 0; head < heads; head++) {
      for (const SharedPrefix& prefix : prefixes) {
        Task& whole = shared.emplace_back(tasks[head * runs.size() + prefix.runs[0]]);
        whole.q = {next_query, width};
        whole.tokens = whole.position = 0;
        whole.end = prefix.spans * SPAN;
        whole.reach = INT_MAX;
        whole.kept = next_summary;
        for (int run : prefix.runs) {
          Task& own = tasks[head * runs.size() + run];
          for (int token = 0; token < own.tokens; token++)
            next_query = std::copy_n(own.q.row(token), width, next_query);
          own.shared_spans = prefix.spans;
          own.earlier = next_summary;
          next_summary += summaries_floats(own.tokens);
          whole.tokens += own.tokens;
        }
      }
    }
    attend(device, shared);
    return summaries;
  }

  void operator()(const Device& device, const Batch& batch, int rows) const {
    require(kernels_of(device).store, "attention: this instruction set has no kernel for the KV cache");
    std::vector<Run> runs = find_runs(batch, rows);
    std::vector<Task> tasks;
    // Head by head, so that each thread's share has both short and long tasks.
    for (int head = 0; head < cache->shape.heads; head++)
      for (Run run : runs) tasks.push_back({task_of(batch, run, head)});
    // All rows are stored first: a sequence may read blocks that another fills in this very step.
    device.pool->run(k.data ? tasks.size() : 0, [&](int chunk, Scratch&) {
      store(device, batch, runs[chunk % runs.size()], chunk / runs.size());
    });
    const std::vector<float> prefix_summaries = attend_prefixes(device, batch, runs, tasks);
    attend(device, tasks);
  }
};

}  // namespace

Op paged_attention(Tensor q, Tensor k, Tensor v, std::shared_ptr<KvCache> cache, int layer, float scale,
                   int window, Tensor y, AttentionExtras extras) {
  const KvCache::Shape& shape = cache->shape;
  require(layer >= 0 && layer < shape.layers && window >= 0,
          "attention: the layer or the window is out of range");
  const int width = shape.heads * shape.head_dim;
  require((!k.data || k.columns == width) && v.columns == k.columns,
          "attention: k or v does not fit the cache");
  require(q.columns && q.columns % width == 0 && y.columns == q.columns,
          "attention: q or y has the wrong width");
  require(extras.sinks.empty() || extras.sinks.size() == size_t(q.columns / shape.head_dim),
          "attention: each query head has one sink");
  return Attention{q, k, v, y, std::move(cache), layer, scale, window ? window : INT_MAX, std::move(extras)};
}

}  // namespace tailrace::ops
