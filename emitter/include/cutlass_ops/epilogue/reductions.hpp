// Visitor nodes that reduce to a row, a column or a scalar, always in the same order.
//
// Each tile writes its partial result to the workspace and counts itself. The tile that comes last
// combines the partials and writes the output, which therefore needs no initial value and may be of
// any type. Only the counters must be zero at the launch.
#pragma once
#include "cutlass_ops/epilogue/fragment.hpp"

#include "cutlass_ops/common/casts.hpp"
#include "cutlass_ops/common/combining.hpp"

namespace cutlass_ops {

template <class Element, class Partial> CUTLASS_DEVICE Element stored(Partial value) {
  if constexpr (cute::is_same_v<ValueType<Element>, long long>) return Element(to_integer<Element>(value));
  else return static_cast<Element>(static_cast<ValueType<Element>>(value));
}

template <class Element, class Partial> struct ReduceArguments {
  Element* data;
  Strides strides;  // 0 along what is reduced
  Partial* partials;
  unsigned* counters;
  int first_batch;  // of this launch, when a call takes several
  int group;        // how many batches go into one result
  int pitch;        // from one result's first stripe to the next one's
};

template <class Partial, int kWarps, int kLength> struct alignas(16) ReduceStorage {
  Partial lines[kWarps][kLength];
  bool is_last;
};

// With kKeepsRows the result has an element for each row, with kKeepsColumns for each column.
template <class Map, class Op, class Element, class Partial, bool kKeepsRows, bool kKeepsColumns,
          int kLength = kKeepsRows ? Map::kTileM : kKeepsColumns ? Map::kTileN : 1>
struct Reduce : Node<Map, ReduceArguments<Element, Partial>, ReduceStorage<Partial, Map::kThreads / 32, kLength>> {
  static constexpr int kWarps = Map::kThreads / 32;
  static constexpr bool kIsScalar = !kKeepsRows && !kKeepsColumns;
  using Node<Map, ReduceArguments<Element, Partial>, ReduceStorage<Partial, kWarps, kLength>>::Node;
  using Value = Partial;

  Partial total = identity();  // of this thread, when the result is a scalar

  CUTLASS_DEVICE static Partial identity() { return Op::template identity<Partial>(); }

  template <int kFirst, int kEnd> CUTLASS_DEVICE static Partial across_lanes(Partial value) {
    CUTLASS_PRAGMA_UNROLL
    for (int bit = kFirst; bit < kEnd; bit *= 2) value = Op::combine(value, __shfl_xor_sync(~0u, value, bit));
    return value;
  }

  CUTLASS_DEVICE Partial* line() { return this->storage->lines[this->site.thread / 32]; }

  // Where one warp has a whole row, each of the row's lanes keeps a partial result, and nothing is shuffled.
  static constexpr bool kKeepsLanes = kKeepsRows && Map::kWarpsOwnRows;
  CUTLASS_DEVICE Partial& of_lane(int row, int lane) { return (&this->storage->lines[0][0])[row * Map::kRowLanes + lane]; }

  CUTLASS_DEVICE Partial of_tile(int i) {
    constexpr int kParts = kKeepsLanes ? Map::kRowLanes : kWarps;
    Partial parts[kParts];
    CUTLASS_PRAGMA_UNROLL
    for (int part = 0; part < kParts; ++part) parts[part] = kKeepsLanes ? of_lane(i, part) : this->storage->lines[part][i];
    return combined<Op>(parts);
  }

  CUTLASS_DEVICE void begin() {
    if constexpr (kKeepsLanes) {
      static_assert(Map::kRowLanes <= kWarps);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Map::kTileM / Map::kSubtileM * Map::kRows; ++i) {
        int row = Map::corner(this->site.thread, i / Map::kRows, 0).row + Map::row(i % Map::kRows);
        of_lane(row, this->site.thread % Map::kRowLanes) = identity();
      }
    } else if constexpr (!kIsScalar) {
      for (int i = this->site.thread % 32; i < kLength; i += 32) line()[i] = identity();
    }
  }

  // Combines each column over the lanes that differ from kBit up. Two lanes deal their columns out between them, which
  // halves the shuffles each time.
  template <int kBit, int kCount> CUTLASS_DEVICE void down_lanes(Partial const (&columns)[kCount], Corner corner, int first) {
    int lane = this->site.thread % 32;
    if constexpr (kBit < 32 && kCount % 2 == 0) {
      bool is_upper = lane & kBit;
      Partial half[kCount / 2];
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kCount / 2; ++j) {
        Partial low = columns[j], high = columns[j + kCount / 2];
        half[j] = Op::combine(is_upper ? high : low, __shfl_xor_sync(~0u, is_upper ? low : high, kBit));
      }
      down_lanes<2 * kBit>(half, corner, first + is_upper * (kCount / 2));
    } else {
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kCount; ++j) {
        Partial value = across_lanes<kBit, 32>(columns[j]);
        Partial& kept = line()[corner.column + Map::column(first + j)];
        if (lane < kBit) kept = Op::combine(kept, value);
      }
    }
  }

  CUTLASS_DEVICE void store(Corner corner, Fragment<Partial, Map::kRows * Map::kColumns> const& values) {
    Site const& site = this->site;
    int rows = site.m - site.row - corner.row, columns = site.n - site.column - corner.column;
    if constexpr (kKeepsColumns) {
      Partial own[Map::kColumns];
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < Map::kColumns; ++j) {
        Partial terms[Map::kRows];
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < Map::kRows; ++i) terms[i] = Map::row(i) < rows ? values[Map::slot(i, j)] : identity();
        own[j] = combined<Op>(terms);
      }
      down_lanes<Map::kRowLanes>(own, corner, 0);
    } else {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Map::kRows; ++i) {
        int row = corner.row + Map::row(i), lane = site.thread % Map::kRowLanes;
        Partial terms[Map::kColumns + kKeepsLanes];
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < Map::kColumns; ++j) terms[j] = Map::column(j) < columns ? values[Map::slot(i, j)] : identity();
        if constexpr (kKeepsLanes) {
          terms[Map::kColumns] = of_lane(row, lane);
          of_lane(row, lane) = combined<Op>(terms);
        } else if constexpr (kKeepsRows) {
          Partial value = across_lanes<1, Map::kRowLanes>(combined<Op>(terms));
          if (lane == 0) line()[row] = Op::combine(line()[row], value);
        } else if (Map::row(i) < rows) {
          total = Op::combine(total, combined<Op>(terms));
        }
      }
    }
  }

  CUTLASS_DEVICE void end() {
    Site const& site = this->site;
    auto const& arguments = this->arguments;
    if (site.row >= site.m || site.column >= site.n) return;

    // A stripe is the set of tiles that make one stretch of the output; each of them is one part.
    int64_t tiles_m = (site.m + Map::kTileM - 1) / Map::kTileM, tiles_n = site.tiles_n;
    int tile_m = site.row / Map::kTileM, tile_n = site.tile_n;
    int batch = arguments.first_batch + site.batch;
    int64_t stripe = int64_t(batch / arguments.group) * arguments.pitch;
    int64_t part = batch % arguments.group, parts = arguments.group;
    if constexpr (kKeepsRows) stripe += tile_m;
    else part = part * tiles_m + tile_m, parts *= tiles_m;
    if constexpr (kKeepsColumns) stripe += tile_n;
    else part = part * tiles_n + tile_n, parts *= tiles_n;
    Partial* partials = arguments.partials + stripe * parts * kLength;

    if constexpr (kIsScalar) share(total);
    Map::sync();
    for (int i = site.thread; i < kLength; i += Map::kThreads) partials[part * kLength + i] = of_tile(i);
    Map::sync();
    if (site.thread == 0) {
      // After the barrier, this also releases the other threads' partials. A fence stalls the whole SM's loads.
      unsigned before;
      asm volatile("atom.release.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(arguments.counters + stripe) : "memory");
      if ((this->storage->is_last = before == parts - 1)) __threadfence();
    }
    Map::sync();
    if (this->storage->is_last) finish(partials, parts);
  }

  CUTLASS_DEVICE void share(Partial value) {
    value = across_lanes<1, 32>(value);
    if (this->site.thread % 32 == 0) line()[0] = value;
  }

  // Combines values[first], values[first + step], ... below `end`, with several loads in flight.
  CUTLASS_DEVICE static Partial gather(Partial const* values, int64_t first, int64_t end, int step) {
    constexpr int kInFlight = 16;
    Partial result = identity();
    CUTLASS_PRAGMA_NO_UNROLL
    for (; first < end; first += kInFlight * step) {
      Partial loaded[kInFlight];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        loaded[i] = first + i * step < end ? __ldcg(values + first + i * step) : identity();
      }
      result = Op::combine(result, combined<Op>(loaded));
    }
    return result;
  }

  CUTLASS_DEVICE void finish(Partial const* partials, int64_t parts) {
    Site const& site = this->site;
    Strides const& strides = this->arguments.strides;
    Element* output = this->arguments.data + offset_of(strides, site.batch, site.row, site.column);
    if constexpr (kIsScalar) {
      share(gather(partials, site.thread, parts, Map::kThreads));
      Map::sync();
      if (site.thread == 0) *output = stored<Element>(Op::finish(of_tile(0)));
    } else {
      int extent = kKeepsRows ? site.m - site.row : site.n - site.column;
      for (int i = site.thread; i < kLength && i < extent; i += Map::kThreads) {
        output[i * (kKeepsRows ? cute::get<kRow>(strides) : cute::get<kColumn>(strides))] =
            stored<Element>(Op::finish(gather(partials, i, parts * kLength, kLength)));
      }
    }
  }
};

template <class Map, class Op, class Element, class Partial>
using ReduceToRow = Reduce<Map, Op, Element, Partial, false, true>;
template <class Map, class Op, class Element, class Partial>
using ReduceToColumn = Reduce<Map, Op, Element, Partial, true, false>;
template <class Map, class Op, class Element, class Partial>
using ReduceToScalar = Reduce<Map, Op, Element, Partial, false, false>;

}  // namespace cutlass_ops
