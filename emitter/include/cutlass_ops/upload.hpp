// Writes a piece of a table from the kernel's parameters to device memory. Unlike a copy from the host, this needs
// no buffer that outlives the call, never waits, and is captured whole by a CUDA graph.
#pragma once
#include "cutlass_ops/prelude.hpp"

namespace cutlass_ops::upload {

template <int kWords, bool kStartsEarly> struct LauncherOf {
  struct Arguments {
    uint64_t* target;
    int64_t count;
    uint64_t words[kWords];
  };
  using Params = Arguments;
  static constexpr unsigned kThreads = 256, kSharedBytes = 0, kClusterM = 1, kClusterN = 1;
  static constexpr bool kWaitsForPredecessor = kStartsEarly;
  static constexpr Facts kFacts = {CUTLASS_OPS_FACTS_MARKER, kSharedBytes, sizeof(Params), {CUTLASS_OPS_OFFSET(Params, words)}};

  CUTLASS_DEVICE static void run(Params const& params, char*) {
    wait_for_predecessor();
    for (int i = threadIdx.x; i < params.count; i += kThreads) params.target[i] = params.words[i];
  }

#ifndef __CUDACC_RTC__
  static bool accepts(Arguments const& arguments) { return arguments.count <= kWords; }
  static Params params(Arguments const& arguments) { return arguments; }
  static dim3 grid(Params const&) { return dim3(1); }
#endif
};

}  // namespace cutlass_ops::upload
