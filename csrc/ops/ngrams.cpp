// Hashed n-gram embeddings. The table can outweigh the rest of a model, and a token reads only a few
// of its rows, so it stays in its files.
#include <algorithm>

#include "ops/ops.h"
#include "runtime/row_formats.h"

namespace tailrace::ops {
namespace {

struct Ngrams {
  std::vector<TablePart> table;
  std::vector<int64_t> firsts;  // each part's first row, and then the end
  NgramHash hash;
  Tensor y;

  int heads() const { return hash.sizes.size(); }
  int width() const { return y.columns / heads(); }

  struct Place {
    const TablePart& part;
    uint64_t offset;
    size_t bytes;
  };

  Place place_of(const Batch& batch, int row, int head) const {
    const int position = batch.positions[row], earlier = 1 + head / (heads() / (hash.multipliers.size() - 1));
    require(batch.history && position < batch.history_width,
            "ngram_embedding: a position is outside the history");
    const int32_t* ids = batch.history + size_t(batch.slots[row]) * batch.history_width;
    uint64_t code = uint64_t(ids[position]) * hash.multipliers[0];
    bool is_past = false;
    for (int back = 1; back <= earlier; back++) {
      is_past = is_past || back > position || ids[position - back] == hash.boundary;
      code ^= uint64_t(is_past ? hash.boundary : ids[position - back]) * hash.multipliers[back];
    }
    int64_t index = code % hash.sizes[head] + hash.offsets[head];
    size_t which = std::upper_bound(firsts.begin(), firsts.end(), index) - firsts.begin() - 1;
    const TablePart& part = table[which];
    size_t bytes = part.byte_values.empty() ? stored_row_bytes(part.source.format, width()) : width();
    return {part, part.source.offset + (index - firsts[which]) * bytes, bytes};
  }

  void operator()(const Device& device, const Batch& batch, int rows) const {
    batch.require_places(rows);
    // All rows are prefetched before any is read, so that the disk serves many at once.
    device.pool->run(rows * heads(), [&](int chunk, Scratch&) {
      auto [part, offset, bytes] = place_of(batch, chunk / heads(), chunk % heads());
      part.source.file->expect(offset, bytes);
    });
    device.pool->run(rows * heads(), [&](int chunk, Scratch& scratch) {
      auto [part, offset, bytes] = place_of(batch, chunk / heads(), chunk % heads());
      size_t padded = round_up(width(), GROUP);
      float* floats = scratch.get<float>(3 * padded);
      auto* stored = reinterpret_cast<uint8_t*>(floats + 2 * padded);
      part.source.file->read(offset, bytes, stored);
      if (part.byte_values.empty()) {
        convert_row(part.source.format, stored, width(), Format::f32, reinterpret_cast<uint8_t*>(floats),
                    floats + padded);
      } else {
        for (int i = 0; i < width(); i++) floats[i] = part.byte_values[stored[i]];
      }
      std::copy_n(floats, width(), y.row(chunk / heads()) + chunk % heads() * width());
    });
  }
};

}  // namespace

Op ngram_embedding(std::vector<TablePart> table, NgramHash hash, Tensor y) {
  const int heads = hash.sizes.size(), lengths = int(hash.multipliers.size()) - 1;
  require(lengths > 0 && heads && heads % lengths == 0 && hash.offsets.size() == hash.sizes.size() &&
              y.columns % heads == 0,
          "ngram_embedding: the heads do not match");
  std::vector<int64_t> firsts{0};
  for (const auto& [source, byte_values] : table) {
    require(
        source.rows >= 0 && !source.interleaved_head && (byte_values.empty() || byte_values.size() == 256) &&
            (!is_integer(source.format) || y.columns / heads % (GROUP * coding_of(source.format).run) == 0),
        "ngram_embedding: a part's rows cannot be read");
    firsts.push_back(firsts.back() + source.rows);
  }
  for (int head = 0; head < heads; head++)
    require(hash.sizes[head] > 0 && hash.offsets[head] >= 0 &&
                hash.sizes[head] <= firsts.back() - hash.offsets[head],
            "ngram_embedding: a head's rows lie outside the table");
  return Ngrams{std::move(table), std::move(firsts), std::move(hash), y};
}

}  // namespace tailrace::ops
