// A TMA descriptor, which the driver encodes on the host.
#pragma once

namespace cutlass_ops {

// CUTLASS's own type for it has another alignment under NVRTC than under nvcc.
struct alignas(128) TensorMap {
  char bytes[128];
};

}  // namespace cutlass_ops
