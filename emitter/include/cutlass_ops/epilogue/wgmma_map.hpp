// The Map of WGMMA's accumulators. Each warp has 16 rows; a thread holds two of them, 8 apart, and two adjacent
// columns of every 8. A fragment is the thread's share of one subtile.
#pragma once
#include "cutlass_ops/epilogue/fragment.hpp"

#include "cutlass/arch/barrier.h"

namespace cutlass_ops {

template <int kTileM_, int kTileN_, int kThreads_, int kSubtileN_> struct WgmmaMap {
  static constexpr int kTileM = kTileM_, kTileN = kTileN_, kThreads = kThreads_;
  static constexpr int kSubtileM = kThreads / 2, kSubtileN = kSubtileN_;
  static constexpr int kRows = 2, kColumns = kSubtileN / 4, kRun = 2, kRowLanes = 4;
  static constexpr bool kWarpsOwnRows = true;

  CUTLASS_DEVICE static constexpr int row(int i) { return 8 * i; }
  CUTLASS_DEVICE static constexpr int column(int j) { return j / 2 * 8 + j % 2; }
  CUTLASS_DEVICE static constexpr int slot(int i, int j) { return j / 2 * 4 + 2 * i + j % 2; }
  CUTLASS_DEVICE static void sync() {
    cutlass::arch::NamedBarrier::sync(kThreads, cutlass::arch::ReservedNamedBarriers::EpilogueBarrier);
  }
  CUTLASS_DEVICE static Corner corner(unsigned thread, int subtile_m, int subtile_n) {
    return {subtile_m * kSubtileM + int(thread / 32 * 16 + thread % 32 / 4), subtile_n * kSubtileN + int(thread % 4 * 2)};
  }
};

}  // namespace cutlass_ops
