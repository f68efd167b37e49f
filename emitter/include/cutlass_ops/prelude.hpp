// Comes before any CUTLASS header, under every compiler.
#pragma once
#if defined(__CUDACC_RTC__)
#include "cutlass_ops/nvrtc_prelude.hpp"
// Inside NVRTC offsetof is not a constant expression.
#define CUTLASS_OPS_OFFSET(Type, member) unsigned(__INTADDR__(&((Type*)0)->member))
#else
#if !defined(__CUDACC__)
#include "cutlass_ops/host_prelude.hpp"
#endif
#define CUTLASS_OPS_OFFSET(Type, member) unsigned(__builtin_offsetof(Type, member))
#endif

#include "cutlass/cutlass.h"
#include "cutlass/numeric_types.h"

namespace cutlass_ops {

// What the device and the host compiler must agree on. Each stores its own copy, and the two are
// compared before the first launch.
struct Facts {
  char marker[32];
  unsigned shared_bytes;
  unsigned params_bytes;
  unsigned offsets[6];
};

// Of device memory.
struct Region {
  char* data;
  size_t bytes;
};

#ifndef __CUDACC_RTC__
// The next two TMA descriptors that this thread encodes get boxes of so many rows. 0 leaves one as it is.
inline void shorten_next_boxes(unsigned first, unsigned second);
#endif

// For a kernel that is launched before its predecessor has ended. Its own successor may then be launched too.
CUTLASS_DEVICE void wait_for_predecessor() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace cutlass_ops

#define CUTLASS_OPS_FACTS_MARKER "cutlass_ops layout facts"
