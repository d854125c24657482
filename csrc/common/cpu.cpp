#include "common/cpu.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <string_view>

namespace hmstunet {

Isa cpu_isa() {
  static const Isa isa = [] {
#ifdef __x86_64__
    const char* setting = std::getenv("ATEN_CPU_CAPABILITY");
    const std::string_view cap = setting ? setting : "";
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
    if (avx2 && cap != "default") return avx512 && cap != "avx2" ? Isa::kAvx512 : Isa::kAvx2;
#endif
    return Isa::kBaseline;
  }();
  return isa;
}

void prefer_huge_pages(void* data, size_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  // glibc maps a buffer this large afresh. A smaller one is in the heap, where pages are reused,
  // and where the advice would outlive it.
  if (bytes < size_t(32) << 20) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t last = (start + bytes) & ~(kHugePage - 1);
  // Only advice: where the kernel refuses, the pages stay small.
  if (data && first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
}

}  // namespace hmstunet
