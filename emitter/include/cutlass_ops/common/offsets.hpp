// Groups that are given by running totals on the device.
//
// A group ends at the largest total so far, held between 0 and the length of the axis. Totals that fall or
// overshoot therefore give empty or shortened groups, and never an address outside the operands.
#pragma once
#include "cutlass_ops/common/base.hpp"

namespace cutlass_ops {

struct Stretch {
  int start, end;
};

struct Offsets {
  int const* ends;
  int64_t stride;
  int groups, length;

  // A warp reads the 32 groups from `first`, one for each lane. `last` goes from the end before them to their own.
  CUTLASS_OPS_DEVICE Stretch next(int first, int& last) const {
    int lane = threadIdx.x % 32, group = first + lane;
    int end = max(last, group < groups ? min(ends[group * stride], length) : 0);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) end = max(end, __shfl_up_sync(~0u, end, distance));
    int previous = __shfl_up_sync(~0u, end, 1), start = lane == 0 ? last : previous;
    last = __shfl_sync(~0u, end, 31);
    return {start, end};
  }

  CUTLASS_OPS_DEVICE int last_end() const {
    int last = 0;
#pragma unroll 1
    for (int group = threadIdx.x % 32; group < groups; group += 32) last = max(last, ends[group * stride]);
    return min(__reduce_max_sync(~0u, last), length);
  }
};

// A packed output of the shape (lines, length of the axis, bytes), whose rows past the last group must be zero.
struct Remainder {
  char* data;
  int64_t lines, bytes;

  template <class Word> CUTLASS_OPS_DEVICE void fill(int from, int length, int thread, int threads) const {
    int64_t words = (length - from) * bytes / sizeof(Word);
#pragma unroll 1
    for (int64_t line = 0; line < lines && words > 0; ++line) {
      auto* first = reinterpret_cast<Word*>(data + (line * length + from) * bytes);
#pragma unroll 1
      for (int64_t i = thread; i < words; i += threads) first[i] = Word{};
    }
  }

  CUTLASS_OPS_DEVICE void clear(int from, int length, int thread, int threads) const {
    if ((reinterpret_cast<uint64_t>(data) | bytes) % sizeof(uint4) == 0) fill<uint4>(from, length, thread, threads);
    else fill<char>(from, length, thread, threads);
  }
};

}  // namespace cutlass_ops
