// The two ends of a mixture of experts: sorting the routes by expert, and adding up each token's rows in a fixed order.
#pragma once
#include "cutlass_ops/common/elementwise.hpp"

namespace cutlass_ops::routing {

using elementwise::Pack;
using elementwise::Tensor;

// A block places the routes of one expert, in the order in which they come. The last block has those that are skipped.
// Each warp takes a stretch of the routes: first to count them, and then to place them.
template <class Id, class Weight, class Real, int kThreads> struct Route {
  static constexpr int kWarps = kThreads / 32, kTurns = 8;
  Tensor<Id, 1> ids;
  Tensor<Weight, 1> weights;
  Tensor<int, 1> ends, tokens, rows;
  Tensor<Real, 1> by_row;
  int count, top, experts;

  CUTLASS_OPS_DEVICE void read(unsigned (&found)[kTurns], int first, int end) const {
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      int route = first + 32 * i + threadIdx.x % 32;
      uint64_t id = route < end ? uint64_t(int64_t(ids.data[route * ids.strides[0]])) : 0;
      found[i] = route >= end ? ~0u : id < experts ? unsigned(id) : experts;
    }
  }

  CUTLASS_OPS_DEVICE void run() const {
    __shared__ int earlier[kWarps], own[kWarps];
    unsigned expert = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32, found[kTurns];
    int length = (count + kThreads - 1) / kThreads * 32, start = min(int(warp) * length, count), end = min(start + length, count);
    int before = 0, equal = 0;
    for (int first = start; first < end; first += 32 * kTurns) {
      read(found, first, end);
#pragma unroll
      for (unsigned id : found) before += id < expert, equal += id == expert;
    }
    before = __reduce_add_sync(~0u, before), equal = __reduce_add_sync(~0u, equal);
    if (lane == 0) earlier[warp] = before, own[warp] = equal;
    __syncthreads();
    int row = __reduce_add_sync(~0u, lane < kWarps ? earlier[lane] + (lane < warp ? own[lane] : 0) : 0);
    if (threadIdx.x == kThreads - 1 && expert < experts) ends.data[expert] = row + equal;
    for (int first = start, last = row + equal; row < last; first += 32 * kTurns) {
      read(found, first, end);
      Weight held[kTurns] = {};  // All are loaded before any is stored, so that their latencies overlap.
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        if (found[i] == expert && expert < experts) held[i] = weights.data[(first + 32 * i + lane) * weights.strides[0]];
      }
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        unsigned matches = __ballot_sync(~0u, found[i] == expert);
        if (found[i] == expert) place(first + 32 * i + lane, row + __popc(matches & ((1u << lane) - 1)), held[i], expert < experts);
        row += __popc(matches);
      }
    }
  }

  CUTLASS_OPS_DEVICE void place(int route, int row, Weight weight, bool is_taken) const {
    tokens.data[row] = is_taken ? route / top : -1;
    rows.data[route] = is_taken ? row : -1;
    by_row.data[row] = Real(weight);
  }
};

// A thread makes kVector adjacent elements of the result. A position outside the values adds nothing.
template <class Element, class Sum, class Result, int kVector, int kThreads> struct Combine {
  static constexpr int kTurns = 4;
  Tensor<int, 2> positions;
  Tensor<Element, 2> values;
  Tensor<Result, 2> result;
  int64_t count, top, height, width;  // The last counts vectors.

  CUTLASS_OPS_DEVICE void run() const {
    int64_t own = int64_t(blockIdx.x) * kThreads + threadIdx.x, token = own / width, column = (own - token * width) * kVector;
    if (token >= height) return;
    Sum sums[kVector] = {};
    for (int first = 0; first < top; first += kTurns) {
      Pack<Element, kVector> packs[kTurns] = {};
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        int row = first + i < top ? positions.data[token * positions.strides[0] + (first + i) * positions.strides[1]] : -1;
        auto const* source = values.data + row * values.strides[0] + column * values.strides[1];
        if (row >= 0 && row < count) packs[i].word = *reinterpret_cast<typename Pack<Element, kVector>::Word const*>(source);
      }
#pragma unroll
      for (int e = 0; e < kTurns * kVector; ++e) sums[e % kVector] += Sum(packs[e / kVector].elements[e % kVector]);
    }
    Pack<Result, kVector> pack;
    pack.assign(sums);
    auto* target = result.data + token * result.strides[0] + column * result.strides[1];
    elementwise::store_whole(reinterpret_cast<typename Pack<Result, kVector>::Word*>(target), pack.word);
  }
};

}  // namespace cutlass_ops::routing
