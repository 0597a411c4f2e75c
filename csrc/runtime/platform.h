// Every call that depends on the operating system or on the processor family.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace tailrace {

// Zeroed memory that is reserved at once and backed only where it is touched.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes);
  Pages(Pages&& other) noexcept { *this = static_cast<Pages&&>(other); }
  Pages& operator=(Pages&& other) noexcept;
  ~Pages();

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  void* mapping_ = nullptr;
  size_t mapped_ = 0;
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

// Reads by offset, so that a checkpoint never counts against the process's own memory.
class InputFile {
 public:
  explicit InputFile(std::string path);
  // Memory that the caller keeps alive, read as if it were a file.
  InputFile(const uint8_t* data, size_t bytes) : data_(data), bytes_(bytes) {}
  InputFile(const InputFile&) = delete;
  ~InputFile();

  void read(uint64_t offset, size_t bytes, void* out) const;
  // Starts to fetch them, if they are not in the page cache, and does not wait.
  void expect(uint64_t offset, size_t bytes) const;

 private:
  std::string path_;
  int descriptor_ = -1;
  const uint8_t* data_ = nullptr;
  size_t bytes_ = 0;
};

// Denormals count as zero while this lives. They are slow, and all threads must agree on them.
class FloatMode {
 public:
  FloatMode();
  FloatMode(const FloatMode&) = delete;
  ~FloatMode();

 private:
  uint64_t saved_ = 0;
};

void spin_pause();

bool has_arm_dot_product();
bool has_arm_i8mm();

// Linux saves the tile registers only for a process that asks, so this asks.
bool may_use_amx();

// Names the calling thread, and leaves signals to the other threads.
void become_worker_thread();

// Binds the calling thread, where the system allows it.
void run_only_on(const std::vector<int>& processors);

}  // namespace tailrace
