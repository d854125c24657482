// Dilated window attention on the CPU.
#pragma once

#include <vector>

#include "common/types.h"

namespace hmstunet {

constexpr int kMaxKernelSize = 7;
constexpr int kWeightsPerTap = 2;  // The softmax weight, and the gradient of its logit.
constexpr int kRangeStep = 16;     // A range of pixels starts at a multiple of every vector width.

// A [B, H, W, heads, d] tensor whose pixels are dense rows, `pitch` elements apart.
struct Rows {
  void* data;
  int64_t pitch;
};

struct AttentionProblem {
  int64_t batch, height, width;
  int heads, head_size, kernel_size;
  std::vector<int> dilations;
  float scale;
  bool masked;
  DType dtype;  // fp32 or bf16.
  int threads;
};

struct AttentionTensors {
  Rows q, k, v;
  Rows out;                     // The forward writes it; in the backward it is the gradient.
  Rows grad_q, grad_k, grad_v;  // Null where no gradient is wanted.
  const void* zeros;            // A pixel's worth of them.
  float* weights;               // A thread's ring, if the gradient of k or v is wanted.
  int64_t ring_pixels;
};

enum class AttentionPass { kForward, kBackward };

// How many pixels, counted along the rows, a dilation's taps reach. A multiple of kRangeStep.
int64_t attention_reach(const AttentionProblem&, int group);
// The length of a ring that holds that reach on both sides of a run. A power of two.
int64_t attention_ring_pixels(int64_t reach);

// Runs one pass over a range of pixels. simd.cpp defines one per instruction set.
using AttentionKernel = void(AttentionPass, const AttentionProblem&, const AttentionTensors&,
                             int64_t begin, int64_t end);
AttentionKernel attention_baseline, attention_avx2, attention_avx512;

// These fill in `zeros`, and the backward needs `weights` to hold attention_workspace() floats.
void attention_forward_cpu(const AttentionProblem&, AttentionTensors);
void attention_backward_cpu(const AttentionProblem&, AttentionTensors);
int64_t attention_workspace(const AttentionProblem&);

}  // namespace hmstunet
