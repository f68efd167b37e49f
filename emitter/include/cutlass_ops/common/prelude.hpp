// Comes before any CUTLASS header, under every compiler.
#pragma once
#if defined(__CUDACC_RTC__)
#include "cutlass_ops/common/nvrtc_prelude.hpp"
#elif !defined(__CUDACC__)
#include "cutlass_ops/common/host_prelude.hpp"
#endif
#include "cutlass_ops/common/base.hpp"
#include "cutlass_ops/common/proof.hpp"

#include "cutlass/cutlass.h"
#include "cutlass/numeric_types.h"

namespace cutlass_ops {

// What the device and the host compiler must agree on, for a kernel that has a host library. Each stores its own
// copy, and the two are compared before the first launch.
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

}  // namespace cutlass_ops

#define CUTLASS_OPS_FACTS_MARKER "cutlass_ops layout facts"
