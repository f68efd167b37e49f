// The epilogue of our own kernels: a list of operands, and one scalar formula that joins them all.
//
// An operand is a node with its place in shared memory. The inputs come first.
#pragma once
#include "cutlass_ops/epilogue/matrices.hpp"
#include "cutlass_ops/epilogue/quantizing.hpp"
#include "cutlass_ops/epilogue/reductions.hpp"

namespace cutlass_ops::fused {

// One fragment's turn. The further sets of sums are a gated pair's second branch, or shifted columns.
template <class Map, class T> struct Subtile : Corner {
  int load_stage, store_stage;
  Fragment<T, Map::kRows * Map::kColumns> sums[4];
};

template <class Map, int kBranch> struct Accumulator : Node<Map, Nothing> {
  using Node<Map, Nothing>::Node;
  template <class T> CUTLASS_DEVICE auto load(Subtile<Map, T> const& subtile) {
    return convert<ValueType<T>>(subtile.sums[kBranch]);
  }
};

// With kCopies, each team of threads has storage of its own.
template <class Base, int kOffset, int kBytes, int kCopies> struct Placed : Base {
  using Storage = typename Base::Storage;
  static constexpr bool kHasStorage = !cute::is_empty<Storage>::value;
  static_assert(!kHasStorage || (sizeof(Storage) <= kBytes && kOffset % alignof(Storage) == 0));

  CUTLASS_DEVICE Placed(typename Base::Arguments const& arguments, Site site, int team)
      : Base(arguments, reinterpret_cast<Storage*>(shared_memory() + kOffset + team % kCopies * kBytes), site) {}
};

template <class Base, int kOffset = 0, int kBytes = 0, int kCopies = 1> struct Input : Placed<Base, kOffset, kBytes, kCopies> {
  using Placed<Base, kOffset, kBytes, kCopies>::Placed;
  static constexpr bool kIsInput = true;

  template <class Turn> CUTLASS_DEVICE auto read(Turn const& subtile) { return this->load(subtile); }
  template <class Turn, class Values> CUTLASS_DEVICE void write(Turn const&, Values const&) {}
};

template <class Base, int kOffset = 0, int kBytes = 0> struct Output : Placed<Base, kOffset, kBytes, 1> {
  using Placed<Base, kOffset, kBytes, 1>::Placed;
  using Values = Fragment<typename Base::Value, Base::TileMap::kRows * Base::TileMap::kColumns>;
  static constexpr bool kIsInput = false;

  template <class Turn> CUTLASS_DEVICE Values read(Turn const&) { return {}; }
  template <class Turn> CUTLASS_DEVICE void write(Turn const& subtile, Values const& values) { this->store(subtile, values); }
};

template <class Formula, class... Operands> struct Epilogue {
  CUTLASS_DEVICE static void begin_inputs(Operands&... operands) { ((Operands::kIsInput ? operands.begin() : void()), ...); }
  CUTLASS_DEVICE static void begin_outputs(Operands&... operands) { ((Operands::kIsInput ? void() : operands.begin()), ...); }
  CUTLASS_DEVICE static void end(Operands&... operands) { (operands.end(), ...); }

  template <class Map, class T> CUTLASS_DEVICE static void visit(Subtile<Map, T> const& subtile, Operands&... operands) {
    apply<Map::kRows * Map::kColumns>(subtile, operands..., operands.read(subtile)...);
  }

 private:
  template <int kCount, class Turn, class... Values>
  CUTLASS_DEVICE static void apply(Turn const& subtile, Operands&... operands, Values... values) {
    CUTLASS_PRAGMA_UNROLL
    for (int e = 0; e < kCount; ++e) Formula{}(values[e]...);
    (operands.write(subtile, values), ...);
  }
};

}  // namespace cutlass_ops::fused
