#include "common/cpu.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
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

float* scratch(int64_t floats) {
  thread_local std::unique_ptr<float, decltype(&std::free)> memory(nullptr, std::free);
  thread_local int64_t capacity = 0;
#ifdef __SANITIZE_ADDRESS__
  capacity = 0;  // So that it ends where the caller says.
#endif
  if (floats > capacity) {
    const size_t bytes = floats * sizeof(float);
    void* fresh = nullptr;
    if (posix_memalign(&fresh, 64, bytes)) throw std::bad_alloc();
    memory.reset(static_cast<float*>(fresh)), capacity = floats;
  }
  return memory.get();
}

float* add_parts(float* first, int parts, int64_t part_size, int64_t length) {
  // In pairs, which keeps rounding errors small.
  for (int step = 1; step < parts; step *= 2) {
    for (int part = 0; part + step < parts; part += 2 * step) {
      float* total = first + part * part_size;
      for (int64_t i = 0; i < length; ++i) total[i] += total[step * part_size + i];
    }
  }
  return first;
}

}  // namespace hmstunet
