// What the CPU kernels need to know about the machine.
#pragma once

#include <cstddef>

namespace hmstunet {

enum class Isa { kBaseline, kAvx2, kAvx512 };

// The widest instruction set that this CPU has and that torch's ATEN_CPU_CAPABILITY allows.
Isa cpu_isa();

// Asks for huge pages under a buffer that is about to be written for the first time.
// Faulting a fresh output in 4 KB at a time takes longer than computing it.
void prefer_huge_pages(void* data, size_t bytes);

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
