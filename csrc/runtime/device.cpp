#include "runtime/device.h"

#include <algorithm>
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
  [[maybe_unused]] bool has_portable = true;
#if defined(__x86_64__)
  // The builtin also checks that the system saves the wide registers.
  unsigned eax, ebx, ecx = 0, edx = 0;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
#ifdef TAILRACE_EMULATE
  [[maybe_unused]] bool has_avx512 = has_avx2, has_avx512_vnni = has_avx2, has_avx_vnni = has_avx2,
                        has_amx = has_avx2;
#else
  bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  [[maybe_unused]] bool has_avx512_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  // Older compilers have no names for the later features.
  __get_cpuid_count(7, 1, &(eax = 0), &ebx, &ecx, &edx);
  [[maybe_unused]] bool has_avx_vnni = has_avx2 && (eax & 1 << 4);
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  [[maybe_unused]] bool has_amx = has_avx512_vnni && (edx >> 24 & 3) == 3 && may_use_amx();  // tiles and int8
#endif
  [[maybe_unused]] bool has_avx512_zen = has_avx512_vnni;
#elif defined(__aarch64__)
  [[maybe_unused]] bool has_neon = has_arm_dot_product(), has_i8mm = has_neon && has_arm_i8mm();
#endif
  std::vector<const Kernels*> usable;
#define KERNEL_SET(isa) \
  if (has_##isa) usable.push_back(&isa::kernels);
#include "kernel_sets.inc"
#if defined(__x86_64__)
  // Intel adds on the ports that multiply, so there this set is slower than the next.
  auto zen = std::ranges::find(usable, std::string("avx512_zen"), &Kernels::name);
  if (zen != usable.end() && !__builtin_cpu_is("amd")) std::swap(zen[0], zen[1]);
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
