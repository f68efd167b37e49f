// The schedules of grouped products. A piece's batch is its group.
#pragma once
#include "cutlass_ops/common/offsets.hpp"
#include "cutlass_ops/epilogue/groups.hpp"
#include "cutlass_ops/sm90/stripes.hpp"

namespace cutlass_ops::sm90 {

// One group's part of the operands.
struct Extents {
  Stretch rows, columns, k;

  CUTLASS_DEVICE Extents of_lane(int lane) const {
    auto of = [lane](int value) { return __shfl_sync(~0u, value, lane); };
    return {{of(rows.start), of(rows.end)}, {of(columns.start), of(columns.end)}, {of(k.start), of(k.end)}};
  }
};

// Deals out the tiles of all groups in turn. A warp looks at 32 groups at a time, and `next(first)` gives each lane's.
template <class Tile, class Next, class Push> CUTLASS_DEVICE void deal_groups(int groups, bool is_along_m, Next next, Push push) {
  constexpr int kM = Tile::Map::kTileM, kN = Tile::Map::kTileN, kStripe = 16;
  auto down = [](Extents const& group) { return unsigned(group.rows.end - group.rows.start + kM * Tile::kClusterM - 1) / (kM * Tile::kClusterM); };
  auto across = [](Extents const& group) { return unsigned(group.columns.end - group.columns.start + kN * Tile::kClusterN - 1) / (kN * Tile::kClusterN); };
  int lane = threadIdx.x % 32;
  int64_t index = Tile::cluster();  // among the tiles of these 32 groups and of later ones
  CUTLASS_PRAGMA_NO_UNROLL
  for (int first = 0; first < groups; first += 32) {
    Extents own = next(first);
    int64_t count = first + lane < groups ? int64_t(down(own)) * across(own) : 0, end = count;
    CUTLASS_PRAGMA_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      int64_t before = __shfl_up_sync(~0u, end, distance);
      if (lane >= distance) end += before;
    }
    CUTLASS_PRAGMA_NO_UNROLL
    for (unsigned later; (later = __ballot_sync(~0u, index < end)) != 0; index += Tile::clusters()) {
      int which = __ffs(later) - 1;
      Extents group = own.of_lane(which);
      // A long walk is cut into stripes, so that what one of them reads again stays in L2.
      uint64_t in_group = index - __shfl_sync(~0u, end - count, which), lines = is_along_m ? across(group) : down(group);
      unsigned most = kStripe / (is_along_m ? Tile::kClusterM : Tile::kClusterN), before = in_group / (most * lines) * most;
      uint64_t in_stripe = in_group - before * lines, length = min((is_along_m ? down(group) : across(group)) - before, most);
      int line = in_stripe / length, along = before + in_stripe - line * length;
      int tile_m = (is_along_m ? along : line) * Tile::kClusterM + Tile::x(), tile_n = (is_along_m ? line : along) * Tile::kClusterN + Tile::y();
      int column = group.columns.start + tile_n * kN;
      push({(group.k.end - group.k.start + Tile::kK - 1) / Tile::kK, kN, group.rows.start + tile_m * kM, column, group.rows.end,
            group.columns.end, first + which, 0, group.k.start, group.k.end, column / kN, (group.columns.end + kN - 1) / kN});
    }
    index -= __shfl_sync(~0u, end, 31);
  }
}

enum Cut { kCutRows, kCutColumns, kCutK };

// One product that running totals cut. With kHasRest, what lies past the last group is one more, whose sums are zero.
template <class Tile, Cut kCut, bool kHasRest, int kRemainders> struct CutGroups : WholeTiles {
  static constexpr bool kMayBeEmpty = kCut == kCutK || kHasRest, kReadsGroups = true;
  struct Arguments {
    cute::tuple<int, int, int> shape;
    bool is_along_m;
    Offsets offsets;
    Remainder remainders[kRemainders];
  };

  template <class Push> CUTLASS_DEVICE static void deal(Arguments const& arguments, Push push) {
    wait_for_predecessor();
    int last = 0;
    auto next = [&](int first) {
      Stretch cut = arguments.offsets.next(first, last);
      Stretch rows{0, cute::get<0>(arguments.shape)}, columns{0, cute::get<1>(arguments.shape)}, k{0, cute::get<2>(arguments.shape)};
      if (kHasRest && first + threadIdx.x % 32 == arguments.offsets.groups) cut.end = arguments.offsets.length, k.end = 0;
      return Extents{kCut == kCutRows ? cut : rows, kCut == kCutColumns ? cut : columns, kCut == kCutK ? cut : k};
    };
    deal_groups<Tile>(arguments.offsets.groups + kHasRest, arguments.is_along_m, next, push);
  }

  CUTLASS_DEVICE static void tidy(Arguments const& arguments) {
    if constexpr (kCut != kCutK && !kHasRest) {
      int last = arguments.offsets.last_end();
      CUTLASS_PRAGMA_NO_UNROLL
      for (Remainder const& each : arguments.remainders) {
        each.clear(last, arguments.offsets.length, blockIdx.x * 32 + threadIdx.x % 32, gridDim.x * 32);
      }
    }
  }
};

// Lists of matrices, whose shapes are in a table on the device.
template <class Tile> struct ListedGroups : WholeTiles {
  static constexpr bool kMayBeEmpty = true, kReadsGroups = true;
  struct Arguments {
    cute::tuple<int, int, int> const* shapes;
    int groups;
    bool is_along_m;
  };

  template <class Push> CUTLASS_DEVICE static void deal(Arguments const& arguments, Push push) {
    wait_for_predecessor();
    auto next = [&](int first) {
      auto const& shape = arguments.shapes[min(first + int(threadIdx.x % 32), arguments.groups - 1)];
      return Extents{{0, cute::get<0>(shape)}, {0, cute::get<1>(shape)}, {0, cute::get<2>(shape)}};
    };
    deal_groups<Tile>(arguments.groups, arguments.is_along_m, next, push);
  }
};

}  // namespace cutlass_ops::sm90
