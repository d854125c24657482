// The block's backward, from the output's gradient to the convolution's.
//
// Threads take turns between two kinds of work. First each takes a chunk of pixels back through
// fc2, GELU, fc1 and LayerNorm, and leaves what the weights' gradients need in shared buffers. Then
// each takes a band of hidden channels, and adds those pixels to its rows of the gradients. Pixels
// are always added in the same groups and order, so no bit depends on the number of threads.

#include <omp.h>

#include "convnext_block/chunk.h"
#include "convnext_block/gelu.h"
#include "layer_norm/norm.h"

namespace hmstunet {
namespace {

constexpr int kGroup = kMostChunkPixels;  // Pixels in one product of a weight's gradient.
constexpr int kGroupPitch =
    kGroup + 16;  // Keeps the rows of a tile out of each other's cache sets.

class Backward {
 public:
  Backward(const BlockProblem& problem, const BlockBackward& tensors)
      : p(problem),
        x(tensors),
        weights(int64_t(p.hidden) * p.channels),
        padded(round_up(p.channels, kPanel)),
        chunk_size(chunk_pixels(p)),
        round_pixels(round_up(lesser(p.pixels, chunk_size * p.threads), kGroup)),
        group_size(x.grad_fc1_weight ? 2 * (int64_t(p.hidden) * kGroupPitch + padded * kGroup) : 0),
        thread_size(chunk_size * (3 * p.channels + 2 * kHiddenBand)),
        sums_size(kBlockSums * p.channels) {
    const int64_t matrix = round_up(weights, kWidestLanes);
    const int64_t all_groups = round_pixels / kGroup * group_size;
    fc1_turned = scratch(3 * matrix + all_groups + p.threads * thread_size +
                         round_pixels / kPixelStep * sums_size);
    fc2_turned = fc1_turned + matrix, grad_fc2_turned = fc2_turned + matrix;
    groups = grad_fc2_turned + matrix, threads = groups + all_groups;
    step_sums = threads + p.threads * thread_size;
  }

  void run() const {
    for (int i = 0; i < sums_size; ++i) x.sums[i] = 0;
#pragma omp parallel num_threads(p.threads)
    {
#pragma omp for schedule(static)
      for (int hidden = 0; hidden < p.hidden; hidden += kBandRows) turn_weights(hidden);
      for (int64_t start = 0; start < p.pixels; start += round_pixels) {
        const int pixels = lesser(p.pixels - start, round_pixels);
#pragma omp for schedule(static)
        for (int first = 0; first < pixels; first += chunk_size) {
          through_the_block({p, start + first, lesser(pixels - first, chunk_size)}, first);
        }
#pragma omp single nowait
        for (int step = 0; step * kPixelStep < pixels; ++step) {
          for (int i = 0; i < sums_size; ++i) x.sums[i] += step_sums[step * sums_size + i];
        }
        // Shares are whole tiles, and a thread keeps its own from round to round.
        const int team = omp_get_num_threads();
        const int share = round_up(round_up(p.hidden, team) / team, kProductRows);
        const int top = omp_get_thread_num() * share;
        for (int first = 0; first < pixels && group_size && top < p.hidden; first += kGroup) {
          add_group(group_at(first), top, lesser(p.hidden - top, share),
                    lesser(pixels - first, kGroup), start + first > 0);
        }
#pragma omp barrier
      }
      if (group_size) {
#pragma omp for schedule(static)
        for (int c = 0; c < p.channels; c += kLanes) finish_fc2(c);
      }
    }
  }

 private:
  // What a group of pixels gives to the weights' gradients.
  struct Group {
    float *active, *grad_hidden;  // [hidden, kGroup]
    Panels input, grad_branch;    // [kGroup, channels]
  };

  Group group_at(int pixel) const {
    float* const start = groups + pixel / kGroup * group_size;
    const int64_t rows = int64_t(p.hidden) * kGroupPitch;
    const int within = pixel % kGroup;
    return {.active = start + within,
            .grad_hidden = start + rows + within,
            .input = Panels::packed(start + 2 * rows, kGroup).from(within),
            .grad_branch = Panels::packed(start + 2 * rows + padded * kGroup, kGroup).from(within)};
  }

  static void turn_matrix(Matrix source, int rows, int columns, float* target, int64_t pitch) {
    transpose(
        rows, columns,
        [=](int i, int j, int count)
            SIMD_LAMBDA { return read(source.data + i * source.pitch + j, count); },
        [=](int j, int i, Lanes values, int count)
            SIMD_LAMBDA { write(target + j * pitch + i, values, count); });
  }

  void turn_weights(int hidden) const {
    const int rows = lesser(p.hidden - hidden, kBandRows), channels = p.channels;
    const int64_t row = int64_t(hidden) * channels;
    turn_matrix({p.fc1_weight + row, channels}, rows, channels, fc1_turned + hidden, p.hidden);
    turn_matrix({p.fc2_weight + hidden, p.hidden}, channels, rows, fc2_turned + row, channels);
  }

  // `place` is the chunk's first pixel within the round.
  void through_the_block(const Chunk chunk, int place) const {
    const int channels = p.channels;
    float* const memory = threads + omp_get_thread_num() * thread_size;
    const int64_t size = chunk_size * channels;
    const Panels input = Panels::packed(memory, channels);
    const Panels grad_branch = Panels::packed(memory + size, channels);
    const Panels grad_input = Panels::packed(memory + 2 * size, channels);
    const Panels band = Panels::packed(memory + 3 * size, kHiddenBand);
    const Panels rebuilt = Panels::packed(band.data + chunk_size * kHiddenBand, kHiddenBand);
    const bool shares = group_size, tanh_form = p.tanh_form;
    const Group group = shares ? group_at(place) : Group{};
    float* const sums = step_sums + place / kPixelStep * sums_size;
    float factors[kMostChunkPixels];
    chunk.sample_scales(factors);
    const float *grad_out = x.grad_out + chunk.offset(0, 0), *scale = p.scale;
    float* const grad_z = x.grad_z + chunk.offset(0, 0);

    auto unscaled = [&](int i, int c, int count) SIMD_LAMBDA {
      return read(grad_out + i * channels + c, count) * factors[i];
    };
    chunk.turn(grad_branch, [&](int i, int c, int count) SIMD_LAMBDA {
      return unscaled(i, c, count) * read(scale + c, count);
    });
    if (!p.saved) {
      chunk.turn(input, [&](int i, int c, int n) SIMD_LAMBDA { return chunk.input(i, c, n); });
    }
    for (int first = 0; first < chunk.pixels; first += kPixelStep) {
      float* const own = sums + first / kPixelStep * sums_size;
      for (int i = 0; i < sums_size; ++i) own[i] = 0;
      for (int i = first; shares && i < lesser(first + kPixelStep, chunk.pixels); ++i) {
        each_vector(channels, [&](int c, int count) SIMD_LAMBDA {
          write(group.input.at(i, c), chunk.input(i, c, count));
          write(group.grad_branch.at(i, c), unscaled(i, c, count));
          float* total = own + (kBlockSums - 1) * channels + c;
          write(total, read(total, count) + unscaled(i, c, count), count);
        });
      }
    }

    const int64_t bytes = size * sizeof(float);
    const int64_t next = lesser(chunk.first + round_pixels, p.pixels) * channels;
    Prefetcher target(grad_z, bytes), next_grad(x.grad_out + next, bytes);
    Prefetcher next_input(p.normalised + next, bytes);
    for (int hidden = 0; hidden < p.hidden; hidden += kHiddenBand) {
      const Panels raw = p.saved ? chunk.saved(hidden) : rebuilt;
      if (!p.saved) multiply(chunk.fc1(hidden, input, raw));
      Product back = chunk.fc1(hidden, grad_branch, band);
      back.left.data = fc2_turned + int64_t(hidden) * channels;
      multiply(back, [&](int top, int rows, int left, int columns) {
        const int lines = round_up(kPanel * kProductRows / 4, 16) / 16;
        target(lines), next_grad(lines), next_input(lines);
        const float* source = raw.at(top, left);
        // The same tile of the next band of rows.
        Prefetcher saved(source, INT32_MAX);
        saved.next += kBandRows * kPanel * sizeof(float);
        saved(kPanel * kProductRows / 16);
        float* grads = band.at(top, left);
        for (int r = 0; r < rows; ++r) {
          const float bias = p.fc1_bias[hidden + top + r];
          const int64_t shared = int64_t(hidden + top + r) * kGroupPitch + left;
          for (int i = 0; i < columns; i += kLanes) {
            const Gelu active = gelu(read(source + r * kPanel + i) + bias, tanh_form);
            const Lanes grad = read(grads + r * kPanel + i) * active.slope;
            write(grads + r * kPanel + i, grad);
            if (!shares) continue;
            write(group.active + shared + i, active.value);
            write(group.grad_hidden + shared + i, grad);
          }
        }
      });
      multiply(chunk.contract(fc1_turned, hidden, band, grad_input));
    }

    chunk.turn_back(grad_input, [=](int i, int c, Lanes grad, int count)
                                    SIMD_LAMBDA { write(grad_z + i * channels + c, grad, count); });
    for (int first = 0; first < chunk.pixels; first += kPixelStep) {
      const NormBackward<float> step{.grad_out = grad_z + first * channels,
                                     .normalised = p.normalised + chunk.offset(first, 0),
                                     .rstd = x.rstd + chunk.first + first,
                                     .gain = p.gain,
                                     .grad_z = grad_z + first * channels,
                                     .sums = sums + first / kPixelStep * sums_size};
      normalise_backward(step, lesser(chunk.pixels - first, kPixelStep), channels);
    }
  }

  void add_group(Group group, int top, int rows, int pixels, bool accumulate) const {
    auto product = [&](const float* left, Panels right, float* out) {
      return Product{.left = {left + int64_t(top) * kGroupPitch, kGroupPitch},
                     .right = right,
                     .out = Panels::row_major(out + int64_t(top) * p.channels, p.channels),
                     .rows = rows,
                     .depth = pixels,
                     .columns = p.channels,
                     .accumulate = accumulate};
    };
    multiply(product(group.active, group.grad_branch, grad_fc2_turned));
    multiply(product(group.grad_hidden, group.input, x.grad_fc1_weight),
             [&](int first, int count, int left, int) {
               for (int row = top + first; left == 0 && row < top + first + count; ++row) {
                 const float sum = row_sum(group.grad_hidden + int64_t(row) * kGroupPitch, pixels);
                 x.grad_fc1_bias[row] = (accumulate ? x.grad_fc1_bias[row] : 0) + sum;
               }
             });
  }

  // fc2's gradient has been summed without the layer scale, which gives the scale's own gradient
  // with no need for fc2's output.
  void finish_fc2(int first) const {
    const int count = lesser(p.channels - first, kLanes);
    float* const rows = x.grad_fc2_weight + int64_t(first) * p.hidden;
    turn_matrix({grad_fc2_turned + first, p.channels}, p.hidden, count, rows, p.hidden);
    for (int c = first; c < first + count; ++c) {
      float* const grad = x.grad_fc2_weight + int64_t(c) * p.hidden;
      const float *weight = p.fc2_weight + int64_t(c) * p.hidden, scale = p.scale[c];
      Lanes sum = {};
      each_vector(p.hidden, [&](int h, int n) SIMD_LAMBDA {
        sum += read(grad + h, n) * read(weight + h, n);
        write(grad + h, read(grad + h, n) * scale, n);
      });
      x.grad_scale[c] = total(sum) + p.fc2_bias[c] * x.sums[(kBlockSums - 1) * p.channels + c];
    }
  }

  const BlockProblem p;
  const BlockBackward x;
  const int64_t weights, padded;
  const int chunk_size, round_pixels;
  const int64_t group_size, thread_size;
  const int sums_size;
  float *fc1_turned, *fc2_turned, *grad_fc2_turned;
  float *groups, *threads;
  float* step_sums;  // A BlockBackward::sums for each kPixelStep pixels of a round.
};

}  // namespace

void SIMD_ENTRY(block_backward)(const BlockProblem& p, const BlockBackward& x) {
  Backward(p, x).run();
}

}  // namespace hmstunet
