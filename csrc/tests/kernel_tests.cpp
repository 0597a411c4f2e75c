// The runtime and the kernels without Python, for sanitizers and emulators. Buffers have their
// exact sizes, so that a stray access shows.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <stdexcept>

#include "ops/ops.h"
#include "ops/sampler.h"
#include "runtime/adapter.h"
#include "runtime/blocks.h"
#include "runtime/row_formats.h"

using namespace tailrace;

namespace {

int failures = 0;
std::mt19937 generator;

void expect(bool condition, const std::string& what) {
  if (!condition && failures++ < 20) printf("FAILED: %s\n", what.c_str());
}

struct Values {
  Values(int rows, int columns) : rows(rows), columns(columns), data(size_t(rows) * columns) {
    // Few enough bits that every format holds them exactly.
    for (float& value : data) value = (int(generator() % 65) - 32) / 32.f;
  }

  operator Tensor() { return from(0); }
  Tensor from(int row) { return {&at(row, 0), columns, columns, rows - row}; }
  float& at(int row, int column) { return data[size_t(row) * columns + column]; }

  int rows, columns;
  std::vector<float> data;
};

void run(const Device& device, Op op, const Batch& batch) {
  Segment segment(device);
  segment.append(std::move(op), Rows::tokens, batch.tokens);
  segment.run(batch);
}

std::shared_ptr<Matrix> load(const Device& device, Format format, Format stored, const void* data, int rows,
                             int inputs, bool gated) {
  char path[] = "/tmp/tailrace-weights-XXXXXX";
  int descriptor = mkstemp(path);
  ssize_t bytes = rows * stored_row_bytes(stored, inputs);
  expect(write(descriptor, data, bytes) == bytes, "writing the weights");
  std::vector<Source> sources{{std::make_shared<InputFile>(path), 0, stored, rows}};
  close(descriptor);
  unlink(path);
  auto matrix = std::make_shared<Matrix>(device, format, sources, inputs, gated, std::vector<float>());
  Matrix::load(device, {matrix});
  return matrix;
}

// Rows of random blocks with finite scales. A format with a codebook gets a random one.
std::vector<uint8_t> random_rows(Format format, int rows, int inputs) {
  if (Indexing indexing = indexing_of(format); indexing.has_codebook()) {
    std::vector<uint8_t> ranks(indexing.width << indexing.bits);
    for (uint8_t& rank : ranks) rank = generator() % (indexing.width == 4 ? 8 : 3);
    set_codebook(format, ranks);
  }
  const size_t row_bytes = stored_row_bytes(format, inputs);
  std::vector<uint8_t> bytes(rows * row_bytes);
  // Every aligned pair of bytes is a finite half, wherever the format keeps its scales.
  for (size_t i = 0; i < bytes.size(); i++) bytes[i] = generator() & (i % 2 ? 0xfb : 0xff);
  for (size_t i = 0; format == Format::mxfp4 && i < bytes.size(); i += 17) bytes[i] = 120 + bytes[i] % 8;
  for (size_t i = 55; format == Format::iq1_m && i < bytes.size(); i += 56) bytes[i] &= 0xbf;
  for (size_t i = 0; format >= Format::nvfp4 && i < bytes.size(); i++) {
    size_t left = row_bytes - i % row_bytes, scales = has_row_scale(format) ? 1 : ceil_div(inputs, FP8_BLOCK);
    if ((bytes[i] & 0x7f) == 0x7f || (left <= 4 * scales && left % 4 == 1)) bytes[i] = 0x3a;
  }
  return bytes;
}

// Random blocks, against the scalar code that turns them into floats.
void test_integer_linear(const Device& device, Format format, int rows) {
  const int OUTPUTS = 37, INPUTS = format >= Format::nvfp4 ? 304 : 512;
  std::vector<uint8_t> blocks = random_rows(format, OUTPUTS, INPUTS);
  auto matrix = load(device, format, format, blocks.data(), OUTPUTS, INPUTS, false);
  auto floats = load(device, Format::f32, format, blocks.data(), OUTPUTS, INPUTS, false);
  Values x(rows, INPUTS), y(rows, OUTPUTS), alone(1, OUTPUTS), weights(2, INPUTS);
  // Exact in 8 bits, also where a kernel scales each 8 or 16 by themselves, and bounds their sums.
  for (size_t i = 0; i < x.data.size(); i++)
    x.data[i] = i % 16 < 4 ? matrix->kernels().largest_code * int(i % 2) : int(generator() % 41) - 20;
  run(device, ops::linear(x, {matrix}, {}, {}, y), {rows});
  run(device, ops::linear(x.from(rows - 1), {matrix}, {}, {}, alone), {1});
  const bool rounds_scales = matrix->kernels().with_exact_scales;
  for (int output = 0; output < OUTPUTS; output++) {
    floats->read_row(output, &weights.at(0, 0));
    matrix->read_row(output, &weights.at(1, 0));
    double largest = 0;
    for (int i = 0; i < INPUTS; i++) largest = std::max<double>(largest, std::abs(weights.at(0, i)));
    for (int i = 0; i < INPUTS; i++)
      expect(std::abs(weights.at(0, i) - weights.at(1, i)) <= 1e-6 * largest, "an integer row");
    for (int row = 0; row < rows; row++) {
      double sum = 0;
      for (int i = 0; i < INPUTS; i++) sum += double(x.at(row, i)) * weights.at(0, i);
      expect(std::abs(y.at(row, output) - sum) <= largest * (rounds_scales ? 0.1 : 0.01), "integer linear");
    }
    expect(y.at(rows - 1, output) == alone.at(0, output), "an integer row alone");
  }
}

// A row alone takes other instructions than a row among many, and must get the same bits.
void test_rounded_linear(const Device& device, Format format, int rows, int inputs, double tolerance) {
  Values weights(37, inputs), x(rows, inputs), y(rows, weights.rows), alone(1, weights.rows);
  std::vector<Bfloat> stored(weights.data.size());
  std::ranges::transform(weights.data, stored.begin(), to_bfloat);
  auto matrix = load(device, format, Format::bf16, stored.data(), weights.rows, inputs, false);
  run(device, ops::linear(x, {matrix}, {}, {}, y), {rows});
  for (int row = 0; row < rows; row++) {
    run(device, ops::linear(x.from(row), {matrix}, {}, {}, alone), {1});
    expect(std::equal(alone.data.begin(), alone.data.end(), &y.at(row, 0)), "a rounded row alone");
    for (int output = 0; output < weights.rows; output++) {
      double sum = std::inner_product(&x.at(row, 0), &x.at(row, 0) + inputs, &weights.at(output, 0), 0.0);
      expect(std::abs(y.at(row, output) - sum) < tolerance * std::sqrt(inputs), "rounded linear");
    }
  }
}

// Against the two halves as matrices of their own.
void test_mixed_linear(const Device& device, Format gate, Format up, int rows, int outputs) {
  constexpr int INPUTS = 256;
  const std::vector<uint8_t> blocks[] = {random_rows(gate, outputs, INPUTS),
                                         random_rows(up, outputs, INPUTS)};
  std::vector<Source> sources;
  std::vector<std::shared_ptr<Matrix>> halves;
  for (int half = 0; half < 2; half++) {
    const Format format = half ? up : gate;
    sources.push_back(
        {std::make_shared<InputFile>(blocks[half].data(), blocks[half].size()), 0, format, outputs});
    halves.push_back(load(device, format, format, blocks[half].data(), outputs, INPUTS, false));
  }
  auto mixed = std::make_shared<Matrix>(device, Format::mixed, sources, INPUTS, true, std::vector<float>());
  Matrix::load(device, {mixed});
  Values x(rows, INPUTS), y(rows, outputs), sums(rows, 2 * outputs);
  run(device, ops::linear(x, {mixed}, {}, {}, y), {rows});
  run(device, ops::linear(x, halves, {}, {}, sums), {rows});
  for (int row = 0; row < rows; row++) {
    for (int output = 0; output < outputs; output++) {
      double sum = sums.at(row, output),
             expected = sum / (1 + std::exp(-sum)) * sums.at(row, outputs + output);
      expect(std::abs(y.at(row, output) - expected) <= 1e-5 * std::abs(expected) + 1e-6, "mixed linear");
    }
  }
}

void test_linear(const Device& device, Format format, int rows, int outputs, int inputs, bool gated) {
  Values weights(outputs * (1 + gated), inputs), x(rows, inputs), residual(rows, outputs), y(rows, outputs);
  run(device,
      ops::linear(x, {load(device, format, Format::f32, weights.data.data(), weights.rows, inputs, gated)},
                  {}, residual, y),
      {rows});
  auto dot = [&](int row, int output) {
    return std::inner_product(&x.at(row, 0), &x.at(row, 0) + inputs, &weights.at(output, 0), 0.0);
  };
  for (int row = 0; row < rows; row++) {
    for (int output = 0; output < outputs; output++) {
      double sum = dot(row, output);
      if (gated) sum = sum / (1 + std::exp(-sum)) * dot(row, outputs + output);
      expect(std::abs(y.at(row, output) - residual.at(row, output) - sum) < 1e-4, "linear");
    }
  }
}

// Two adapters and rows with none. Each has two modules of different ranks, and a gap between them.
void test_adapters(const Device& device, int rows, int outputs, bool gated) {
  constexpr int INPUTS = 45, RANKS = 19, SPLIT = 3;
  Values weights(outputs * (1 + gated), INPUTS), x(rows, INPUTS), y(rows, outputs), alone(1, outputs);
  auto matrix_of = [&](const Values& values, bool is_gated) {
    return load(device, Format::f32, Format::f32, values.data.data(), values.rows, INPUTS, is_gated);
  };
  auto base = matrix_of(weights, gated);
  Adapter adapters[2];
  std::vector<std::shared_ptr<Matrix>> merged{base};
  for (Adapter& adapter : adapters) {
    Values down(RANKS, INPUTS), first(weights.rows / 4, SPLIT), last(weights.rows * 2 / 3, RANKS - SPLIT);
    Values sum = weights;
    const UpBlock up[] = {{0, 0, first}, {weights.rows - last.rows, SPLIT, last}};
    adapter.add(*base, matrix_of(down, false), up);
    for (const auto& [first_row, first_rank, block] : up)
      for (int row = 0; row < block.rows; row++)
        for (int rank = 0; rank < block.columns; rank++)
          for (int i = 0; i < INPUTS; i++)
            sum.at(first_row + row, i) += block.row(row)[rank] * down.at(first_rank + rank, i);
    merged.push_back(matrix_of(sum, gated));
  }
  const Adapter* pointers[] = {&adapters[0], &adapters[1]};
  std::vector<int32_t> ids(rows);
  for (int row = 0; row < rows; row++) ids[row] = row ? int(generator() % 3) - 1 : 1;
  run(device, ops::linear(x, {base}, {}, {}, y), {.tokens = rows, .adapters = pointers, .adapter_ids = ids});
  // These values have so few bits that every sum is exact.
  for (int row = 0; row < rows; row++) {
    run(device, ops::linear(x.from(row), {merged[ids[row] + 1]}, {}, {}, alone), {1});
    expect(std::equal(alone.data.begin(), alone.data.end(), &y.at(row, 0)), "a row with an adapter");
  }
}

// All experts are the same one, so their shares add up to it.
void test_experts(const Device& device, Format format, int rows) {
  constexpr int WIDTH = 37, INNER = 21, EXPERTS = 5;
  const Gate gate{1.7f, 0.1f, 3, 1};
  Values first(2 * INNER, WIDTH), second(WIDTH, INNER), x(rows, WIDTH), logits(rows, EXPERTS),
      choices(rows, 4);
  Values inner(rows, INNER), expected = x, y = x;
  auto gate_up = load(device, format, Format::f32, first.data.data(), first.rows, WIDTH, true);
  auto down = load(device, format, Format::f32, second.data.data(), second.rows, INNER, false);
  run(device, ops::linear(x, {gate_up}, {}, {}, inner, false, gate), {rows});
  run(device, ops::linear(inner, {down}, {}, {}, expected), {rows});
  run(device, ops::choose_experts(logits, true, choices), {rows});
  run(device, ops::experts(x, choices, std::vector(EXPERTS, gate_up), std::vector(EXPERTS, down), gate, y),
      {rows});
  for (size_t i = 0; i < y.data.size(); i++) expect(std::abs(y.data[i] - expected.data[i]) < 1e-4, "experts");
}

void test_rowwise(const Device& device, int head_dim) {
  Values x(3, 2 * head_dim), normed = x, rotated = x, angles(3, head_dim);
  std::vector<int32_t> positions{0, 5, 9};
  Batch batch{.tokens = 3, .positions = positions};
  run(device, ops::rms_norm(x, {std::vector<float>(head_dim, 2), 1e-12f}, normed), batch);
  run(device, ops::rotary_angles(std::vector<float>(head_dim / 2, 0.3f), 1, angles), batch);
  run(device, ops::rope(normed, angles, rotated), batch);
  for (float* head = rotated.data.data(); head < &rotated.data.back(); head += head_dim)
    expect(std::abs(std::inner_product(head, head + head_dim, head, 0.0) / head_dim - 4) < 1e-4,
           "norm and rope");
}

void test_attention(const Device& device, Format format, int group, int head_dim, int window) {
  constexpr int TOKENS = 290, PREFILLED = 287;
  auto cache = std::make_shared<KvCache>(KvCache::Shape{1, 1, head_dim, format}, 10);
  Values q(TOKENS, group * head_dim), k(TOKENS, head_dim), v(TOKENS, head_dim), y = q;
  std::vector<int32_t> positions(TOKENS), slots(TOKENS), blocks{9, 2, 4, 0, 1, 8, 7, 3, 6, 5};
  std::iota(positions.begin(), positions.end(), 0);
  for (int start = 0, count = PREFILLED; start < TOKENS; start += count, count = 1) {
    Batch batch{count, 0, {}, std::span(positions).subspan(start), slots, {}, blocks.data(), 1, 10};
    run(device,
        ops::paged_attention(q.from(start), k.from(start), v.from(start), cache, 0, 0.5, window,
                             y.from(start)),
        batch);
  }
  for (int token : {0, 31, 32, 255, 256, PREFILLED, TOKENS - 1}) {
    const float* query = &q.at(token, (group - 1) * head_dim);
    double total = 0, sum = 0;
    for (int seen = window ? std::max(0, token + 1 - window) : 0; seen <= token; seen++) {
      double weight = std::exp(0.5 * std::inner_product(query, query + head_dim, &k.at(seen, 0), 0.0));
      total += weight;
      sum += weight * v.at(seen, head_dim - 1);
    }
    expect(std::abs(y.at(token, y.columns - 1) - sum / total) < (format == Format::q8_0  ? 1e-2
                                                                 : format == Format::i16 ? 3e-4
                                                                                         : 1e-5),
           "attention");
  }
}

void test_encoder_ops(const Device& device, int width) {
  constexpr int TOKENS = 270;
  auto cache = std::make_shared<KvCache>(KvCache::Shape{1, 1, width, Format::f32}, 9);
  Values x(TOKENS, width), normed = x, activated = x, y = x;
  std::vector<int32_t> positions(TOKENS), slots(TOKENS), blocks{2, 4, 0, 1, 8, 7, 3, 6, 5};
  std::iota(positions.begin(), positions.end(), 0);
  Batch batch{TOKENS, 0, {}, positions, slots, {}, blocks.data(), 1, 9};
  std::vector<int32_t> ends(TOKENS, TOKENS);
  batch.ends = ends;
  run(device,
      ops::layer_norm(x, {std::vector<float>(width, 2), 1e-12f}, std::vector<float>(width, 1), normed),
      batch);
  run(device, ops::gelu(normed, activated), batch);
  run(device,
      ops::paged_attention(x, x, activated, cache, 0, 0, 0, y, {.cap = 2, .sinks = {0}, .sees_ahead = true}),
      batch);
  expect(std::abs(std::accumulate(&normed.at(0, 0), &normed.at(1, 0), 0.0) / width - 1) < 1e-5, "layer_norm");
  double sum = 0;
  for (int token = 0; token < TOKENS; token++) {
    double value = normed.at(token, width - 1);
    sum += value * std::erfc(-value / std::sqrt(2.0)) / 2;
  }
  expect(std::abs(y.at(0, width - 1) - sum / (TOKENS + 1)) < 1e-5, "gelu and full attention");
}

// A prompt whole, and then in chunks whose ends fall within blocks.
template <class Make>
void expect_same_in_chunks(const Device& device, Values& y, const std::string& what, Make make) {
  std::vector<int32_t> positions(y.rows), slots(y.rows), blocks{2, 0, 3, 1};
  std::iota(positions.begin(), positions.end(), 0);
  std::vector<float> whole;
  for (int chunk : {y.rows, 37}) {
    whole = y.data;
    for (int start = 0; start < y.rows; start += chunk) {
      Batch batch{std::min(chunk, y.rows - start),
                  0,
                  {},
                  std::span(positions).subspan(start),
                  slots,
                  {},
                  blocks.data(),
                  1,
                  4};
      for (Op& op : make(start)) run(device, op, batch);
    }
  }
  expect(whole == y.data, what + " in chunks");
}

struct Pool {
  explicit Pool(size_t floats) : data(4 * floats) {}
  operator Blocks() { return {reinterpret_cast<uint8_t*>(data.data()), data.size(), 4}; }
  std::vector<float> data;
};

void test_cached_rows(const Device& device, Format format, int heads, int width) {
  constexpr int TOKENS = 110, BUDGET = 60, GROUP_SIZE = 2;
  Values q(TOKENS, heads * width), row(TOKENS, width), chosen(TOKENS, BUDGET + GROUP_SIZE - 1),
      y(TOKENS, heads * (width - 1));
  Pool keys(BLOCK / GROUP_SIZE * width), rows(BLOCK * width);
  expect_same_in_chunks(device, y, "row_attention", [&](int at) {
    return std::vector{
        ops::choose_positions(q.from(at), row.from(at), {}, GROUP_SIZE, keys, format, chosen.from(at)),
        ops::row_attention(q.from(at), row.from(at), chosen.from(at), {1, width, 1, width - 1}, rows, format,
                           0.5, y.from(at))};
  });
  const int token = TOKENS - 2;
  const float* query = &q.at(token, (heads - 1) * width);
  double total = 0, sum = 0;
  for (int i = 0; i <= BUDGET; i++) {
    int seen = chosen.at(token, i);
    double weight = std::exp(0.5 * std::inner_product(query, query + width, &row.at(seen, 0), 0.0));
    total += weight;
    sum += weight * row.at(seen, width - 1);
  }
  expect(chosen.at(token, BUDGET) == token && std::abs(y.at(token, y.columns - 1) - sum / total) < 1e-5,
         "row_attention");
}

void test_states(const Device& device, int width) {
  constexpr int TOKENS = 110, KEY = 2;
  Values x(TOKENS, width), taps(3, width), v = x, q(TOKENS, KEY), k(TOKENS, KEY), gates(TOKENS, 1), y = x;
  Pool past(4 * width), states(KEY * width);
  expect_same_in_chunks(device, y, "delta_rule", [&](int at) {
    return std::vector{ops::convolve(x.from(at), taps, 2, false, past, v.from(at)),
                       ops::delta_rule(q.from(at), k.from(at), v.from(at), gates.from(at), gates.from(at),
                                       {0.5}, {0}, 1, states, y.from(at))};
  });
  double state[KEY] = {};
  for (int token = 0, last = width - 1; token < TOKENS; token++) {
    double value = 0, odds = std::exp(gates.at(token, 0));
    for (int tap = 0; tap < 3 && 2 * tap <= token; tap++)
      value += taps.at(2 - tap, last) * x.at(token - 2 * tap, last);
    for (double& each : state) each /= std::sqrt(1 + odds);
    double change =
        odds / (1 + odds) * (value - std::inner_product(state, state + KEY, &k.at(token, 0), 0.0));
    for (int i = 0; i < KEY; i++) state[i] += k.at(token, i) * change;
    expect(std::abs(y.at(token, last) - std::inner_product(state, state + KEY, &q.at(token, 0), 0.0)) < 1e-4,
           "convolve and delta_rule");
  }
}

void test_streams(const Device& device, int width) {
  Values x(3, width), logits(3, 2), spread(3, 2 * width), mixed = x, agreed = logits;
  run(device, ops::spread(x, logits, {}, 2, spread), {3});
  run(device, ops::mix_streams(spread, spread, mixed), {3});
  run(device, ops::agreement(spread, spread, agreed), {3});
  double mean = 0;
  for (int stream = 0; stream < 2; stream++) {
    double value = 2 * x.at(2, width - 1) / (1 + std::exp(-logits.at(2, stream)));
    mean += value / (1 + std::exp(-value)) / 2;
  }
  double squares = std::inner_product(&spread.at(2, 0), &spread.at(2, width), &spread.at(2, 0), 0.0);
  expect(std::abs(mixed.at(2, width - 1) - mean) < 1e-5 &&
             std::abs(agreed.at(2, 0) - std::sqrt(squares / std::sqrt(width))) < 1e-5,
         "streams");
}

void test_sampler(const Device& device, int vocabulary) {
  constexpr int ROWS = 4;
  Values logits(ROWS, vocabulary);
  Sampler sampler(device, ROWS, vocabulary);
  SamplingSettings settings[ROWS] = {
      {}, {.temperature = 1}, {.temperature = 1, .top_k = 2}, {.temperature = 9, .top_p = 0.9}};
  for (int row = 0; row < ROWS; row++) {
    settings[row].repetition_penalty = 1.1;
    settings[row].logit_bias = {{vocabulary - 1, 1000}};
    settings[row].logprobs = 1;
    sampler.configure(row, settings[row]);
  }
  std::vector<int32_t> slots{0, 1, 2, 3}, positions(ROWS, 1), history(2 * ROWS), tokens(ROWS), ranks(ROWS),
      top_ids(ROWS);
  std::vector<float> logprobs(ROWS), top_logprobs(ROWS);
  sampler.run({logits, slots, positions, history.data(), 2, tokens.data(), logprobs.data(), ranks.data(),
               top_ids.data(), top_logprobs.data(), 1});
  for (int row = 0; row < ROWS; row++) {
    const float* first = &logits.at(row, 0);
    expect(tokens[row] == vocabulary - 1, "the biased token is drawn");
    expect(top_ids[row] == std::max_element(first, first + vocabulary) - first, "the likeliest token");
  }
}

// Two callers share a pool that has more threads than there are processors, and that falls asleep.
void test_pool() {
  ThreadPool pool(6);
  std::atomic<int> wrong = 0;
  auto caller = [&] {
    for (int job = 0; job < 1500; job++) {
      std::vector<int> visits(job % 40);
      bool fails = job % 100 == 99, failed = false;
      ThreadPool::Turn turn(pool);
      try {
        pool.run(visits.size(), [&](int chunk, Scratch& scratch) {
          *scratch.get<int>(1) = visits[chunk]++;
          if (fails) throw std::runtime_error("chunk");
        });
      } catch (const std::runtime_error&) {
        failed = true;
      }
      wrong += failed != fails || (!fails && std::count(visits.begin(), visits.end(), 1) != job % 40);
      if (job % 300 == 0) usleep(5000);
    }
  };
  std::thread other(caller);
  caller();
  other.join();
  expect(wrong == 0, "each chunk runs once, and a failure reaches the caller");
}

}  // namespace

// With any argument, it only lists the sets that the processor has.
int main(int arguments, char**) {
  if (arguments > 1) {
    for (const std::string& name : instruction_sets()) puts(name.c_str());
    return 0;
  }
  test_pool();
  auto pool = std::make_shared<ThreadPool>(3);
  for (const std::string& name : instruction_sets()) {
    Device device(name, pool);
    for (Format format : {Format::f32, Format::f16, Format::bf16})
      for (int rows : {1, 2, 5, 13, 110})
        for (int size : {1, 17, 67})
          for (bool gated : {false, true})
            test_linear(device, format, rows, size, 2 * size + rows % 2, gated);
    for (int rows : {1, 3, 16, 300})
      for (int outputs : {5, 32, 83})
        for (bool gated : {false, true}) test_adapters(device, rows, outputs, gated);
    for (int format = int(Format::q8_0); format < int(Format::mixed); format++)
      for (int rows : {1, 5, 19}) test_integer_linear(device, Format(format), rows);
    for (int rows : {1, 19}) test_mixed_linear(device, Format::fp8, Format::q3_k, rows, 35 + rows);
    for (int rows : {1, 19}) test_mixed_linear(device, Format::q4_k, Format::iq4_xs, rows, 35 + rows);
    const bool has_int16 = device.kernels->attention_int16.store;
    for (int rows : {3, 16, 25})
      for (int inputs : {17, 1100})
        if (has_int16) test_rounded_linear(device, Format::i16, rows, inputs, 3e-4);
    for (int rows : {2, 6, 10, 19})
      if (has_int16) test_rounded_linear(device, Format::i12, rows, rows % 2 ? 1100 : 300, 3e-4);
    for (Format format : {Format::q8_0, Format::q4_0, Format::q4_k, Format::q6_k, Format::iq4_xs})
      test_rounded_linear(device, format, 25, format == Format::q4_0 ? 280 : 300, 0.15);
    for (Format format : {Format::bf16, Format::q8_0})
      for (int rows : {1, 40}) test_experts(device, format, rows);
    for (int head_dim : {6, 34, 64}) {
      test_rowwise(device, head_dim);
      test_encoder_ops(device, head_dim);
      test_states(device, head_dim);
      test_streams(device, head_dim);
      for (Format format : {Format::f32, Format::f16})
        test_cached_rows(device, format, head_dim % 60, head_dim / 2);
      for (Format format : {Format::f32, Format::f16, Format::q8_0, Format::i16})
        for (int window : {0, 40})
          if (format != Format::i16 || has_int16)
            test_attention(device, format, head_dim % 5, head_dim, window);
    }
    for (int vocabulary : {1, 33, 1500}) test_sampler(device, vocabulary);
    printf("%s: done\n", name.c_str());
  }
  return failures != 0;
}
