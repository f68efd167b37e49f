// What an export's plan knows about one of its kernels. Each is compiled in a file of its own.
#pragma once
#include <cstring>

#include "cutlass_ops/common/driver.hpp"

namespace cutlass_ops::exported {

struct Kernel {
  void const* function;
  unsigned shared_bytes;
  size_t argument_bytes;
  int (*enqueue)(Target const&, void* arguments, unsigned blocks, unsigned parts, CUstream);
};

// A kernel whose Arguments are its parameters.
template <unsigned kThreads, unsigned kSharedBytes, unsigned kCluster, bool kStartsEarly, class Arguments>
Kernel direct_kernel(void (*function)(Arguments)) {
  auto enqueue = [](Target const& target, void* arguments, unsigned blocks, unsigned parts, CUstream stream) -> int {
    return start(*target.driver, target.function, {dim3(blocks), kThreads, kSharedBytes, kCluster * parts, 1, kStartsEarly}, arguments, stream);
  };
  return {reinterpret_cast<void const*>(function), kSharedBytes, sizeof(Arguments), enqueue};
}

}  // namespace cutlass_ops::exported
