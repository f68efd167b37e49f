// Makes the 2.x grouped kernel's tables from running totals on the device, and zeros the rows that no group has.
#pragma once
#include "cutlass_ops/common/offsets.hpp"

namespace cutlass_ops::tables {

// How A or B is cut.
struct Cut {
  char* data;
  int64_t per_group, per_index;  // bytes
  int64_t pitch;                 // elements
  char** pointer_table;
  int64_t* pitch_table;
};

template <int kRemainders> struct Tables {
  Offsets offsets;
  int axis;        // of `extents`: the one that is cut
  int extents[3];  // M, N and K of the whole
  int* shape_table;
  int* start_table;
  Cut operands[2];
  Remainder remainders[kRemainders];

  CUTLASS_OPS_DEVICE void describe(int64_t group, Stretch stretch) const {
    for (int i = 0; i < 3; ++i) shape_table[3 * group + i] = i == axis ? stretch.end - stretch.start : extents[i];
    start_table[group] = stretch.start;
    for (Cut const& cut : operands) {
      cut.pointer_table[group] = cut.data + group * cut.per_group + stretch.start * cut.per_index;
      cut.pitch_table[group] = cut.pitch;
    }
  }

  CUTLASS_OPS_DEVICE void fill() const {
    wait_for_predecessor();
    int thread = blockIdx.x * blockDim.x + threadIdx.x;
    for (int first = 0, last = 0; thread < 32 && first < offsets.groups; first += 32) {
      Stretch stretch = offsets.next(first, last);
      if (first + thread < offsets.groups) describe(first + thread, stretch);
    }
    int last = offsets.last_end();
    for (Remainder const& each : remainders) each.clear(last, offsets.length, thread, gridDim.x * blockDim.x);
  }
};

}  // namespace cutlass_ops::tables
