// Our visitor and its nodes, fitted to the callbacks of CUTLASS's SM90 TMA epilogue.
#pragma once
#include "cutlass_ops/epilogue/visitor.hpp"
#include "cutlass_ops/epilogue/wgmma_map.hpp"
#ifdef __CUDACC_RTC__
#include "cutlass_ops/stock/nvrtc_prelude.hpp"
#endif

#include "cute/tensor.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"

#include "cutlass/epilogue/collective/collective_builder.hpp"

namespace cutlass_ops::stock {

namespace fusion = cutlass::epilogue::fusion;

using NoCallbacks = fusion::detail::EmptyConsumerStoreCallbacks;

// An op that asks nothing of the producer warp.
template <class Arguments = Nothing, class Storage = Nothing> struct ConsumerOp : PlainOp<Arguments, Storage> {
  using PlainOp<Arguments, Storage>::PlainOp;
  CUTLASS_DEVICE bool is_producer_load_needed() const { return false; }
  CUTLASS_DEVICE bool is_C_load_needed() const { return false; }
  template <class Context> CUTLASS_DEVICE auto get_producer_load_callbacks(Context const&) {
    return fusion::detail::EmptyProducerLoadCallbacks{};
  }
};

template <class NodeType> struct Input : ConsumerOp<typename NodeType::Arguments, typename NodeType::Storage> {
  using ConsumerOp<typename NodeType::Arguments, typename NodeType::Storage>::ConsumerOp;
  using TileMap = typename NodeType::TileMap;

  struct Callbacks : NoCallbacks {
    CUTLASS_DEVICE Callbacks(NodeType const& node) : node(node) {}
    CUTLASS_DEVICE void begin() { node.begin(); }
    CUTLASS_DEVICE bool begin_sync_needed() const { return !cute::is_empty<typename NodeType::Storage>::value; }
    CUTLASS_DEVICE void end() { node.end(); }

    template <class Accumulators> CUTLASS_DEVICE auto visit(Accumulators const&, int, int m, int n) {
      return node.load(TileMap::corner(node.site.thread, m, n));
    }
    template <class Accumulators, class Values>
    CUTLASS_DEVICE Nothing visit(Accumulators const&, int, int m, int n, Values const& values) {
      node.store(TileMap::corner(node.site.thread, m, n), values);
      return {};
    }
    NodeType node;
  };

  template <bool, class Context> CUTLASS_DEVICE Callbacks get_consumer_store_callbacks(Context const& context) {
    auto const& shape = context.problem_shape_mnkl;
    auto const& tile = context.tile_coord_mnkl;
    Site site = site_of<TileMap>(cute::get<0>(shape), cute::get<1>(shape), cute::get<0>(tile), cute::get<1>(tile),
                                 cute::get<3>(tile), context.thread_idx);
    return Callbacks(NodeType(*this->params, this->storage, site));
  }
};

template <class NodeType> struct Output : Input<NodeType> {
  using Input<NodeType>::Input;
  using Value = typename NodeType::Value;
  template <class Values> CUTLASS_DEVICE static Values const& prepare(Values const& values) { return values; }
};

using Accumulator = fusion::Sm90AccFetch;

struct FromCArguments {
  bool is_read;
};

// C, through the collective's own TMA load. It is left unread, and is zeros, when beta is 0.
struct FromC : ConsumerOp<FromCArguments> {
  using ConsumerOp::ConsumerOp;
  CUTLASS_DEVICE bool is_producer_load_needed() const { return params->is_read; }
  CUTLASS_DEVICE bool is_C_load_needed() const { return params->is_read; }

  template <class Registers> struct Callbacks : NoCallbacks {
    CUTLASS_DEVICE Callbacks(Registers const& registers) : registers(registers) {}
    template <class T, int N, bool kSized>
    CUTLASS_DEVICE auto visit(cutlass::Array<T, N, kSized> const&, int, int, int) {
      return cute::recast<cutlass::Array<typename Registers::value_type, N>>(registers)(0);
    }
    Registers const& registers;
  };

  template <bool, class Context> CUTLASS_DEVICE auto get_consumer_store_callbacks(Context const& context) {
    cute::clear(context.tCrC);
    return Callbacks<cute::remove_cvref_t<decltype(context.tCrC)>>(context.tCrC);
  }
};

// D, through the collective's own TMA store. It must be the last output.
template <class Element> struct IntoD : ConsumerOp<> {
  using ConsumerOp::ConsumerOp;
  using Value = ValueType<Element>;
  template <class Values> CUTLASS_DEVICE static auto prepare(Values const& values) { return narrow<Element>(values); }

  struct Callbacks : NoCallbacks {
    template <class Accumulators, class Values>
    CUTLASS_DEVICE Values visit(Accumulators const&, int, int, int, Values const& values) { return values; }
  };
  template <bool, class Context> CUTLASS_DEVICE Callbacks get_consumer_store_callbacks(Context const&) { return {}; }
};

// ElementC and ElementD are void where the collective's slot is not used.
template <class Formula, class ElementC, class ElementD, class InputList, class OutputList> struct Visitor;

template <class Formula, class ElementC, class ElementD, class... In, class... Out>
struct Visitor<Formula, ElementC, ElementD, Inputs<In...>, Outputs<Out...>> : fusion::Sm90VisitorImpl<In..., Out...> {
  using Base = fusion::Sm90VisitorImpl<In..., Out...>;
  using Base::Base;
  // Without a D, the collective still sizes its buffer from this type.
  using ElementAux = cute::conditional_t<cute::is_void_v<ElementD>, cutlass::half_t, ElementD>;

  template <class Children> struct Callbacks : Children {
    template <class T, int N, bool kSized>
    CUTLASS_DEVICE cutlass::Array<ElementAux, N> visit(cutlass::Array<T, N, kSized> const& accumulators, int v, int m, int n) {
      auto last = Evaluator<Formula, Inputs<In...>, Outputs<Out...>>::visit(this->callbacks_tuple, accumulators, v, m, n);
      if constexpr (cute::is_void_v<ElementD>) return {};
      else return last;
    }
  };

  template <bool kReferenceSource, class Context> CUTLASS_DEVICE auto get_consumer_store_callbacks(Context const& context) {
    auto children = Base::template get_consumer_store_callbacks<kReferenceSource>(context);
    return Callbacks<decltype(children)>{children};
  }
};

}  // namespace cutlass_ops::stock

// The collective may hold C in registers of ElementCompute, and would otherwise take the accumulator's
// type for that: an f32 C would be cut to the int32 of an int8 product.
namespace cutlass::epilogue::fusion {
template <class Formula, class ElementC, class ElementD, class InputList, class OutputList>
struct FusionCallbacksTraits<cutlass_ops::stock::Visitor<Formula, ElementC, ElementD, InputList, OutputList>>
    : FusionCallbacksTraits<void> {
  using ElementCompute = cute::conditional_t<cute::is_void_v<ElementC>, float, ElementC>;
};
}  // namespace cutlass::epilogue::fusion
