#include <cstring>
#include <vector>

#include "cpu/api.h"

namespace uota::cpu {

extern const Kernels baseline, avx2, avx512;

namespace {

// Fastest last.
std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> found{&baseline};
#ifdef UOTA_X86
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(&avx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    found.push_back(&avx512);
  }
#endif
  return found;
}

const Kernels* chosen = supported().back();

}  // namespace

const Kernels& kernels() { return *chosen; }

bool use_instructions(const char* name) {
  for (const Kernels* candidate : supported()) {
    if (std::strcmp(candidate->name, name) == 0) {
      chosen = candidate;
      return true;
    }
  }
  return false;
}

}  // namespace uota::cpu
