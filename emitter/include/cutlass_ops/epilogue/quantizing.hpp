// Visitor nodes that store a value as e4m3, with a scale for each block of 128 of its elements.
//
// A block lies along a row of one fragment's lanes. If the product is transposed it lies down a column of a subtile
// instead, and the warps meet at byte kMeeting of shared memory.
#pragma once
#include "cutlass_ops/common/extrema.hpp"
#include "cutlass_ops/epilogue/loads.hpp"

namespace cutlass_ops {

template <class Map, bool kAlongRows, int kMeeting> struct Blocks {
  static constexpr int kLength = 128, kCount = kAlongRows ? Map::kRows : Map::kColumns;
  using Values = Fragment<float, Map::kRows * Map::kColumns>;

  // One for each row of the fragment, or else for each column. Even that of a block of zeros has a finite reciprocal.
  CUTLASS_DEVICE static Fragment<float, kCount> scales(Site const& site, Corner corner, Values const& values) {
    int rows = site.m - site.row - corner.row, columns = site.n - site.column - corner.column;
    Fragment<float, kCount> tops{};
    CUTLASS_PRAGMA_UNROLL
    for (int e = 0; e < Map::kRows * Map::kColumns; ++e) {
      int i = e / Map::kColumns, j = e % Map::kColumns;
      float& top = tops[kAlongRows ? i : j];
      if (kAlongRows ? Map::column(j) < columns : Map::row(i) < rows) top = maximum(top, fabsf(values[Map::slot(i, j)]));
    }
    CUTLASS_PRAGMA_UNROLL
    for (int bit = kAlongRows ? 1 : Map::kRowLanes; bit < (kAlongRows ? Map::kRowLanes : 32); bit *= 2) {
      CUTLASS_PRAGMA_UNROLL
      for (float& top : tops.values) top = maximum(top, __shfl_xor_sync(~0u, top, bit));
    }
    if constexpr (kAlongRows) static_assert(Map::kColumns * Map::kRowLanes == kLength);
    else across_warps(site.thread, tops);
    CUTLASS_PRAGMA_UNROLL
    for (float& top : tops.values) top = maximum(top * (1.f / 448), 0x1p-126f);
    return tops;
  }

  CUTLASS_DEVICE static void across_warps(int thread, Fragment<float, kCount>& tops) {
    static_assert(Map::kSubtileM == kLength);
    auto* every = reinterpret_cast<Line<float, kCount>*>(shared_memory() + kMeeting) + thread % Map::kRowLanes;
    if (thread % 32 < Map::kRowLanes) memcpy(every + thread / 32 * Map::kRowLanes, &tops, sizeof(tops));
    Map::sync();
    CUTLASS_PRAGMA_UNROLL
    for (int warp = 0; warp < Map::kThreads / 32; ++warp) {
      Line<float, kCount> other = every[warp * Map::kRowLanes];
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kCount; ++j) tops[j] = maximum(tops[j], other.values[j]);
    }
    Map::sync();
  }
};

template <bool kAlongRows, int kMeeting, class Store> struct Quantizing : Store {
  using Store::Store;
  using Map = typename Store::TileMap;
  using Own = Blocks<Map, kAlongRows, kMeeting>;

  template <class Turn> CUTLASS_DEVICE void store(Turn const& subtile, typename Own::Values values) {
    auto factors = Own::scales(this->site, subtile, values);
    CUTLASS_PRAGMA_UNROLL
    for (float& factor : factors.values) factor = __frcp_rn(factor);
    CUTLASS_PRAGMA_UNROLL
    for (int e = 0; e < Map::kRows * Map::kColumns; ++e) {
      values[Map::slot(e / Map::kColumns, e % Map::kColumns)] *= factors[kAlongRows ? e / Map::kColumns : e % Map::kColumns];
    }
    Store::store(subtile, values);
  }
};

// Along the blocks, its stride is from one to the next.
template <class Map, bool kAlongRows, int kMeeting> struct ScaleStore : Node<Map, Strided<float>> {
  using Node<Map, Strided<float>>::Node;
  using Value = float;
  using Own = Blocks<Map, kAlongRows, kMeeting>;

  CUTLASS_DEVICE void store(Corner corner, typename Own::Values const& values) {
    Site const& site = this->site;
    auto scales = Own::scales(site, corner, values);
    if ((kAlongRows ? corner.column : corner.row) % Own::kLength > 0) return;
    CUTLASS_PRAGMA_UNROLL
    for (int e = 0; e < Own::kCount; ++e) {
      int row = site.row + corner.row + Map::row(kAlongRows ? e : 0), column = site.column + corner.column + Map::column(kAlongRows ? 0 : e);
      int64_t offset = offset_of(this->arguments.strides, site.batch, kAlongRows ? row : row / Own::kLength, kAlongRows ? column / Own::kLength : column);
      if (row < site.m && column < site.n) this->arguments.data[offset] = scales[e];
    }
  }
};

}  // namespace cutlass_ops
