#include "runtime/limits.h"

#include <algorithm>
#include <chrono>
#include <cstring>

namespace tailrace {

Limits measure_limits(const Device& device, size_t memory_bytes) {
  constexpr int REPEATS = 5, TURNS = 1 << 20;
  ThreadPool::Turn turn(*device.pool);
  const int threads = device.pool->size();
  // `work` returns how much one thread did.
  auto best_rate = [&](auto work) {
    double best = 0;
    for (int repeat = 0; repeat < REPEATS; repeat++) {
      std::atomic<uint64_t> done = 0;
      auto start = std::chrono::steady_clock::now();
      device.pool->run(threads, [&](int share, Scratch&) { done += uint64_t(work(share)); });
      best = std::max(best,
                      done / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best;
  };

  const size_t bytes = std::max<size_t>(memory_bytes / threads, 1 << 20) / 4096 * 4096;
  Pages pages(bytes * threads);
  device.pool->run(threads, [&](int share, Scratch&) { memset(pages.data() + share * bytes, 1, bytes); });
  Limits limits{};
  for (auto pattern : {std::pair{1, 2048}, {4, 0}, {4, 512}, {8, 0}}) {
    double rate = best_rate([&](int share) {
      device.kernels->read_memory(pages.data() + share * bytes, bytes, pattern.first, pattern.second);
      return bytes;
    });
    limits.read_bytes = std::max(limits.read_bytes, rate);
  }
  limits.float_ops = best_rate([&](int) { return device.kernels->multiply_floats(4 * TURNS); });
  limits.int8_ops = best_rate([&](int) { return device.kernels->multiply_bytes(2 * TURNS); });
  return limits;
}

}  // namespace tailrace
