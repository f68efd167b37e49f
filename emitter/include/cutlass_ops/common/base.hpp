// What every kernel needs. It includes nothing of CUTLASS, so that a small kernel compiles in a fraction of a second.
#pragma once
#ifdef __CUDACC_RTC__
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
#else
#include <cstddef>
#include <cstdint>
#endif

#ifdef __CUDACC__
#define CUTLASS_OPS_DEVICE __device__ __forceinline__

namespace cutlass_ops {

// For a kernel that is launched before its predecessor has ended. Its own successor may then be launched too.
// CUTLASS's header for these two instructions includes every MMA trait, which takes many seconds.
CUTLASS_OPS_DEVICE void wait_for_predecessor() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

CUTLASS_OPS_DEVICE void let_successor_start() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

CUTLASS_OPS_DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char cutlass_ops_shared[];
  return cutlass_ops_shared;
}

// Divides a number below 2^63 with one multiplication.
struct Divisor {
  int64_t value;
  uint64_t multiplier;
  int64_t shift;

  CUTLASS_OPS_DEVICE int64_t quotient(int64_t n) const { return __umul64hi(2 * n, multiplier) >> shift; }
  CUTLASS_OPS_DEVICE int64_t divide(int64_t n, int64_t& remainder) const {
    int64_t whole = quotient(n);
    remainder = n - whole * value;
    return whole;
  }
};

}  // namespace cutlass_ops
#endif
