#include "common/device.cuh"

namespace hmstunet {
namespace {

__global__ void probe_kernel() {}

}  // namespace

std::string cuda_problem(int device) {
  try {
    const Launcher on_device(Queue{device, nullptr});
    cudaFuncAttributes attributes;  // Fails if the build has no code for this GPU.
    check(cudaFuncGetAttributes(&attributes, probe_kernel), "loading the kernels");
    return "";
  } catch (const std::runtime_error& error) {
    return "the extension was built with CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
           std::to_string(CUDART_VERSION % 1000 / 10) + ", and " + error.what();
  }
}

}  // namespace hmstunet
