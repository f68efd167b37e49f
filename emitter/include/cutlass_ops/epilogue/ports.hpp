// The epilogue of our own kernels: a list of ports, and one scalar formula that joins them all.
//
// A port is a node with its place in shared memory. The inputs come first.
#pragma once
#include "cutlass_ops/epilogue/matrices.hpp"
#include "cutlass_ops/epilogue/reductions.hpp"

namespace cutlass_ops::ports {

// One fragment's turn. Only a gated kernel has a second set of sums.
template <class Map, class T> struct Subtile : Corner {
  int load_stage, store_stage;
  Fragment<T, Map::kRows * Map::kColumns> sums[2];
};

template <class Map, int kMember> struct Accumulator : Node<Map, Nothing> {
  using Node<Map, Nothing>::Node;
  template <class T> CUTLASS_DEVICE auto load(Subtile<Map, T> const& subtile) {
    return convert<ValueType<T>>(subtile.sums[kMember]);
  }
};

// With kCopies, each team of threads has storage of its own.
template <class Base, int kOffset, int kBytes, int kCopies> struct Port : Base {
  using Storage = typename Base::Storage;
  static constexpr bool kHasStorage = !cute::is_empty<Storage>::value;
  static_assert(!kHasStorage || (sizeof(Storage) <= kBytes && kOffset % alignof(Storage) == 0));

  CUTLASS_DEVICE Port(typename Base::Arguments const& arguments, Site site, int team)
      : Base(arguments, reinterpret_cast<Storage*>(shared_memory() + kOffset + team % kCopies * kBytes), site) {}
};

template <class Base, int kOffset = 0, int kBytes = 0, int kCopies = 1> struct Input : Port<Base, kOffset, kBytes, kCopies> {
  using Port<Base, kOffset, kBytes, kCopies>::Port;
  static constexpr bool kIsInput = true;

  template <class Turn> CUTLASS_DEVICE auto read(Turn const& subtile) { return this->load(subtile); }
  template <class Turn, class Values> CUTLASS_DEVICE void write(Turn const&, Values const&) {}
};

template <class Base, int kOffset = 0, int kBytes = 0> struct Output : Port<Base, kOffset, kBytes, 1> {
  using Port<Base, kOffset, kBytes, 1>::Port;
  using Values = Fragment<typename Base::Value, Base::TileMap::kRows * Base::TileMap::kColumns>;
  static constexpr bool kIsInput = false;

  template <class Turn> CUTLASS_DEVICE Values read(Turn const&) { return {}; }
  template <class Turn> CUTLASS_DEVICE void write(Turn const& subtile, Values const& values) { this->store(subtile, values); }
};

template <class Formula, class... Ports> struct Epilogue {
  CUTLASS_DEVICE static void begin_inputs(Ports&... ports) { ((Ports::kIsInput ? ports.begin() : void()), ...); }
  CUTLASS_DEVICE static void begin_outputs(Ports&... ports) { ((Ports::kIsInput ? void() : ports.begin()), ...); }
  CUTLASS_DEVICE static void end(Ports&... ports) { (ports.end(), ...); }

  template <class Map, class T> CUTLASS_DEVICE static void visit(Subtile<Map, T> const& subtile, Ports&... ports) {
    apply<Map::kRows * Map::kColumns>(subtile, ports..., ports.read(subtile)...);
  }

 private:
  template <int kCount, class Turn, class... Values>
  CUTLASS_DEVICE static void apply(Turn const& subtile, Ports&... ports, Values... values) {
    CUTLASS_PRAGMA_UNROLL
    for (int e = 0; e < kCount; ++e) Formula{}(values[e]...);
    (ports.write(subtile, values), ...);
  }
};

}  // namespace cutlass_ops::ports
