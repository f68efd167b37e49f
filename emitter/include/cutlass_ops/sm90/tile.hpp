// What the parts of the Hopper kernel share: the tile's shape, a piece of work, and the barriers of a pipeline.
#pragma once
#include "cutlass_ops/common/tensor_map.hpp"
#include "cutlass_ops/epilogue/wgmma_map.hpp"

#include "cute/arch/cluster_sm90.hpp"
#include "cute/arch/copy_sm90.hpp"
#include "cute/numeric/integer_sequence.hpp"

namespace cutlass_ops::sm90 {

// Where a gated kernel has the two branches of a pair: in the two halves of the tile's rows, in those of its
// columns, or in adjacent columns.
enum Pairs { kNoPairs, kPairedRows, kPairedColumns, kInterleaved };

// kM and kN count accumulators, and the Map's sides count outputs. In ping-pong the two consumer warpgroups are two
// teams, which take tiles in turn, so that one's epilogue hides behind the other's mainloop. Otherwise they are one.
// kStages is the most that a launch can have.
template <int kM_, int kN_, int kK_, int kStages_, int kClusterM_, int kClusterN_, int kTeams_, Pairs kPairs_, int kSubtileN,
          bool kUnrolls_, int... kShifts>
struct TileOf {
  static constexpr int kM = kM_, kN = kN_, kK = kK_, kStages = kStages_, kTeams = kTeams_;
  static constexpr int kClusterM = kClusterM_, kClusterN = kClusterN_, kCluster = kClusterM * kClusterN;
  static constexpr Pairs kPairs = kPairs_;
  static constexpr bool kUnrolls = kUnrolls_;  // the epilogue's loop over subtiles
  using Shifts = cute::int_sequence<kShifts...>;  // the distances at which the epilogue also reads the accumulators
  using Map = WgmmaMap<kPairs == kPairedRows ? kM / 2 : kM, kPairs >= kPairedColumns ? kN / 2 : kN, 256 / kTeams, kSubtileN>;
  static constexpr int kWarps = Map::kThreads / 32;
  static constexpr int kBlocks = kM / Map::kSubtileM;  // of 64 rows, for each warpgroup

  // The block's place in its cluster. Ranks run along M first.
  CUTLASS_DEVICE static int rank() { return blockIdx.x % kCluster; }
  CUTLASS_DEVICE static int x() { return rank() % kClusterM; }
  CUTLASS_DEVICE static int y() { return rank() / kClusterM; }
  // A bit for each block that has the same tile of A, and of B.
  CUTLASS_DEVICE static uint16_t sharing_a() { return ((1 << kCluster) - 1) / ((1 << kClusterM) - 1) << x(); }
  CUTLASS_DEVICE static uint16_t sharing_b() { return ((1 << kClusterM) - 1) << y() * kClusterM; }
  CUTLASS_DEVICE static int cluster() { return blockIdx.x / kCluster; }
  CUTLASS_DEVICE static int clusters() { return gridDim.x / kCluster; }
};

// A tile, or a stretch of its sums. Rows and columns count outputs. Whole clusters may pad the grid past m and n.
struct alignas(16) Work {
  int steps;  // along K. It is negative after the last piece.
  int width, row, column;
  int m, n, batch;
  int slot;  // where blocks that share the tile meet
  int k, end;  // the stretch of K
  int tile_n, tiles_n;
};

// How shared memory is cut into the operands' stages. Narrower tiles get more of them, which hide more of a load's latency.
struct Ring {
  int stages, bytes;
};

template <int kStages> struct Stage {
  int index, phase;
  Ring ring{kStages};

  CUTLASS_DEVICE static Stage for_consumer() { return {0, 0}; }
  CUTLASS_DEVICE static Stage for_producer() { return {0, 1}; }  // All stages start empty.
  CUTLASS_DEVICE void operator++() {
    if (++index == ring.stages) index = 0, phase ^= 1;
  }
  CUTLASS_DEVICE void skip(int steps) {
    unsigned total = index + steps;
    index = total % ring.stages, phase ^= total / ring.stages & 1;
  }
};

template <int kStages> struct Pipeline {
  cutlass::arch::ClusterTransactionBarrier full[kStages];
  cutlass::arch::ClusterBarrier empty[kStages];

  // Called by a warp. If each lane took a barrier, they would take turns all the same, with a fence for each.
  CUTLASS_DEVICE void init(int readers, int writers = 1) {
    if (!cute::elect_one_sync()) return;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kStages; ++i) full[i].init(writers), empty[i].init(readers);
  }
  CUTLASS_DEVICE uint64_t* acquire(Stage<kStages> stage) {
    empty[stage.index].wait(stage.phase);
    return reinterpret_cast<uint64_t*>(&full[stage.index]);
  }
  CUTLASS_DEVICE void wait(Stage<kStages> stage) { full[stage.index].wait(stage.phase); }
  // For a warp whose lanes have all read the stage.
  CUTLASS_DEVICE void release(int index) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) empty[index].arrive();
  }
};

constexpr int kControlBytes = 1024;  // at the start of shared memory, for the barriers
constexpr int kScheduleBarriers = kControlBytes - 16;

// Where byte `offset` of a box lies in shared memory, if its lines have kLineBytes and it starts on 1 KiB.
template <int kLineBytes> CUTLASS_DEVICE unsigned swizzled(unsigned offset) {
  return offset ^ (offset >> 7 & (kLineBytes / 16 - 1)) << 4;
}

constexpr uint64_t kNoHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

CUTLASS_DEVICE void prefetch(TensorMap const& map) {
  cute::prefetch_tma_descriptor(reinterpret_cast<cute::TmaDescriptor const*>(&map));
}

// For a map in a table, which an earlier kernel wrote.
CUTLASS_DEVICE void acquire(TensorMap const& map) {
  cute::tma_descriptor_fence_acquire(reinterpret_cast<cute::TmaDescriptor const*>(&map));
}

// A ragged map lets a box stop at any line. Its second axis has kFar lines, and its third steps by one line too. So
// a box is placed by its end, and what sticks out is out of bounds. The fourth axis goes back by kFar lines, with a
// stride that wraps around. The map cannot just start that much earlier: TMA touches its start for what is out of bounds.
struct Ragged {
  static constexpr int kFar = 1 << 30;
  int line, end;
  CUTLASS_DEVICE Ragged(int first, int limit, int lines) : end(min(first + lines, limit)) { line = kFar - (end - first); }
};

}  // namespace cutlass_ops::sm90
