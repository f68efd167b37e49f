// Lets a plain C++ compiler (with -fpermissive) run CUTLASS's host code: Arguments -> Params.
#pragma once
#include <cstdint>
#include <cstdlib>

// CUDA 13 aligns CUtensorMap to 128 bytes and NVRTC's stand-in to 64. Params must agree.
#define alignas(n) alignas(64)
#include <cuda.h>
#undef alignas
#include <cuda_runtime.h>
#include <device_launch_parameters.h>

// Named by device code that is parsed here and never instantiated.
void __syncthreads();
int __syncthreads_and(int);
void __syncwarp(unsigned = ~0u);
void __threadfence();
unsigned atomicAdd(unsigned*, unsigned);
float __int_as_float(int);
int __float_as_int(float);
unsigned __float_as_uint(float);
template <class T> T __ldcg(T const*);
template <class T> T __shfl_sync(unsigned, T, int, int = 32);
template <class T> T __shfl_xor_sync(unsigned, T, int, int = 32);
namespace cutlass::arch { int SmId(); int LaneId(); }

// CUTLASS encodes TMA descriptors only if it sees a toolkit version; wmma.h must not see one.
#include "cutlass/arch/wmma.h"
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
