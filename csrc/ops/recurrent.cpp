// The ops that keep a state for each sequence, in the blocks of a cache group.
#include <algorithm>
#include <cmath>

#include "ops/ops.h"

namespace tailrace::ops {
namespace {

// One sequence's rows. It writes the state at its end and, on its way, that of the last block that it fills.
struct Chunk {
  int row, tokens;
  const float* from;  // null at the start of a sequence
  float* to;
  int filling;      // tokens, or 0 if it has no such block on its way
  float* snapshot;  // may be `from`, and so may `to`
};

std::vector<Chunk> chunks_of(const Batch& batch, int rows, Blocks states, int cache_group) {
  batch.require_places(rows);
  require(unsigned(cache_group) < unsigned(batch.cache_groups), "a state's cache group has no block tables");
  std::vector<Chunk> chunks;
  for (int row = 0, next = 1; row < rows; row = next++) {
    while (next < rows && batch.slots[next] == batch.slots[row] &&
           batch.positions[next] == batch.positions[next - 1] + 1)
      next++;
    auto state_at = [&](int position) {
      return reinterpret_cast<float*>(
          states.at(batch.block_table(cache_group, batch.slots[row])[position / BLOCK]));
    };
    int start = batch.positions[row], end = start + next - row, filled = end / BLOCK * BLOCK;
    int filling = start < filled && filled < end ? filled - start : 0;
    chunks.push_back({row, next - row, start ? state_at(start - 1) : nullptr, state_at(end - 1), filling,
                      filling ? state_at(filled - 1) : nullptr});
  }
  return chunks;
}

// The state is the latest inputs, the oldest first.
struct Convolution {
  static constexpr int PIECE = 1024;  // columns

  Tensor x, taps, y;
  Blocks states;
  int dilation;
  bool has_silu;
  int cache_group;

  int past() const { return (taps.rows - 1) * dilation; }

  void run(const Device& device, const Chunk& chunk, int column, Scratch& scratch) const {
    const int count = std::min(PIECE, x.columns - column);
    auto input = [&](int token) -> const float* {
      if (token >= 0) return x.row(chunk.row + token) + column;
      return chunk.from ? chunk.from + size_t(past() + token) * x.columns + column : nullptr;
    };
    auto** inputs = scratch.get<const float*>(taps.rows);
    for (int token = 0; token < chunk.tokens; token++) {
      for (int tap = 0; tap < taps.rows; tap++) inputs[tap] = input(token - past() + tap * dilation);
      device.kernels->convolve(inputs, taps.data + column, taps.rows, taps.stride, count, has_silu,
                               y.row(chunk.row + token) + column);
    }
    auto keep = [&](int tokens, float* state) {
      for (int i = 0; i < past(); i++, state += x.columns) {
        const float* values = input(tokens - past() + i);
        values ? std::copy_n(values, count, state + column) : std::fill_n(state + column, count, 0.f);
      }
    };
    keep(chunk.tokens, chunk.to);  // first, while `from` is still whole
    if (chunk.filling) keep(chunk.filling, chunk.snapshot);
  }

  void operator()(const Device& device, const Batch& batch, int rows) const {
    const std::vector<Chunk> chunks = chunks_of(batch, rows, states, cache_group);
    device.pool->run(chunks.size() * ceil_div(x.columns, PIECE), [&](int piece, Scratch& scratch) {
      run(device, chunks[piece % chunks.size()], piece / chunks.size() * PIECE, scratch);
    });
  }
};

// The state is [head][strip][key dimension][the strip's value dimensions]. A strip fits the L1 cache.
struct DeltaRule {
  Tensor q, k, v, a, b, y;
  std::vector<float> rates, biases;
  int key_heads;
  Blocks states;
  int cache_group;

  void run(const Device& device, const Chunk& chunk, int head, Scratch& scratch) const {
    const int key_dim = k.columns / key_heads, value_dim = v.columns / a.columns;
    float* state = scratch.get<float>(key_dim * STRIP + 2 * chunk.tokens);
    float *decays = state + key_dim * STRIP, *gains = decays + chunk.tokens;
    for (int token = 0; token < chunk.tokens; token++) {
      float time = a.row(chunk.row + token)[head] + biases[head];
      decays[token] = std::exp(-rates[head] * (std::max(time, 0.f) + std::log1p(std::exp(-std::abs(time)))));
      gains[token] = 1 / (1 + std::exp(-b.row(chunk.row + token)[head]));
    }
    for (int first = 0; first < value_dim; first += STRIP) {
      const int width = std::min(STRIP, value_dim - first), column = head * value_dim + first;
      const int key_column = head / (a.columns / key_heads) * key_dim;
      const size_t offset = size_t(column) * key_dim;
      auto copy = [&](const float* from, int from_stride, float* to, int to_stride) {
        if (width == STRIP) return void(std::copy_n(from, key_dim * STRIP, to));
        for (int i = 0; i < key_dim; i++) std::copy_n(from + i * from_stride, width, to + i * to_stride);
      };
      auto advance = [&](int begin, int end, float* kept) {
        auto part = [&](Tensor whole, int start, int columns) {
          return Tensor{whole.row(chunk.row + begin) + start, whole.stride, columns};
        };
        device.kernels->delta_rule(
            {part(q, key_column, key_dim), part(k, key_column, key_dim), part(v, column, width),
             part(y, column, width), decays + begin, gains + begin, end - begin},
            state);
        copy(state, STRIP, kept + offset, width);
      };
      if (!chunk.from || width < STRIP) std::fill_n(state, key_dim * STRIP, 0.f);
      if (chunk.from) copy(chunk.from + offset, width, state, STRIP);
      if (chunk.filling) advance(0, chunk.filling, chunk.snapshot);
      advance(chunk.filling, chunk.tokens, chunk.to);
    }
  }

  void operator()(const Device& device, const Batch& batch, int rows) const {
    const std::vector<Chunk> chunks = chunks_of(batch, rows, states, cache_group);
    device.pool->run(chunks.size() * a.columns, [&](int task, Scratch& scratch) {
      run(device, chunks[task % chunks.size()], task / chunks.size(), scratch);
    });
  }
};

}  // namespace

Op convolve(Tensor x, Tensor taps, int dilation, bool has_silu, Blocks states, Tensor y, int cache_group) {
  require(taps.rows > 0 && dilation > 0 && taps.columns == x.columns && y.columns == x.columns,
          "convolve: the widths do not match");
  Convolution convolution{x, taps, y, states, dilation, has_silu, cache_group};
  require(states.bytes >= sizeof(float) * convolution.past() * x.columns,
          "convolve: the blocks are too small");
  return convolution;
}

Op delta_rule(Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, std::vector<float> rates,
              std::vector<float> biases, int key_heads, Blocks states, Tensor y, int cache_group) {
  int heads = rates.size();
  require(heads && key_heads > 0 && heads % key_heads == 0 && biases.size() == rates.size() &&
              a.columns == heads && b.columns == heads && q.columns == k.columns &&
              k.columns % key_heads == 0 && v.columns % heads == 0 && y.columns == v.columns,
          "delta_rule: the widths do not match");
  require(states.bytes >= sizeof(float) * (k.columns / key_heads) * v.columns,
          "delta_rule: the blocks are too small");
  return DeltaRule{q, k, v, a, b, y, std::move(rates), std::move(biases), key_heads, states, cache_group};
}

}  // namespace tailrace::ops
