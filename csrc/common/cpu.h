// What the CPU kernels need to know about the machine.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hmstunet {

constexpr int kWidestLanes = 16;

enum class Isa { kBaseline, kAvx2, kAvx512 };

// The widest instruction set that this CPU has and that torch's ATEN_CPU_CAPABILITY allows.
Isa cpu_isa();

// Asks for huge pages under a buffer that is about to be written for the first time.
// Faulting a fresh output in 4 KB at a time takes longer than computing it.
void prefer_huge_pages(void* data, size_t bytes);

// The calling thread's scratch memory, aligned to a cache line and holding anything. It is kept
// between calls, because fresh pages would cost more than the work. The next call replaces it.
float* scratch(int64_t floats);

// Adds `length` floats of each later part to the first part's, in order, and returns those.
float* add_parts(float* first, int parts, int64_t part_size, int64_t length);

}  // namespace hmstunet

// The build of a kernel for this CPU, out of `name`_baseline, `name`_avx2 and `name`_avx512.
#ifdef __x86_64__
#define FOR_THIS_CPU(name)                   \
  (cpu_isa() == Isa::kAvx512 ? name##_avx512 \
   : cpu_isa() == Isa::kAvx2 ? name##_avx2   \
                             : name##_baseline)
#else
#define FOR_THIS_CPU(name) name##_baseline
#endif
