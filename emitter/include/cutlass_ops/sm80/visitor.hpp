// Our visitor and its nodes, fitted to the callbacks of CUTLASS's 2.x epilogue.
#pragma once
#include "cutlass_ops/epilogue/visitor.hpp"

// The visitor header is not self-contained: the universal GEMM must come first.
#include "cutlass/gemm/kernel/default_gemm_universal.h"

#include "cutlass/epilogue/threadblock/fusion/visitor_2x.hpp"

namespace cutlass_ops::gemm_2x {

using cutlass::gemm::GemmCoord;

using NoCallbacks = cutlass::epilogue::threadblock::detail::EmptyCallbacks;

struct Accumulator : PlainOp<Nothing, Nothing> {
  using PlainOp::PlainOp;
  struct Callbacks : NoCallbacks {
    template <class Values> CUTLASS_DEVICE Values visit(Values const& accumulators, int, int) { return accumulators; }
  };
  template <class Shape> CUTLASS_DEVICE Callbacks get_callbacks(GemmCoord, int, Shape) { return {}; }
};

template <class NodeType> struct NodeCallbacks : NoCallbacks {
  CUTLASS_DEVICE NodeCallbacks(NodeType const& node) : node(node) {}
  CUTLASS_DEVICE void begin_epilogue() { node.begin(); }
  CUTLASS_DEVICE void end_epilogue() { node.end(); }
  NodeType node;
};

template <class Map, class NodeType, class Callbacks>
struct NodeOp : PlainOp<typename NodeType::Arguments, typename NodeType::Storage> {
  using PlainOp<typename NodeType::Arguments, typename NodeType::Storage>::PlainOp;
  template <class Shape> CUTLASS_DEVICE Callbacks get_callbacks(GemmCoord tile, int thread, Shape shape) {
    Site site = site_of<Map>(cute::get<0>(shape), cute::get<1>(shape), tile.m(), tile.n(), tile.k(), thread);
    return Callbacks(NodeType(*this->params, this->storage, site));
  }
};

template <class Map, class NodeType> struct InputCallbacks : NodeCallbacks<NodeType> {
  using NodeCallbacks<NodeType>::NodeCallbacks;
  // nvcc empties device functions for the host compiler, which then takes their `auto` for void.
  using Loaded = decltype(cute::declval<NodeType>().load(Corner{}));
  using Values = cute::conditional_t<cute::is_void_v<Loaded>, Nothing, Loaded>;
  Values early[Map::kFragments];

  CUTLASS_DEVICE Values load(int step, int fragment) {
    return this->node.load(Map::corner(this->node.site.thread, step, fragment));
  }
  // A step begins by exchanging accumulators through shared memory, which hides these loads.
  CUTLASS_DEVICE void begin_step(int step) {
    if constexpr (NodeType::kLoadsFromGlobal) {
      CUTLASS_PRAGMA_UNROLL
      for (int fragment = 0; fragment < Map::kFragments; ++fragment) early[fragment] = load(step, fragment);
    }
  }
  template <class Accumulators> CUTLASS_DEVICE Values visit(Accumulators const&, int step, int fragment) {
    return NodeType::kLoadsFromGlobal ? early[fragment] : load(step, fragment);
  }
};

template <class Map, class NodeType> struct OutputCallbacks : NodeCallbacks<NodeType> {
  using NodeCallbacks<NodeType>::NodeCallbacks;
  template <class Accumulators, class Values>
  CUTLASS_DEVICE Nothing visit(Accumulators const&, int step, int fragment, Values const& values) {
    this->node.store(Map::corner(this->node.site.thread, step, fragment), values);
    return {};
  }
};

template <class NodeType, class Map = typename NodeType::TileMap>
using Input = NodeOp<Map, NodeType, InputCallbacks<Map, NodeType>>;

template <class NodeType, class Map = typename NodeType::TileMap>
struct Output : NodeOp<Map, NodeType, OutputCallbacks<Map, NodeType>> {
  using NodeOp<Map, NodeType, OutputCallbacks<Map, NodeType>>::NodeOp;
  using Value = typename NodeType::Value;
  template <class Values> CUTLASS_DEVICE static Values const& prepare(Values const& values) { return values; }
};

template <class Formula, class InputList, class OutputList> struct Visitor;

template <class Formula, class... In, class... Out>
struct Visitor<Formula, Inputs<In...>, Outputs<Out...>>
    : cutlass::epilogue::threadblock::detail::VisitorImpl2x<In..., Out...> {
  using Base = cutlass::epilogue::threadblock::detail::VisitorImpl2x<In..., Out...>;
  using Base::Base;

  template <class Children> struct Callbacks : Children {
    CUTLASS_DEVICE void begin_epilogue() {
      __syncthreads();  // The nodes' storage lies over the mainloop's, which a slower warp may still read.
      Children::begin_epilogue();
    }
    template <class Accumulators>
    CUTLASS_DEVICE void visit(int step, int, int, int fragment, Accumulators const& accumulators) {
      Evaluator<Formula, Inputs<In...>, Outputs<Out...>>::visit(this->callbacks_tuple, accumulators, step, fragment);
    }
  };

  template <class Shape> CUTLASS_DEVICE auto get_callbacks(GemmCoord tile, int thread, Shape shape) {
    auto children = Base::get_callbacks(tile, thread, shape);
    return Callbacks<decltype(children)>{children};
  }
};

}  // namespace cutlass_ops::gemm_2x
