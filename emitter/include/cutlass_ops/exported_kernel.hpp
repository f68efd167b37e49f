// What an export's plan knows about one of its kernels. Each is compiled in a file of its own.
#pragma once
#include <cstring>

#include "cutlass_ops/driver.hpp"

namespace cutlass_ops::exported {

struct Kernel {
  void const* function;
  void const* clear;  // the kernel that zeros its barriers, if it has one
  unsigned shared_bytes;
  size_t argument_bytes;
  int (*enqueue)(Target const&, void* arguments, unsigned blocks, CUstream);
};

// A kernel whose Arguments are its parameters.
template <unsigned kThreads, class Arguments> Kernel direct_kernel(void (*function)(Arguments)) {
  auto enqueue = [](Target const& target, void* arguments, unsigned blocks, CUstream stream) -> int {
    return start(*target.driver, target.function, {dim3(blocks), kThreads, 0, 1, 1, false}, arguments, stream);
  };
  return {reinterpret_cast<void const*>(function), nullptr, 0, sizeof(Arguments), enqueue};
}

}  // namespace cutlass_ops::exported
