// Gated activations on SM90: the mainloop computes a tile twice as wide as the epilogue's, and each
// element that the visitor sees is a pair of accumulators.
#pragma once
#include "cutlass_ops/gemm_3x.hpp"

namespace cutlass_ops::gemm_3x {

template <int kMember> struct Paired : ConsumerOp<> {
  using ConsumerOp::ConsumerOp;
  struct Callbacks : NoCallbacks {
    template <class T, int N> CUTLASS_DEVICE auto visit(cutlass::Array<Pair<T>, N> const& pairs, int, int, int) {
      return member_of<kMember>(pairs);
    }
  };
  template <bool, class Context> CUTLASS_DEVICE Callbacks get_consumer_store_callbacks(Context const&) { return {}; }
};

// N is the shape (n, 2), so TMA brings matching columns of both halves into one tile, and they land
// in the same thread. Any distance between the two works, which covers K-major interleaved weights.
struct Halves {
  template <class N> CUTLASS_HOST_DEVICE static int width(N const& n) { return cute::size(n) / 2; }

  template <class Wide, class Folded> CUTLASS_DEVICE static void fold(Wide const& wide, Folded& folded, int m) {
    constexpr int kValues = decltype(cute::size<0>(folded))::value;
    CUTLASS_PRAGMA_UNROLL
    for (int v = 0; v < kValues; ++v) folded(v, m, 0) = {{wide(v, m, 0), wide(v + kValues, m, 0)}};
  }
};

using HalvesKMajor = cute::Stride<cute::Stride<int64_t, int64_t>, cute::_1, int64_t>;
using HalvesNMajor = cute::Stride<cute::Stride<cute::_1, int64_t>, int64_t, int64_t>;

// The scheduler pads the grid to whole clusters. A tile index past the end of a two-level N would wrap
// round to the first tiles, and repeat their epilogue, so the coordinates get room to spare.
// The TMA descriptor keeps the true extent, and reads zeros there.
template <class Base> struct WithSpareTiles : Base {
  static constexpr int kSpareColumns = 4 * 128;  // the widest cluster and half tile

  template <class Shape> CUTLASS_DEVICE auto load_init(Shape shape, typename Base::Params const& params) const {
    cute::get<1, 0>(shape) += kSpareColumns;
    return Base::load_init(shape, params);
  }
};

// Adjacent columns are in one thread already, but lane t of a quad then has pairs t and t + 4 of every
// eight, where the epilogue expects 2t and 2t + 1. Two shuffles put that right.
struct Interleaved {
  CUTLASS_HOST_DEVICE static int width(int n) { return n / 2; }

  template <class Wide, class Folded> CUTLASS_DEVICE static void fold(Wide const& wide, Folded& folded, int m) {
    int lane = threadIdx.x % 4, partner = lane % 2 * 2 + lane / 2;
    CUTLASS_PRAGMA_UNROLL
    for (int v = 0; v < decltype(cute::size<0>(folded))::value; v += 2) {
      CUTLASS_PRAGMA_UNROLL
      for (int member = 0; member < 2; ++member) {
        using T = cute::remove_cvref_t<decltype(folded(0).members[0])>;
        int source = v / 4 * 8 + v % 4 + member;
        T low = wide(source, m, 0), high = wide(source + 4, m, 0);
        T first = __shfl_sync(~0u, lane % 2 ? high : low, partner, 4);
        T second = __shfl_sync(~0u, lane % 2 ? low : high, partner ^ 1, 4);
        folded(v, m, 0).members[member] = lane < 2 ? first : second;
        folded(v + 1, m, 0).members[member] = lane < 2 ? second : first;
      }
    }
  }
};

// Presents a stock epilogue for the narrow tile to a kernel that works on the wide one.
template <class Base, class TileMap, class Pairing> struct Gated : Base {
  using Base::Base;
  using Tile = typename Base::CtaTileMNK;
  using BaseArguments = typename Base::Arguments;
  // Only its accumulator layout is used, and that does not depend on the types.
  using Mma = decltype(cute::make_tiled_mma(
      cute::GMMA::ss_op_selector<cutlass::half_t, cutlass::half_t, float, Tile>(),
      cute::Layout<cute::Shape<cute::Int<TileMap::kThreads / 128>, cute::_1, cute::_1>>{}));

  template <class Shape> CUTLASS_HOST_DEVICE static auto narrowed(Shape const& shape) {
    using cute::get;
    return cute::make_shape(get<0>(shape), Pairing::width(get<1>(shape)), get<2>(shape), get<3>(shape));
  }
  template <class Coord> CUTLASS_HOST_DEVICE static auto flattened(Coord const& tile) {
    using cute::get;
    return cute::make_coord(get<0>(tile), get<0>(cute::flatten_to_tuple(get<1>(tile))), cute::_, get<3>(tile));
  }

  template <class Shape> static auto to_underlying_arguments(Shape const& shape, BaseArguments const& a, void* workspace) {
    return Base::to_underlying_arguments(narrowed(shape), a, workspace);
  }
  template <class Shape> static size_t get_workspace_size(Shape const& shape, BaseArguments const& a) {
    return Base::get_workspace_size(narrowed(shape), a);
  }
  template <class Shape, class... Rest> static auto initialize_workspace(Shape const& shape, Rest... rest) {
    return Base::initialize_workspace(narrowed(shape), rest...);
  }
  template <class Shape> static bool can_implement(Shape const& shape, BaseArguments const& a) {
    return Base::can_implement(narrowed(shape), a);
  }
  template <class Wide> CUTLASS_HOST_DEVICE static constexpr int get_load_pipe_increment(Wide) {
    return Base::get_load_pipe_increment(Tile{});
  }
  template <class Wide> CUTLASS_HOST_DEVICE static constexpr int get_store_pipe_increment(Wide) {
    return Base::get_store_pipe_increment(Tile{});
  }

  template <class Pipe, class State, class Shape, class Wide, class Coord, class WideMma, class... Rest>
  CUTLASS_DEVICE auto load(Pipe pipe, State state, Shape shape, Wide, Coord tile, WideMma, Rest&&... rest) {
    return Base::load(pipe, state, narrowed(shape), Tile{}, flattened(tile), Mma{}, rest...);
  }

  template <class Loads, class LoadState, class Stores, class StoreState, class Shape, class Wide, class Coord,
            class Accumulators, class WideMma, class... Rest>
  CUTLASS_DEVICE auto store(Loads loads, LoadState load_state, Stores stores, StoreState store_state, Shape shape, Wide,
                            Coord tile, Accumulators const& accumulators, WideMma, Rest&&... rest) {
    using T = cute::conditional_t<cute::is_std_integral<typename Accumulators::value_type>::value, int, float>;
    auto folded = cute::make_tensor<Pair<T>>(cute::partition_shape_C(Mma{}, cute::take<0, 2>(Tile{})));
    static_assert(decltype(cute::size<2>(accumulators) + cute::size<2>(folded))::value == 2,
                  "folding needs each tile to be one instruction wide");
    CUTLASS_PRAGMA_UNROLL
    for (int m = 0; m < cute::size<1>(folded); ++m) Pairing::fold(accumulators, folded, m);
    return Base::store(loads, load_state, stores, store_state, narrowed(shape), Tile{}, flattened(tile), folded, Mma{},
                       rest...);
  }
};

}  // namespace cutlass_ops::gemm_3x
