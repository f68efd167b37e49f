// Makes a grouped kernel's tables from running totals on the device, and zeros the rows that no group has.
//
// A group ends at the largest total so far, held between 0 and the length of the axis. Totals that fall or
// overshoot therefore give empty or shortened groups, and never an address outside the operands.
#pragma once
#include "cutlass_ops/prelude.hpp"

namespace cutlass_ops::offsets {

// How one of A, B, C and D is cut. An operand that the kernel does not have has no tables.
struct Cut {
  char* data;
  int64_t per_group, per_index;  // bytes
  int64_t strides[2];            // what CUTLASS's stride type stores
  int64_t stride_count;
  char** pointer_table;
  int64_t* stride_table;
};

// A packed output of the shape (lines, length of the axis, bytes).
struct Tail {
  char* data;
  int64_t lines, bytes;
};

template <bool kStartsEarly> struct LauncherOf {
  struct Arguments {
    int const* ends;
    int64_t ends_stride;
    int groups;
    int axis;        // of `extents`: the one that is cut
    int extents[3];  // M, N and K of the whole
    int blocks;
    int* shape_table;
    int* start_table;
    Cut operands[4];
    Tail tails[4];
  };
  using Params = Arguments;
  static constexpr unsigned kThreads = 256, kWarps = kThreads / 32, kSharedBytes = kWarps * sizeof(int);
  static constexpr unsigned kClusterM = 1, kClusterN = 1;
  static constexpr bool kWaitsForPredecessor = kStartsEarly;
  static constexpr Facts kFacts = {CUTLASS_OPS_FACTS_MARKER, kSharedBytes, sizeof(Params), {CUTLASS_OPS_OFFSET(Params, tails)}};

#ifdef __CUDACC__
  CUTLASS_DEVICE static void describe(Params const& params, int64_t group, int start, int end) {
    for (int axis = 0; axis < 3; ++axis) {
      params.shape_table[3 * group + axis] = axis == params.axis ? end - start : params.extents[axis];
    }
    params.start_table[group] = start;
    for (Cut const& cut : params.operands) {
      if (cut.pointer_table == nullptr) continue;
      cut.pointer_table[group] = cut.data + group * cut.per_group + start * cut.per_index;
      for (int i = 0; i < cut.stride_count; ++i) cut.stride_table[group * cut.stride_count + i] = cut.strides[i];
    }
  }

  template <class Word> CUTLASS_DEVICE static void clear(Tail const& tail, int64_t from, int64_t length) {
    int64_t words = (length - from) * tail.bytes / sizeof(Word);
    for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < tail.lines * words; i += gridDim.x * kThreads) {
      int64_t line = tail.lines == 1 ? 0 : i / words;
      reinterpret_cast<Word*>(tail.data + (line * length + from) * tail.bytes)[i - line * words] = Word{};
    }
  }

  // Every block scans all totals, to learn the last end. Only the first one writes the tables.
  CUTLASS_DEVICE static void run(Params const& params, char* shared) {
    int* warp_ends = reinterpret_cast<int*>(shared);
    int length = params.extents[params.axis], lane = threadIdx.x % 32, warp = threadIdx.x / 32, last = 0;
    wait_for_predecessor();
    for (int64_t first = 0; first < params.groups; first += kThreads) {
      int64_t group = first + threadIdx.x;
      int end = group < params.groups ? min(params.ends[group * params.ends_stride], length) : 0;
      for (int distance = 1; distance < 32; distance *= 2) end = max(end, __shfl_up_sync(~0u, end, distance));
      if (lane == 31) warp_ends[warp] = end;
      __syncthreads();
      int before = last;
      for (int other = 0; other < kWarps; ++other) {
        last = max(last, warp_ends[other]);
        if (other < warp) before = last;
      }
      __syncthreads();
      int previous = __shfl_up_sync(~0u, end, 1), start = lane == 0 ? before : max(before, previous);
      if (blockIdx.x == 0 && group < params.groups) describe(params, group, start, max(start, end));
    }
    for (Tail const& tail : params.tails) {
      if ((reinterpret_cast<uint64_t>(tail.data) | tail.bytes) % sizeof(uint4) == 0) clear<uint4>(tail, last, length);
      else clear<char>(tail, last, length);
    }
  }
#endif

#ifndef __CUDACC_RTC__
  static bool accepts(Arguments const&) { return true; }
  static Params params(Arguments const& arguments) { return arguments; }
  static dim3 grid(Params const& params) { return dim3(params.blocks); }
#endif
};

}  // namespace cutlass_ops::offsets
