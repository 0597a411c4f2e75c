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
  std::vector<float> bias;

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
      device.kernels->convolve(inputs, taps.data + column, taps.rows, taps.stride,
                               bias.empty() ? nullptr : &bias[column], count, has_silu,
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

// The gated delta rule, or Mamba-2 if `b` is empty. Mamba-2's C, B, x and dt are q, k, v and a here.
// The state is [head][strip][key dimension][the strip's value dimensions]. A strip fits the L1 cache.
struct Recurrence {
  Tensor q, k, v, a, b, y;
  StateSpace space;
  Blocks states;
  int cache_group;

  Recurrence checked() const {
    const size_t heads = space.rates.size();
    require(heads && space.groups > 0 && heads % space.groups == 0 && space.biases.size() == heads &&
                space.skips.size() == heads && size_t(a.columns) == heads &&
                (!b.data || b.columns == a.columns) && q.columns == k.columns &&
                k.columns % space.groups == 0 && v.columns % heads == 0 && y.columns == v.columns,
            "a recurrence's widths do not match");
    require(states.bytes >= sizeof(float) * (k.columns / space.groups) * v.columns,
            "a recurrence's blocks are too small");
    return *this;
  }

  void run(const Device& device, const Chunk& chunk, int head, Scratch& scratch) const {
    const int key_dim = k.columns / space.groups, value_dim = v.columns / a.columns;
    float* padded = scratch.get<float>(key_dim * STRIP + 2 * chunk.tokens);
    float *decays = padded + key_dim * STRIP, *gains = decays + chunk.tokens;
    for (int token = 0; token < chunk.tokens; token++) {
      const float time = a.row(chunk.row + token)[head] + space.biases[head];
      const float softplus = std::max(time, 0.f) + std::log1p(std::exp(-std::abs(time)));
      const float step = std::min(std::max(softplus, space.step_limits[0]), space.step_limits[1]);
      decays[token] = std::exp(-space.rates[head] * step);
      gains[token] = b.data ? 1 / (1 + std::exp(-b.row(chunk.row + token)[head])) : step;
    }
    for (int first = 0; first < value_dim; first += STRIP) {
      const int width = std::min(STRIP, value_dim - first), column = head * value_dim + first;
      const int key_column = head / (a.columns / space.groups) * key_dim;
      const size_t offset = size_t(column) * key_dim;
      // A whole strip is read and written in its blocks. A narrower one is padded in the scratch.
      const bool is_whole = width == STRIP;
      auto copy = [&](const float* from, int from_stride, float* to, int to_stride) {
        for (int i = 0; i < key_dim; i++) std::copy_n(from + i * from_stride, width, to + i * to_stride);
      };
      const float* state = chunk.from && is_whole ? chunk.from + offset : padded;
      if (state == padded) std::fill_n(padded, key_dim * STRIP, 0.f);
      if (chunk.from && !is_whole) copy(chunk.from + offset, width, padded, STRIP);
      auto advance = [&](int begin, int end, float* kept) {
        auto part = [&](Tensor whole, int start, int columns) {
          return Tensor{whole.row(chunk.row + begin) + start, whole.stride, columns};
        };
        float* next = is_whole ? kept + offset : padded;
        device.kernels->delta_rule({part(q, key_column, key_dim), part(k, key_column, key_dim),
                                    part(v, column, width), part(y, column, width), decays + begin,
                                    gains + begin, end - begin, b.data != nullptr, space.skips[head]},
                                   state, next);
        if (!is_whole) copy(padded, STRIP, kept + offset, width);
        state = next;
      };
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

Op convolve(Tensor x, Tensor taps, int dilation, bool has_silu, Blocks states, Tensor y, int cache_group,
            std::vector<float> bias) {
  require(taps.rows > 0 && dilation > 0 && taps.columns == x.columns && y.columns == x.columns &&
              (bias.empty() || bias.size() == size_t(x.columns)),
          "convolve: the widths do not match");
  Convolution convolution{x, taps, y, states, dilation, has_silu, cache_group, std::move(bias)};
  require(states.bytes >= sizeof(float) * convolution.past() * x.columns,
          "convolve: the blocks are too small");
  return convolution;
}

Op delta_rule(Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, std::vector<float> rates,
              std::vector<float> biases, int key_heads, Blocks states, Tensor y, int cache_group) {
  std::vector<float> skips(rates.size());
  StateSpace space{std::move(rates), std::move(biases), std::move(skips), key_heads, {0, INFINITY}};
  return Recurrence{q, k, v, a, b, y, std::move(space), states, cache_group}.checked();
}

Op selective_scan(Tensor x, Tensor b, Tensor c, Tensor dt, StateSpace space, Blocks states, Tensor y,
                  int cache_group) {
  return Recurrence{c, b, x, dt, {}, y, std::move(space), states, cache_group}.checked();
}

}  // namespace tailrace::ops
