// The root of the visitor that CUTLASS's own kernels get, apart from what differs between their generations.
// Its ops are the inputs and then the outputs, and one scalar formula joins them all.
#pragma once
#include "cutlass_ops/epilogue/matrices.hpp"
#include "cutlass_ops/epilogue/reductions.hpp"

#include "cute/numeric/integer_sequence.hpp"

namespace cutlass_ops {

// For tiles that all have the Map's size.
template <class Map> CUTLASS_DEVICE Site site_of(int m, int n, int tile_m, int tile_n, int batch, int thread) {
  return {m, n, tile_m * Map::kTileM, tile_n * Map::kTileN, batch, thread, tile_n, (n + Map::kTileN - 1) / Map::kTileN};
}

template <class... Ops> struct Inputs {};
template <class... Ops> struct Outputs {};

// The host side of an op whose Params are its Arguments.
template <class Arguments_, class Storage> struct PlainOp {
  using Arguments = Arguments_;
  using Params = Arguments_;
  using SharedStorage = Storage;

  template <class Shape> static constexpr Params to_underlying_arguments(Shape const&, Arguments const& a, void*) {
    return a;
  }
  template <class Shape> static bool can_implement(Shape const&, Arguments const&) { return true; }
  template <class Shape> static size_t get_workspace_size(Shape const&, Arguments const&) { return 0; }
  template <class... Any> static cutlass::Status initialize_workspace(Any const&...) {
    return cutlass::Status::kSuccess;
  }

  CUTLASS_HOST_DEVICE PlainOp() {}
  CUTLASS_HOST_DEVICE PlainOp(Params const& params, Storage const& storage)
      : params(&params), storage(const_cast<Storage*>(&storage)) {}

  Params const* params;
  Storage* storage;
};

template <class Formula, class InputList, class OutputList> struct Evaluator;

template <class Formula, class... In, class... Out> struct Evaluator<Formula, Inputs<In...>, Outputs<Out...>> {
  // `where` is the generation's way to name a fragment. Returns what the last output's visit returns.
  template <class Callbacks, class Accumulator, int N, bool kSized, class... Where>
  CUTLASS_DEVICE static auto visit(Callbacks& callbacks, cutlass::Array<Accumulator, N, kSized> const& accumulators,
                                   Where... where) {
    return run<N>(cute::make_int_sequence<sizeof...(In)>{}, cute::make_int_sequence<sizeof...(Out)>{}, callbacks,
                  accumulators, where...);
  }

 private:
  template <int N, int... I, int... O, class Callbacks, class Accumulators, class... Where>
  CUTLASS_DEVICE static auto run(cute::int_sequence<I...>, cute::int_sequence<O...>, Callbacks& callbacks,
                                 Accumulators const& accumulators, Where... where) {
    auto inputs = cute::make_tuple(widen(cute::get<I>(callbacks).visit(accumulators, where...))...);
    cute::tuple<Fragment<typename Out::Value, N>...> outputs;
    CUTLASS_PRAGMA_UNROLL
    for (int e = 0; e < N; ++e) Formula{}(cute::get<I>(inputs)[e]..., cute::get<O>(outputs)[e]...);
    return (cute::get<sizeof...(In) + O>(callbacks).visit(accumulators, where..., Out::prepare(cute::get<O>(outputs))),
            ...);
  }
};

}  // namespace cutlass_ops
