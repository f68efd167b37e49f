// Writes a piece of a table from the kernel's parameters to device memory. Unlike a copy from the host, this needs
// no buffer that outlives the call, never waits, and is captured whole by a CUDA graph.
#pragma once
#include "cutlass_ops/common/base.hpp"

namespace cutlass_ops::upload {

template <int kWords> struct Piece {
  uint64_t* target;
  int64_t count;
  uint64_t words[kWords];
};

template <int kWords> CUTLASS_OPS_DEVICE void write(Piece<kWords> const& piece) {
  wait_for_predecessor();
  for (int i = threadIdx.x; i < piece.count; i += blockDim.x) piece.target[i] = piece.words[i];
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");  // A table may hold TMA descriptors.
#endif
}

}  // namespace cutlass_ops::upload
