// The vocabulary that the epilogue's nodes share, so that one node serves every family of kernels.
//
// A family supplies a Map, which says what part of the output tile a thread holds:
//   kTileM, kTileN, kThreads   the tile, and the threads that work on it
//   kRows, kColumns            one fragment; its element (i, j) is at index slot(i, j) and lies
//                              row(i) and column(j) from the fragment's Corner
//   kRun                       how many columns at a time are adjacent
//   kRowLanes                  how many adjacent lanes of a warp share their rows
//   kWarpsOwnRows              whether no two warps share a row; there is then a corner() for each subtile
//   sync()                     a barrier among the kThreads
#pragma once
#include "cutlass_ops/common/prelude.hpp"

#include "cute/container/tuple.hpp"
#include "cutlass/array.h"
#include "cutlass/numeric_conversion.h"

namespace cutlass_ops {

template <class T, int N> struct Fragment {
  T values[N];
  CUTLASS_DEVICE T& operator[](int i) { return values[i]; }
  CUTLASS_DEVICE T const& operator[](int i) const { return values[i]; }
};

// The type that a formula sees for an element in memory.
template <class Element> struct ValueOf {
  using type = cute::conditional_t<cute::is_std_integral<Element>::value, long long, float>;
};
template <> struct ValueOf<bool> { using type = bool; };
template <> struct ValueOf<double> { using type = double; };
template <class Element> using ValueType = typename ValueOf<Element>::type;

template <class Element>
constexpr bool kIsSmallFloat = cute::is_same_v<ValueType<Element>, float> && sizeof(Element) < 4;

// Small floats convert two at a time. Narrowing rounds to nearest, and fp8 saturates.
template <class To, class From, int N>
CUTLASS_DEVICE Fragment<To, N> convert(Fragment<From, N> const& from) {
  Fragment<To, N> to;
  if constexpr (kIsSmallFloat<To> != kIsSmallFloat<From> && N % 2 == 0) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < N; i += 2) {
      cutlass::Array<From, 2> pair;
      pair.data()[0] = from[i];
      pair.data()[1] = from[i + 1];
      auto converted = cutlass::NumericArrayConverter<To, From, 2>{}(pair);
      to[i] = converted.data()[0];
      to[i + 1] = converted.data()[1];
    }
  } else {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < N; ++i) to[i] = static_cast<To>(from[i]);
  }
  return to;
}

template <class T, int N> CUTLASS_DEVICE Fragment<T, N> const& widen(Fragment<T, N> const& values) { return values; }

// From the type that CUTLASS's own nodes deal in.
template <class Element, int N, bool kRegisterSized>
CUTLASS_DEVICE auto widen(cutlass::Array<Element, N, kRegisterSized> const& array) {
  return convert<ValueType<Element>>(reinterpret_cast<Fragment<Element, N> const&>(array));
}

template <class Element, class T, int N> CUTLASS_DEVICE cutlass::Array<Element, N> narrow(Fragment<T, N> const& values) {
  if constexpr (kIsSmallFloat<Element>) {
    return cutlass::NumericArrayConverter<Element, T, N>{}(reinterpret_cast<cutlass::Array<T, N> const&>(values));
  } else {
    cutlass::Array<Element, N> array;
    reinterpret_cast<Fragment<Element, N>&>(array) = convert<Element>(values);
    return array;
  }
}

// The tile that a block is finishing. A padded grid also has tiles wholly outside the problem.
struct Site {
  int m, n;
  int row, column, batch;
  int thread;
  int tile_n, tiles_n;  // its place among the tiles across, which may differ in width
};

// Of a fragment, within its tile.
struct Corner {
  int row, column;
};

// In elements, along the batches, the rows and the columns.
using Strides = cute::tuple<int64_t, int64_t, int64_t>;
enum { kBatch, kRow, kColumn };

CUTLASS_DEVICE int64_t offset_of(Strides const& strides, int l, int i, int j) {
  return l * cute::get<kBatch>(strides) + i * cute::get<kRow>(strides) + j * cute::get<kColumn>(strides);
}

struct Nothing {};

// Base of the nodes. One is built for each tile; an input adds load(Corner), an output store(Corner, values).
template <class Map, class Arguments_, class Storage_ = Nothing> struct Node {
  using TileMap = Map;
  using Arguments = Arguments_;
  using Storage = Storage_;  // in shared memory
  static constexpr bool kLoadsFromGlobal = false;  // so it pays to call load() early
  static constexpr bool kIsStaged = false;         // whether TMA moves its matrix
  static constexpr bool kEndsWithStores = false;   // so that end() needs the accumulators' registers

  CUTLASS_DEVICE Node(Arguments const& arguments, Storage* storage, Site site)
      : arguments(arguments), storage(storage), site(site) {}
  // If the node has storage, a barrier follows begin().
  CUTLASS_DEVICE void begin() {}
  CUTLASS_DEVICE void end() {}

  Arguments const& arguments;
  Storage* storage;
  Site site;
};

}  // namespace cutlass_ops
