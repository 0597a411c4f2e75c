#include "runtime/device.h"

#include <stdexcept>
#include <utility>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace tailrace {

// The build writes kernel_sets.inc: a KERNEL_SET line for each set that it has, the fastest first.
#define KERNEL_SET(isa)         \
  namespace isa {               \
  extern const Kernels kernels; \
  }
#include "kernel_sets.inc"
#undef KERNEL_SET

namespace {

std::vector<const Kernels*> usable_kernels() {
  bool has_portable = true;
#if defined(__x86_64__)
  // The builtin also checks that the system saves the wide registers.
  unsigned eax, ebx, ecx = 0, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
#ifdef TAILRACE_EMULATE_AVX512
  bool has_avx512 = has_avx2, has_avx512_vnni = has_avx2, has_avx512_bf16 = has_avx2;
#else
  bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  bool has_avx512_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  [[maybe_unused]] bool has_avx512_bf16 = has_avx512_vnni && __builtin_cpu_supports("avx512bf16");
#endif
#elif defined(__aarch64__)
  bool has_neon = has_arm_dot_product();
#endif
  std::vector<const Kernels*> usable;
#define KERNEL_SET(isa) \
  if (has_##isa) usable.push_back(&isa::kernels);
#include "kernel_sets.inc"
#if defined(__x86_64__)
  // On Intel, the BF16 dot product has half the multiply-add rate of float32.
  if (std::string(usable[0]->name) == "avx512_bf16" && __builtin_cpu_is("intel"))
    std::swap(usable[0], usable[1]);
#endif
  return usable;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
  return names;
}

Device::Device(const std::string& instruction_set, std::shared_ptr<ThreadPool> threads)
    : kernels(nullptr), pool(std::move(threads)) {
  for (const Kernels* usable : usable_kernels())
    if (usable->name == instruction_set) kernels = usable;
  require(kernels, "this processor does not have that instruction set");
}

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace tailrace
