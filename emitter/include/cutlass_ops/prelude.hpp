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

}  // namespace cutlass_ops

#define CUTLASS_OPS_FACTS_MARKER "cutlass_ops layout facts"
