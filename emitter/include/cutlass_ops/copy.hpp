// Copies a batch of matrices between any strides, for operands that no GEMM kernel can read in place.
// Where the target is larger than the source it is filled with zeros.
#pragma once
#include "cutlass_ops/prelude.hpp"

namespace cutlass_ops::copy {

template <class Element> struct Tensor {
  Element* data;
  int64_t extents[3];
  int64_t strides[3];

  CUTLASS_DEVICE bool holds(int64_t l, int64_t i, int64_t j) const {
    return l < extents[0] && i < extents[1] && j < extents[2];
  }
  CUTLASS_DEVICE Element& at(int64_t l, int64_t i, int64_t j) const {
    return data[l * strides[0] + i * strides[1] + j * strides[2]];
  }
};

template <class From, class To> struct LauncherOf {
  struct Arguments {
    Tensor<From const> source;
    Tensor<To> target;
  };
  using Params = Arguments;
  static constexpr int kTile = 64, kPitch = kTile + (sizeof(To) < 4 ? 4 / sizeof(To) : 1);
  static constexpr unsigned kThreads = 256, kSharedBytes = kTile * kPitch * sizeof(To), kClusterM = 1, kClusterN = 1;
  static constexpr bool kWaitsForPredecessor = false;
  static constexpr Facts kFacts = {CUTLASS_OPS_FACTS_MARKER, kSharedBytes, sizeof(Params), {CUTLASS_OPS_OFFSET(Params, target)}};

  CUTLASS_HOST_DEVICE static int64_t tiles(Params const& params, int dim) {
    return dim == 0 ? params.target.extents[0] : (params.target.extents[dim] + kTile - 1) / kTile;
  }

  CUTLASS_DEVICE static To converted(From value) {
    if constexpr (sizeof(From) == sizeof(To)) return value;
    else return To(float(value));
  }

  // A tile passes through shared memory, so that each side is walked along its own denser axis.
  CUTLASS_DEVICE static void run(Params const& params, char* shared) {
    auto const& source = params.source;
    auto const& target = params.target;
    To* tile = reinterpret_cast<To*>(shared);
    bool down_columns = llabs(source.strides[1]) < llabs(source.strides[2]);
    int fast = threadIdx.x % kTile;
    int64_t across = tiles(params, 2), per_batch = tiles(params, 1) * across;
    for (int64_t index = blockIdx.x; index < tiles(params, 0) * per_batch; index += gridDim.x) {
      int64_t l = index / per_batch, row = index % per_batch / across * kTile, column = index % across * kTile;
      CUTLASS_PRAGMA_UNROLL
      for (int step = 0; step < kTile; step += kThreads / kTile) {
        int slow = step + threadIdx.x / kTile, i = down_columns ? fast : slow, j = down_columns ? slow : fast;
        tile[i * kPitch + j] = source.holds(l, row + i, column + j) ? converted(source.at(l, row + i, column + j)) : To(0);
      }
      __syncthreads();
      CUTLASS_PRAGMA_UNROLL
      for (int step = 0; step < kTile; step += kThreads / kTile) {
        int i = step + threadIdx.x / kTile;
        if (target.holds(l, row + i, column + fast)) target.at(l, row + i, column + fast) = tile[i * kPitch + fast];
      }
      __syncthreads();
    }
  }

#ifndef __CUDACC_RTC__
  static bool accepts(Arguments const&) { return true; }
  static Params params(Arguments const& arguments) { return arguments; }
  static dim3 grid(Params const& params) {
    int64_t count = tiles(params, 0) * tiles(params, 1) * tiles(params, 2), most = 1 << 20;
    return dim3(unsigned(count < most ? count : most));
  }
#endif
};

}  // namespace cutlass_ops::copy
