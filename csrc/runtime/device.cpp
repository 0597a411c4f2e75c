#include "runtime/device.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace tailrace {

#define DECLARE_KERNELS(isa)    \
  namespace isa {               \
  extern const Kernels kernels; \
  }
DECLARE_KERNELS(portable)
DECLARE_KERNELS(avx2)
DECLARE_KERNELS(avx512)
DECLARE_KERNELS(avx512_vnni)
DECLARE_KERNELS(avx512_bf16)
DECLARE_KERNELS(neon)

namespace {

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(__x86_64__)
  // The builtin also checks that the system saves the wide registers.
  unsigned eax, ebx, ecx = 0, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
#ifdef TAILRACE_EMULATE_AVX512
  bool has_avx512 = has_avx2, has_vnni = has_avx2, has_bf16 = has_avx2;
#else
  bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  bool has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16");
#endif
  if (has_bf16) usable.push_back(&avx512_bf16::kernels);
  if (has_vnni) usable.push_back(&avx512_vnni::kernels);
  if (has_avx512) usable.push_back(&avx512::kernels);
  if (has_avx2) usable.push_back(&avx2::kernels);
#elif defined(__aarch64__)
  if (has_arm_dot_product()) usable.push_back(&neon::kernels);
#endif
  usable.push_back(&portable::kernels);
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
