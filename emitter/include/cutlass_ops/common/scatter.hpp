// Adds rows into the rows of a result that an index names, in the order in which they come: an embedding's gradient.
//
// A block makes a few rows of the result. It first finds the stretch of the index in which each of them occurs.
#pragma once
#include "cutlass_ops/common/elementwise.hpp"

namespace cutlass_ops::scatter {

using elementwise::Tensor;
constexpr int kRows = 16, kThreads = 256, kColumns = 8;  // The last is for each lane.

template <class Position, class Element, class Sum, class Result> struct Scatter {
  Tensor<Position, 1> index;
  Tensor<Element, 2> values;
  Tensor<Result, 2> result;
  int64_t count, height, width;

  CUTLASS_OPS_DEVICE void run() const {
    __shared__ int firsts[kRows], lasts[kRows];
    int64_t top = int64_t(blockIdx.x) * kRows, chunks = (width + 32 * kColumns - 1) / (32 * kColumns);
    if (threadIdx.x < kRows) firsts[threadIdx.x] = 0x7fffffff, lasts[threadIdx.x] = -1;
    __syncthreads();
    for (int j = threadIdx.x; j < count; j += kThreads) {
      uint64_t row = uint64_t(int64_t(index.data[j * index.strides[0]])) - top;
      if (row < kRows) atomicMin(firsts + row, j), atomicMax(lasts + row, j);
    }
    __syncthreads();
    for (int64_t task = threadIdx.x / 32; task < min(height - top, int64_t(kRows)) * chunks; task += kThreads / 32) {
      int row = task / chunks;
      add_up(top + row, task % chunks * 32 * kColumns + threadIdx.x % 32, firsts[row], lasts[row]);
    }
  }

  CUTLASS_OPS_DEVICE void add_up(int64_t row, int64_t column, int first, int last) const {
    Sum sums[kColumns] = {};
    for (; first <= last; first += 32) {
      int own = first + threadIdx.x % 32;
      for (unsigned found = __ballot_sync(~0u, own <= last && index.data[own * index.strides[0]] == row); found; found &= found - 1) {
        Element const* line = values.data + (first + __ffs(found) - 1) * values.strides[0];
#pragma unroll
        for (int e = 0; e < kColumns; ++e) sums[e] += column + 32 * e < width ? Sum(line[(column + 32 * e) * values.strides[1]]) : 0;
      }
    }
#pragma unroll
    for (int e = 0; e < kColumns; ++e) {
      if (column + 32 * e < width) result.data[row * result.strides[0] + (column + 32 * e) * result.strides[1]] = Result(sums[e]);
    }
  }
};

}  // namespace cutlass_ops::scatter
