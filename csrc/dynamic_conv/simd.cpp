// A thread takes a row of every kernel, which stays in L1 for all the samples. The backward mixes
// the kernels again, and sums the columns' gradients over parts that don't depend on the threads.

#include "dynamic_conv/simd.h"

#include "common/cpu.h"
#include "common/lanes.h"

namespace hmstunet {
namespace {

constexpr int kParts = 16;

// Kernels is how many there are, or 0 to read that at run time.
template <int Kernels>
void mix_row(const Mixing p, int row, float* grad_columns) {
  const int kernels = Kernels ? Kernels : p.kernels;
  const int64_t size = int64_t(p.rows) * p.columns, start = int64_t(row) * p.columns;
  for (int64_t b = 0; b < p.batch; ++b) {
    const float *gates = p.kernel_gate + b * kernels, *column_gates = p.column_gate + b * p.columns;
    const float row_gate = p.row_gate[b * p.rows + row];
    float* const out = p.out + b * size + start;
    Lanes grad_kernels[kMostKernels] = {}, grad_row = {};
    each_vector(p.columns, [&](int c, int count) SIMD_LAMBDA {
      Lanes weights[kMostKernels], mixed = {};
      for (int n = 0; n < kernels; ++n) {
        weights[n] = read(p.weight + n * size + start + c, count);
        mixed += gates[n] * weights[n];
      }
      const Lanes column_gate = read(column_gates + c, count);
      if (!p.grad_weight) return write(out + c, mixed * column_gate * row_gate, count);
      const Lanes grad = read(out + c, count), grad_mixed = grad * column_gate * row_gate;
      float* column_sum = grad_columns + b * p.columns + c;
      write(column_sum, read(column_sum, count) + grad * mixed * row_gate, count);
      grad_row += grad * mixed * column_gate;
      for (int n = 0; n < kernels; ++n) {
        float* sum = p.grad_weight + n * size + start + c;
        write(sum, (b ? read(sum, count) : Lanes{}) + gates[n] * grad_mixed, count);
        grad_kernels[n] += grad_mixed * weights[n];
      }
    });
    if (!p.grad_weight) continue;
    p.grad_row_gate[b * p.rows + row] = total(grad_row);
    for (int n = 0; n < kernels; ++n) {
      p.grad_kernel_gate[(row * p.batch + b) * kernels + n] = total(grad_kernels[n]);
    }
  }
}

}  // namespace

void SIMD_ENTRY(mixing)(const Mixing& p) {
  const int parts = lesser(p.rows, kParts);
  const int64_t part_size = p.grad_weight ? p.batch * p.columns : 0;
  float* const partials = scratch(parts * part_size + 1);
#pragma omp parallel for schedule(static) num_threads(p.threads)
  for (int part = 0; part < parts; ++part) {
    float* const own = partials + part * part_size;
    std::memset(own, 0, part_size * sizeof(float));
    for (int64_t row = int64_t(part) * p.rows / parts; row < (part + 1l) * p.rows / parts; ++row) {
      p.kernels == 4 ? mix_row<4>(p, row, own) : mix_row<0>(p, row, own);
    }
  }
  if (!p.grad_weight) return;
  const float* sums = add_parts(partials, parts, part_size, part_size);
  std::memcpy(p.grad_column_gate, sums, part_size * sizeof(float));
}

}  // namespace hmstunet
