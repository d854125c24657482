// The CPU's linear layer. A thread copies a slab of the right matrix into panels that stay in its
// L2, and runs rows of the left matrix past them. The weight's gradient is summed over parts that
// don't depend on the thread count, so neither do its bits.

#include <omp.h>

#include "common/cpu.h"
#include "common/product.h"
#include "pointwise/pointwise.h"

namespace hmstunet {
namespace {

constexpr int kSlabFloats = 64 << 10, kMostDepth = 1024;
constexpr int kGroup = 256, kGroupPitch = kGroup + 16;  // Pixels in one product of a gradient.
constexpr int kBlockRows = 192, kBlockColumns = 256, kMostParts = 32;

SIMD_INLINE int64_t count_of(int64_t size, int64_t step) { return (size + step - 1) / step; }

void pack(Matrix source, int rows, int columns, Panels target) {
  for (int row = 0; row < rows; ++row) {
    each_vector(columns, [&](int column, int count) SIMD_LAMBDA {
      write(target.at(row, column), read(source.data + row * source.pitch + column, count));
    });
  }
}

void pack_turned(Matrix source, int rows, int columns, Panels target) {
  transpose(
      rows, columns,
      [=](int i, int j, int count)
          SIMD_LAMBDA { return read(source.data + i * source.pitch + j, count); },
      [=](int j, int i, Lanes values, int) SIMD_LAMBDA { write(target.at(j, i), values); });
}

}  // namespace

void SIMD_ENTRY(pointwise_forward)(const PointwiseProblem& p, const PointwiseForward& x) {
  const int inputs = p.in_channels, outputs = p.out_channels, depth = lesser(inputs, kMostDepth);
  const int slab = lesser(kSlabFloats / depth / kPanel * kPanel, round_up(outputs, kPanel));
  const int64_t slabs = count_of(outputs, slab), bands = count_of(p.pixels, kBandRows);
  const int64_t tasks = p.samples * slabs * bands, per_thread = int64_t(slab) * inputs;
  float* const memory = scratch(p.threads * per_thread);
#pragma omp parallel num_threads(p.threads) if (tasks > 1)
  {
    const Panels packed = Panels::packed(memory + omp_get_thread_num() * per_thread, inputs);
    int64_t held = -1;
#pragma omp for schedule(guided)
    for (int64_t task = 0; task < tasks; ++task) {
      const int64_t sample = task / bands / slabs, top = task % bands * kBandRows;
      const int left = task / bands % slabs * slab, columns = lesser(outputs - left, slab);
      if (task / bands != held) {
        const float* weight = x.weight + sample * inputs * outputs;
        x.turned ? pack({weight + left, outputs}, inputs, columns, packed)
                 : pack_turned({weight + int64_t(left) * inputs, inputs}, columns, inputs, packed);
        held = task / bands;
      }
      const int64_t pixel = sample * p.pixels + top;
      const Panels out = Panels::row_major(x.out + pixel * outputs + left, outputs);
      for (int k = 0; k < inputs; k += depth) {
        const Product product{.left = {p.x + pixel * inputs + k, inputs},
                              .right = packed.from(k),
                              .out = out,
                              .rows = int(lesser(p.pixels - top, kBandRows)),
                              .depth = lesser(inputs - k, depth),
                              .columns = columns,
                              .accumulate = k > 0};
        const float* bias = k == 0 && x.bias ? x.bias + left : nullptr;
        multiply(product, [=](int first, int rows, int column, int width) {
          if (!bias) return;
          each_vector(width, [&](int c, int count) SIMD_LAMBDA {
            const Lanes shift = read(bias + column + c, count);
            for (int row = first; row < first + rows; ++row) {
              float* target = out.at(row, column + c);
              write(target, read(target, count) + shift, count);
            }
          });
        });
      }
    }
  }
}

void SIMD_ENTRY(pointwise_backward)(const PointwiseProblem& p, const PointwiseBackward& x) {
  const int inputs = p.in_channels, outputs = p.out_channels;
  const int64_t down = count_of(outputs, kBlockRows), across = count_of(inputs, kBlockColumns);
  const int64_t blocks = down * across, groups = count_of(p.pixels, kGroup);
  const int64_t parts = lesser(count_of(groups, 2), count_of(kMostParts, p.samples * blocks));
  // With one part, the sums go straight to the gradients.
  const int64_t weights = int64_t(outputs) * inputs, part_size = parts > 1 ? weights + outputs : 0;
  const int64_t per_thread = kBlockRows * kGroupPitch + kGroup * kBlockColumns;
  float* const memory = scratch(p.threads * per_thread + p.samples * parts * part_size);
  float* const partials = memory + p.threads * per_thread;
#pragma omp parallel num_threads(p.threads)
  {
    float* const turned = memory + omp_get_thread_num() * per_thread;
    const Panels packed = Panels::packed(turned + kBlockRows * kGroupPitch, kGroup);
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < p.samples * parts * blocks; ++task) {
      const int64_t sample = task / blocks / parts, part = task / blocks % parts;
      const int top = task % blocks / across * kBlockRows, left = task % across * kBlockColumns;
      const int rows = lesser(outputs - top, kBlockRows);
      const int columns = lesser(inputs - left, kBlockColumns);
      float* const own = partials + task / blocks * part_size;
      float* const weight = parts > 1 ? own : x.grad_weight + sample * weights;
      float* const bias = (parts > 1 ? own + weights : x.grad_bias + sample * outputs) + top;
      const int64_t begin = part * groups / parts, end = (part + 1) * groups / parts;
      for (int64_t group = begin; group < end; ++group) {
        const int64_t pixel = sample * p.pixels + group * kGroup;
        const int pixels = lesser(p.pixels - group * kGroup, kGroup);
        pack_turned({x.grad_out + pixel * outputs + top, outputs}, pixels, rows,
                    Panels::row_major(turned, kGroupPitch));
        pack({p.x + pixel * inputs + left, inputs}, pixels, columns, packed);
        multiply({.left = {turned, kGroupPitch},
                  .right = packed,
                  .out = Panels::row_major(weight + int64_t(top) * inputs + left, inputs),
                  .rows = rows,
                  .depth = pixels,
                  .columns = columns,
                  .accumulate = group > begin});
        for (int row = 0; row < rows && left == 0; ++row) {
          bias[row] = (group > begin ? bias[row] : 0) + row_sum(turned + row * kGroupPitch, pixels);
        }
      }
    }
    if (parts > 1) {
#pragma omp for schedule(static)
      for (int64_t row = 0; row < p.samples * outputs; ++row) {
        float* const first = partials + row / outputs * parts * part_size;
        const float* sum = add_parts(first + row % outputs * inputs, parts, part_size, inputs);
        std::memcpy(x.grad_weight + row * inputs, sum, inputs * sizeof(float));
        x.grad_bias[row] = *add_parts(first + weights + row % outputs, parts, part_size, 1);
      }
    }
  }
}

}  // namespace hmstunet
