// Where ops run: one instruction set's kernels on a pool of threads.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/thread_pool.h"

namespace tailrace {

// The sets that this build has and that this processor and system can run, the fastest first.
std::vector<std::string> instruction_sets();

struct Device {
  Device(const std::string& instruction_set, std::shared_ptr<ThreadPool> threads);

  const Kernels* kernels;
  std::shared_ptr<ThreadPool> pool;
};

// Guards a pointer or an index that came from the caller.
void require(bool condition, const char* message);

}  // namespace tailrace
