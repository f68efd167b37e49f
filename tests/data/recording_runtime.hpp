// In place of the CUDA runtime and of an export's kernels, so that its planner can run without nvcc or a GPU.
#include <cuda_runtime_api.h>

#include "cutlass_ops/export/kernel.hpp"

extern "C" {
void* (*entry_point)(char const* name);
void (*on_launch)(int kernel, void* arguments, unsigned blocks, unsigned parts);

cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = 132, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
char const* cudaGetErrorString(cudaError_t) { return ""; }
cudaError_t cudaFuncSetAttribute(void const*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaGetFuncBySymbol(cudaFunction_t*, void const*) { return cudaSuccess; }
cudaError_t cudaGetDriverEntryPointByVersion(char const* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  return *function = entry_point(name), cudaSuccess;
}
}

#define RECORDED_KERNEL(number, bytes)                                                                                \
  namespace kernel_##number {                                                                                         \
  extern cutlass_ops::exported::Kernel const kernel = {                                                               \
      nullptr, 0, bytes, [](cutlass_ops::Target const&, void* arguments, unsigned blocks, unsigned parts, CUstream) { \
        return on_launch(number, arguments, blocks, parts), 0;                                                        \
      }};                                                                                                             \
  }
