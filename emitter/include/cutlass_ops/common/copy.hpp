// Copies a batch of matrices between any strides, for operands that no GEMM kernel can read in place.
// Where the target is larger than the source it is filled with zeros.
#pragma once
#include "cutlass_ops/common/elements.hpp"

namespace cutlass_ops::copy {

constexpr int kTile = 64, kThreads = 256;

template <class Element> struct Tensor {
  Element* data;
  int64_t extents[3];
  int64_t strides[3];

  CUTLASS_OPS_DEVICE bool holds(int64_t l, int64_t i, int64_t j) const {
    return l < extents[0] && i < extents[1] && j < extents[2];
  }
  CUTLASS_OPS_DEVICE Element& at(int64_t l, int64_t i, int64_t j) const {
    return data[l * strides[0] + i * strides[1] + j * strides[2]];
  }
  CUTLASS_OPS_DEVICE bool is_column_major() const { return llabs(strides[1]) < llabs(strides[2]); }
  CUTLASS_OPS_DEVICE int64_t tiles(int dim) const { return (extents[dim] + kTile - 1) / kTile; }
};

// The rows (along axis 1) or the columns of a tensor that some positions name. One outside it reads as zeros.
template <class Element, class Position, int kAxis> struct Gathered {
  Tensor<Element> whole;
  Tensor<Position const> positions;  // (1, 1, count)

  CUTLASS_OPS_DEVICE bool holds(int64_t l, int64_t i, int64_t j) const {
    if (!positions.holds(0, 0, kAxis == 1 ? i : j)) return false;
    (kAxis == 1 ? i : j) = positions.at(0, 0, kAxis == 1 ? i : j);
    return i >= 0 && j >= 0 && whole.holds(l, i, j);
  }
  CUTLASS_OPS_DEVICE Element& at(int64_t l, int64_t i, int64_t j) const {
    return kAxis == 1 ? whole.at(l, positions.at(0, 0, i), j) : whole.at(l, i, positions.at(0, 0, j));
  }
  CUTLASS_OPS_DEVICE bool is_column_major() const { return whole.is_column_major(); }
};

template <class From, class To, class Source = Tensor<From const>> struct Copy {
  Source source;
  Tensor<To> target;

  CUTLASS_OPS_DEVICE static To converted(From value) {
    if constexpr (sizeof(From) == sizeof(To)) return value;
    else return To(float(value));
  }

  // A tile passes through shared memory, so that each side is walked along its own denser axis.
  CUTLASS_OPS_DEVICE void run() const {
    constexpr int kPitch = kTile + (sizeof(To) < 4 ? 4 / sizeof(To) : 1);
    __shared__ To tile[kTile * kPitch];
    bool down_columns = source.is_column_major();
    int fast = threadIdx.x % kTile;
    int64_t across = target.tiles(2), per_batch = target.tiles(1) * across;
    for (int64_t index = blockIdx.x; index < target.extents[0] * per_batch; index += gridDim.x) {
      int64_t l = index / per_batch, row = index % per_batch / across * kTile, column = index % across * kTile;
#pragma unroll
      for (int step = 0; step < kTile; step += kThreads / kTile) {
        int slow = step + threadIdx.x / kTile, i = down_columns ? fast : slow, j = down_columns ? slow : fast;
        tile[i * kPitch + j] = source.holds(l, row + i, column + j) ? converted(source.at(l, row + i, column + j)) : To{};
      }
      __syncthreads();
#pragma unroll
      for (int step = 0; step < kTile; step += kThreads / kTile) {
        int i = step + threadIdx.x / kTile;
        if (target.holds(l, row + i, column + fast)) target.at(l, row + i, column + fast) = tile[i * kPitch + fast];
      }
      __syncthreads();
    }
  }
};

}  // namespace cutlass_ops::copy
