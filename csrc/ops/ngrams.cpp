// Hashed n-gram embeddings. The table can outweigh the rest of a model, and a token reads only a few
// of its rows, so it stays in its files.
#include <algorithm>

#include "ops/ops.h"
#include "runtime/row_formats.h"

namespace tailrace::ops {

Op ngram_embedding(std::vector<Source> table, NgramHash hash, Tensor y) {
  const int heads = hash.sizes.size(), lengths = int(hash.multipliers.size()) - 1;
  require(lengths > 0 && heads && heads % lengths == 0 && hash.offsets.size() == hash.sizes.size() &&
              y.columns % heads == 0,
          "ngram_embedding: the heads do not match");
  const int width = y.columns / heads;
  std::vector<int64_t> firsts{0};
  for (const Source& source : table) {
    require(source.rows >= 0 && !source.interleaved_head &&
                (!is_integer(source.format) || width % (GROUP * coding_of(source.format).run) == 0),
            "ngram_embedding: a row is not a whole number of blocks");
    firsts.push_back(firsts.back() + source.rows);
  }
  for (int head = 0; head < heads; head++)
    require(hash.sizes[head] > 0 && hash.offsets[head] >= 0 &&
                hash.sizes[head] <= firsts.back() - hash.offsets[head],
            "ngram_embedding: a head's rows lie outside the table");

  return [=](const Device& device, const Batch& batch, int rows) {
    batch.require_places(rows);
    device.pool->run(rows * heads, [&](int chunk, Scratch& scratch) {
      int row = chunk / heads, head = chunk % heads, position = batch.positions[row];
      require(batch.history && position < batch.history_width,
              "ngram_embedding: a position is outside the history");
      const int32_t* ids = batch.history + size_t(batch.slots[row]) * batch.history_width;
      uint64_t code = uint64_t(ids[position]) * hash.multipliers[0];
      bool is_past = false;
      for (int back = 1; back <= 1 + head / (heads / lengths); back++) {
        is_past = is_past || back > position || ids[position - back] == hash.boundary;
        code ^= uint64_t(is_past ? hash.boundary : ids[position - back]) * hash.multipliers[back];
      }
      int64_t index = code % hash.sizes[head] + hash.offsets[head];
      size_t part = std::upper_bound(firsts.begin(), firsts.end(), index) - firsts.begin() - 1;
      const Source& source = table[part];
      size_t bytes = stored_row_bytes(source.format, width), padded = round_up(width, GROUP);
      float* floats = scratch.get<float>(3 * padded);
      auto* stored = reinterpret_cast<uint8_t*>(floats + 2 * padded);
      source.file->read(source.offset + (index - firsts[part]) * bytes, bytes, stored);
      convert_row(source.format, stored, width, Format::f32, reinterpret_cast<uint8_t*>(floats),
                  floats + padded);
      std::copy_n(floats, width, y.row(row) + head * width);
    });
  };
}

}  // namespace tailrace::ops
