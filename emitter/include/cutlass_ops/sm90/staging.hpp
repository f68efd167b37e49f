// The epilogue's nodes for matrices that pass through shared memory by TMA, a subtile at a time.
#pragma once
#include "cutlass_ops/epilogue/operands.hpp"
#include "cutlass_ops/sm90/tile.hpp"

namespace cutlass_ops::sm90 {

template <class Map> constexpr int kSubtiles = Map::kTileM / Map::kSubtileM * (Map::kTileN / Map::kSubtileN);
template <class Map> constexpr int kLoadStages = kSubtiles<Map> < 4 ? kSubtiles<Map> : 4;
template <class Map> constexpr int kStoreStages = kSubtiles<Map> < 2 ? 1 : 2;

enum MapKind { kPlainMap, kRaggedMap, kListedMap, kPixelMap };

template <int kStages, int kBytes> struct alignas(1024) Buffers {
  char stages[kStages][kBytes];
};

// Between a thread's fragment and shared memory. at(row, column) is the address of an element of the subtile.
template <class Map, bool kByRows, bool kWrites, class Elements, class At>
CUTLASS_DEVICE void move_fragment(unsigned thread, Elements& elements, At at) {
  using Element = typename Elements::Element;
  if constexpr (sizeof(Element) == 2) {
    // These instructions move four squares of 8, and take from each lane the address of one of their lines.
    using Store = cute::conditional_t<kByRows, cute::SM90_U32x4_STSM_N, cute::SM90_U16x8_STSM_T>;
    using Load = cute::conditional_t<kByRows, cute::SM75_U32x4_LDSM_N, cute::SM75_U16x8_LDSM_T>;
    auto* words = reinterpret_cast<uint32_t*>(&elements);
    unsigned row = thread / 32 * 16 + (thread & 8) + (kByRows ? thread % 8 : 0);
    unsigned column = (thread & 16) / 2 + (kByRows ? 0 : thread % 8);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Map::kColumns; i += 4) {
      auto& line = *reinterpret_cast<cute::uint128_t*>(at(row, column + 4 * i));
      if constexpr (kWrites) Store::copy(words[i], words[i + 1], words[i + 2], words[i + 3], line);
      else Load::copy(line, words[i], words[i + 1], words[i + 2], words[i + 3]);
    }
  } else {
    constexpr int kRun = kByRows ? 2 : 1;
    using Run = cute::uint_byte_t<sizeof(Element) * kRun>;
    Corner corner = Map::corner(thread, 0, 0);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Map::kRows; ++i) {
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < Map::kColumns; j += kRun) {
        auto* shared = reinterpret_cast<Run*>(at(corner.row + Map::row(i), corner.column + Map::column(j)));
        char* own = reinterpret_cast<char*>(&elements) + Map::slot(i, j) * sizeof(Element);
        Run run;
        if constexpr (kWrites) memcpy(&run, own, sizeof(run)), *shared = run;
        else run = *shared, memcpy(own, &run, sizeof(run));
      }
    }
  }
}

// In shared memory a subtile is a row of boxes along the matrix's contiguous axis, each of kBoxLines by kLine.
template <class Map, class Element, bool kByRows, int kLine, int kBoxLines, class Arguments, int kStages>
struct Staged : Node<Map, Arguments, Buffers<kStages, Map::kSubtileM * Map::kSubtileN * sizeof(Element)>> {
  using Node<Map, Arguments, Buffers<kStages, Map::kSubtileM * Map::kSubtileN * sizeof(Element)>>::Node;
  using Elements = cutlass::Array<Element, Map::kRows * Map::kColumns>;
  static constexpr bool kIsStaged = true;
  static constexpr int kAlong = kByRows ? Map::kSubtileN : Map::kSubtileM, kLines = kByRows ? Map::kSubtileM : Map::kSubtileN;
  static constexpr int kLineBytes = kLine * sizeof(Element);

  CUTLASS_DEVICE char* at(int stage, unsigned row, unsigned column) const {
    unsigned along = kByRows ? column : row, line = kByRows ? row : column;
    return this->storage->stages[stage] + swizzled<kLineBytes>(((along / kLine * kLines + line) * kLine + along % kLine) * sizeof(Element));
  }

  template <bool kWrites> CUTLASS_DEVICE void move(int stage, Elements& elements) const {
    move_fragment<Map, kByRows, kWrites>(this->site.thread, elements, [&](unsigned row, unsigned column) { return at(stage, row, column); });
  }

  // Calls transfer(box, x, y) for each box of the subtile whose first element is `corner`, as far as the tile goes.
  template <class Transfer> CUTLASS_DEVICE void for_each_box(int stage, Corner corner, Transfer transfer) const {
    Site const& site = this->site;
    CUTLASS_PRAGMA_UNROLL
    for (int line = 0; line < kLines; line += kBoxLines) {
      CUTLASS_PRAGMA_UNROLL
      for (int along = 0; along < kAlong; along += kLine) {
        int row = site.row + corner.row + (kByRows ? line : along), column = site.column + corner.column + (kByRows ? along : line);
        if ((kByRows ? along : line) > 0 && column >= site.n) return;
        transfer(this->storage->stages[stage] + (along * kLines + line * kLine) * sizeof(Element), kByRows ? column : row, kByRows ? row : column);
      }
    }
  }
};

struct LoadArguments {
  TensorMap map;
  bool is_read;  // The stock formula's C is not when beta is 0, and is zeros.
};

template <class Map, class Element, bool kByRows, int kLine, int kBoxLines, MapKind kKind,
          class Base = Staged<Map, Element, kByRows, kLine, kBoxLines, LoadArguments, kLoadStages<Map>>>
struct TmaLoad : Base {
  using Base::Base;

  CUTLASS_DEVICE void prepare() const { kKind == kListedMap ? acquire(this->arguments.map) : void(); }
  CUTLASS_DEVICE void transfer(int stage, Corner corner, uint64_t* barrier) const {
    if (!this->arguments.is_read) return;
    this->for_each_box(stage, corner, [&](char* box, int x, int y) {
      cutlass::arch::ClusterTransactionBarrier::expect_transaction(barrier, kBoxLines * Base::kLineBytes);
      cute::SM90_TMA_LOAD_3D::copy(&this->arguments.map, barrier, kNoHint, box, x, y, this->site.batch);
    });
  }
  template <class Turn> CUTLASS_DEVICE auto load(Turn const& subtile) const {
    typename Base::Elements elements;
    elements.clear();
    if (this->arguments.is_read) this->template move<false>(subtile.load_stage, elements);
    return widen(elements);
  }
};

template <MapKind> struct StoreArguments {
  TensorMap map;
};
// An im2col map, for a convolution's output whose pixels are not evenly spaced.
template <> struct StoreArguments<kPixelMap> {
  TensorMap map;
  Divisor lines, positions;
};

template <class Map, class Element, bool kByRows, int kLine, int kBoxLines, MapKind kKind,
          class Base = Staged<Map, Element, kByRows, kLine, kBoxLines, StoreArguments<kKind>, kStoreStages<Map>>>
struct TmaStore : Base {
  using Base::Base;
  using Value = ValueType<Element>;

  CUTLASS_DEVICE void prepare() const { kKind == kListedMap ? acquire(this->arguments.map) : prefetch(this->arguments.map); }
  template <class Turn, class Values> CUTLASS_DEVICE void store(Turn const& subtile, Values const& values) const {
    auto elements = narrow<Element>(values);
    this->template move<true>(subtile.store_stage, elements);
  }
  CUTLASS_DEVICE void transfer(int stage, Corner corner, uint64_t*) const {
    this->for_each_box(stage, corner, [&](char* box, int x, int y) {
      if constexpr (kKind == kRaggedMap) {
        int limit = kByRows ? this->site.m : this->site.n;
        Ragged ragged(y, limit, kBoxLines);
        if (y < limit) cute::SM90_TMA_STORE_4D::copy(&this->arguments.map, box, x, ragged.line, ragged.end, int(Ragged::kFar));
      } else if constexpr (kKind == kPixelMap) {
        int64_t h, w, image = this->arguments.lines.divide(this->arguments.positions.divide(y, w), h);
        if (y < (kByRows ? this->site.m : this->site.n)) cute::SM90_TMA_STORE_IM2COL_4D::copy(&this->arguments.map, box, x, w, h, image);
      } else {
        cute::SM90_TMA_STORE_3D::copy(&this->arguments.map, box, x, y, this->site.batch);
      }
    });
  }
};

// A matrix whose columns repeat every kPeriod of the product's, as a table of RoPE's does for each head.
template <int kPeriod, class Load> struct Cycled : Load {
  using Load::Load;

  CUTLASS_DEVICE void transfer(int stage, Corner corner, uint64_t* barrier) const {
    corner.column -= unsigned(this->site.column + corner.column) / kPeriod * kPeriod;
    Load::transfer(stage, corner, barrier);
  }
};

// As WindowStore. Each head of each batch is a matrix of the map, and no subtile has columns of two.
template <int kFirst, int kHeads, int kWidth, int kPeriod, class Store> struct Windowed : Store {
  using Store::Store;

  CUTLASS_DEVICE unsigned column(Corner corner) const { return this->site.column + corner.column - kFirst; }
  template <class Turn, class Values> CUTLASS_DEVICE void store(Turn const& subtile, Values const& values) const {
    if (column(subtile) - threadIdx.x % 4 * 2 < kHeads * kPeriod) Store::store(subtile, values);
  }
  CUTLASS_DEVICE void transfer(int stage, Corner corner, uint64_t*) const {
    unsigned head = column(corner) / kPeriod;
    if (head >= kHeads) return;
    this->for_each_box(stage, corner, [&](char* box, int x, int y) {
      cute::SM90_TMA_STORE_3D::copy(&this->arguments.map, box, x - kFirst - head * kPeriod, y, this->site.batch * kHeads + head);
    });
  }
};

}  // namespace cutlass_ops::sm90
