// The collective epilogue. It has the stock one's arguments, pipelines and callbacks, but compiles several times
// faster, and needs one barrier for each subtile where that needs two.
#pragma once
#include "cutlass_ops/staging_3x.hpp"

namespace cutlass_ops::gemm_3x {

// Source and Target are the types of C and of D, or void.
template <class TileMap, int kTileK, class Source, class LayoutC, class Target, class LayoutD, class VisitorType>
struct EpilogueOf : Subtiles<TileMap> {
  using Base = Subtiles<TileMap>;
  using CtaTileMNK = cute::Shape<cute::Int<TileMap::kTileM>, cute::Int<TileMap::kTileN>, cute::Int<kTileK>>;
  using ElementC = Source;
  using ElementD = Target;
  static constexpr bool kHasC = !cute::is_void_v<Source>, kHasD = !cute::is_void_v<Target>;
  using C = Staging<TileMap, cute::conditional_t<kHasC, Source, float>, cute::conditional_t<kHasC, LayoutC, LayoutD>>;
  using D = Staging<TileMap, typename VisitorType::ElementAux, LayoutD>;
  using StrideC = typename C::Stride;
  using StrideD = typename D::Stride;

  using LoadPipeline = cutlass::PipelineTransactionAsync<Base::kLoadStages>;
  using LoadPipelineState = cutlass::PipelineState<Base::kLoadStages>;
  using StorePipeline = cutlass::PipelineTmaStore<Base::kStoreStages>;
  using StorePipelineState = cutlass::PipelineState<Base::kStoreStages>;
  using States = cute::tuple<LoadPipelineState, StorePipelineState>;
  using PipelineStorage = typename LoadPipeline::SharedStorage;
  static constexpr bool RequiresTransactionBytes = false;
  static constexpr int kBytesC = kHasC * Base::kLoadStages * C::kBytes, kBytesD = kHasD * Base::kStoreStages * D::kBytes;

  struct TensorStorage {
    alignas(1024) char slots[cute::max(kBytesC + kBytesD, 1)];
    typename VisitorType::SharedStorage thread;

    CUTLASS_DEVICE char* c(int stage) { return slots + stage * C::kBytes; }
    CUTLASS_DEVICE char* d(int stage) { return slots + kBytesC + stage * D::kBytes; }
  };
  struct Arguments {
    typename VisitorType::Arguments thread;
    void const* ptr_C;
    StrideC dC;
    void const* ptr_D;
    StrideD dD;
  };
  struct Params {
    cute::TmaDescriptor c, d;
    typename VisitorType::Params thread;
    Columns columns;  // if it is elastic
  };

#ifndef __CUDACC_RTC__
  template <class Shape> static Params to_underlying_arguments(Shape const& shape, Arguments const& arguments, void*) {
    Params params{{}, {}, VisitorType::to_underlying_arguments(shape, arguments.thread, nullptr)};
    if (kHasC && arguments.ptr_C != nullptr) C::encode(params.c, arguments.ptr_C, shape, arguments.dC);
    if (kHasD) D::encode(params.d, arguments.ptr_D, shape, arguments.dD);
    return params;
  }
#endif
  template <class Shape> static bool can_implement(Shape const&, Arguments const&) { return true; }
  template <class Shape> static size_t get_workspace_size(Shape const&, Arguments const&) { return 0; }
  template <class... Any> static cutlass::Status initialize_workspace(Any const&...) { return cutlass::Status::kSuccess; }
  template <class Tile> CUTLASS_HOST_DEVICE static constexpr int get_load_pipe_increment(Tile) { return Base::kDown * Base::kAcross; }
  template <class Tile> CUTLASS_HOST_DEVICE static constexpr int get_store_pipe_increment(Tile) { return Base::kDown * Base::kAcross; }

  Params const& params;
  VisitorType visitor;

  CUTLASS_DEVICE EpilogueOf(Params const& params, TensorStorage& shared) : params(params), visitor(params.thread, shared.thread) {}

  CUTLASS_DEVICE static void prefetch_tma_descriptors(Params const& params) {
    if constexpr (kHasC) cute::prefetch_tma_descriptor(&params.c);
    if constexpr (kHasD) cute::prefetch_tma_descriptor(&params.d);
  }
  CUTLASS_DEVICE bool is_producer_load_needed() const { return visitor.is_producer_load_needed(); }

  // A tile's shape and coordinate, as the callbacks get them.
  template <class Coord> CUTLASS_DEVICE auto shape_of(Coord tile) const {
    if constexpr (TileMap::kGranule != 0) return cute::make_shape(0, params.columns.width_of(cute::get<1>(tile)));
    else return CtaTileMNK{};
  }
  template <class Coord> CUTLASS_DEVICE Coord place_of(Coord tile) const {
    if constexpr (TileMap::kGranule != 0) cute::get<1>(tile) = params.columns.start_of(cute::get<1>(tile));
    return tile;
  }

  // The producer warp's part.
  template <class Shape, class Tile, class Coord, class Mma>
  CUTLASS_DEVICE LoadPipelineState load(LoadPipeline pipeline, LoadPipelineState state, Shape shape, Tile, Coord tile, Mma,
                                        int thread, TensorStorage& shared, int = -1) {
    fusion::detail::ProducerLoadArgs context(shape, shape_of(tile), place_of(tile), 0, 0, thread);
    auto callbacks = visitor.get_producer_load_callbacks(context);
    bool is_elected = cute::elect_one_sync();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int subtile = 0; subtile < Base::kDown * Base::kAcross; ++subtile, ++state) {
      int m = subtile % Base::kDown, n = subtile / Base::kDown;
      uint64_t* barrier = pipeline.producer_get_barrier(state);
      pipeline.producer_acquire(state);
      callbacks.step(barrier, m, n, state.index(), is_elected);
      if (kHasC && is_elected && visitor.is_C_load_needed()) {
        C::template transfer<false>(&params.c, shared.c(state.index()), Base::place(context), m, n, barrier);
      }
      pipeline.producer_commit(state);
    }
    return state;
  }
  CUTLASS_DEVICE void load_tail(LoadPipeline pipeline, LoadPipelineState state) {
    if (cute::elect_one_sync()) pipeline.producer_tail(state);
  }

  // One subtile's share of the accumulators, which are stored as (one instruction's, instructions down, across).
  template <class Accumulators> CUTLASS_DEVICE static auto fragment(Accumulators const& accumulators, int m, int n) {
    constexpr int kValues = decltype(cute::size<0>(accumulators))::value;
    cutlass::Array<typename Accumulators::value_type, Base::kFragment> values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Base::kFragment; ++i) {
      int index = n * Base::kFragment + i;
      values[i] = accumulators.data()[index % kValues + kValues * (m + Base::kDown * (index / kValues))];
    }
    return values;
  }

  template <class Shape, class Tile, class Coord, class Accumulators, class Mma>
  CUTLASS_DEVICE States store(LoadPipeline pipeline, LoadPipelineState loads, StorePipeline, StorePipelineState stores,
                              Shape shape, Tile, Coord tile, Accumulators const& accumulators, Mma, int thread,
                              TensorStorage& shared, int = -1) {
    auto source = cute::make_tensor<typename C::Values::Element>(cute::Int<Base::kFragment>{});
    int width = cute::get<1>(shape_of(tile));
    // To the nodes, the product ends where a narrowed tile does.
    if constexpr (TileMap::kGranule != 0) cute::get<1>(shape) = min(params.columns.count, cute::get<1>(place_of(tile)) + width);
    fusion::detail::ConsumerStoreArgs context(shape, shape_of(tile), place_of(tile), 0, 0, 0, 0, 0, 0, 0, source, thread);
    auto callbacks = visitor.template get_consumer_store_callbacks<true>(context);
    bool const has_loads = is_producer_load_needed(), reads_c = kHasC && visitor.is_C_load_needed();
    callbacks.begin();
    if constexpr (Base::kStoreStages == 1) cute::tma_store_wait<0>();
    if (Base::kStoreStages == 1 || callbacks.begin_sync_needed()) TileMap::sync();

    CUTLASS_PRAGMA_UNROLL
    for (int subtile = 0; subtile < Base::kDown * Base::kAcross; ++subtile, ++loads) {
      int m = subtile % Base::kDown, n = subtile / Base::kDown;
      if (has_loads) {
        pipeline.consumer_wait(loads);
        if (reads_c) C::template move<false>(shared.c(loads.index()), *reinterpret_cast<typename C::Values*>(source.data()), thread);
        callbacks.previsit(m, n, loads.index(), true);
        cutlass::arch::fence_view_async_shared();
        pipeline.consumer_release(loads);
      }
      if (n * Base::kWidth >= width) continue;  // The loads' pipeline still turns, as the kernel counts on whole tiles.
      auto values = callbacks.visit(fragment(accumulators, m, n), 0, m, n);
      if constexpr (kHasD) D::template move<true>(shared.d(stores.index()), values, thread);
      callbacks.postreduce(m, n, stores.index(), true);
      cutlass::arch::fence_view_async_shared();
      cute::tma_store_wait<0>();  // The barrier then also says that the other stage is free.
      TileMap::sync();
      if (thread == 0) {
        if constexpr (kHasD) D::template transfer<true>(&params.d, shared.d(stores.index()), Base::place(context), m, n);
        callbacks.tma_store(m, n, stores.index(), true);
        cute::tma_store_arrive();
      }
      __syncwarp();
      ++stores;
    }
    callbacks.end();
    return {loads, stores};
  }

  CUTLASS_DEVICE States store_tail(LoadPipeline, LoadPipelineState loads, StorePipeline, StorePipelineState stores) {
    cute::tma_store_wait<0>();
    return {loads, stores};
  }
};

}  // namespace cutlass_ops::gemm_3x
