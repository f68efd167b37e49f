// A warp-specialised, persistent CUTLASS 3.x GEMM for sm_90a whose epilogue is our visitor.
#pragma once
#include "cutlass_ops/visitor_3x.hpp"

#include "cutlass/gemm/kernel/gemm_universal.hpp"

namespace cutlass_ops::gemm_3x {

// The epilogue's subtile and pipeline depths, which TMA nodes must share with the collective.
template <class TileMap, int kTileK, class ElementC, class ElementD>
using StagesOf = builder::EpilogueDescriptor<
    cute::Shape<cute::Int<TileMap::kTileM>, cute::Int<TileMap::kTileN>, cute::Int<kTileK>>, typename TileMap::Subtile,
    ElementC, cute::conditional_t<cute::is_void_v<ElementD>, cutlass::half_t, ElementD>,
    cute::conditional_t<TileMap::kThreads == 256, cutlass::epilogue::TmaWarpSpecializedCooperative,
                        cutlass::epilogue::TmaWarpSpecialized>>;

template <class Stages, class ElementC, class LayoutC, class ElementD, class LayoutD, class VisitorType>
using EpilogueOf = typename builder::Sm90TmaBuilderImpl<
    typename Stages::TileShape, typename Stages::EpilogueTile, float, float, ElementC, LayoutC, 16, ElementD, LayoutD,
    16, VisitorType,
    // Without a D there is no buffer for C to share.
    cute::conditional_t<cute::is_void_v<ElementD>,
                        cutlass::epilogue::Sm90TmaWarpSpecialized<Stages::StagesC, Stages::StagesD,
                                                                  Stages::DispatchPolicy::FragmentSize, false, false>,
                        typename Stages::DispatchPolicy>>::CollectiveOp;

// The builder for mainloops that load A through registers reads the count from `bytes`.
template <int kStages> struct StageCount : cutlass::gemm::collective::StageCount<kStages> {
  static constexpr int bytes = kStages;
};

template <class ElementA, class LayoutA, class ElementB, class LayoutB, class Accumulator, class Tile, class Cluster,
          int kStages, class Schedule>
using MainloopOf = typename cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, ElementA, LayoutA, 16 / sizeof(ElementA), ElementB, LayoutB,
    16 / sizeof(ElementB), Accumulator, Tile, Cluster, StageCount<kStages>, Schedule>::CollectiveOp;

template <class KernelType> struct LauncherOf {
  using Arguments = typename KernelType::Arguments;
  using Params = typename KernelType::Params;
  static constexpr unsigned kThreads = KernelType::MaxThreadsPerBlock, kSharedBytes = KernelType::SharedStorageSize;
  static constexpr unsigned kClusterM = cute::size<0>(typename KernelType::ClusterShape{});
  static constexpr unsigned kClusterN = cute::size<1>(typename KernelType::ClusterShape{});
  static constexpr bool kWaitsForPredecessor = true;
  static constexpr Facts kFacts = {
      CUTLASS_OPS_FACTS_MARKER, kSharedBytes, sizeof(Params),
      {CUTLASS_OPS_OFFSET(Params, mainloop), CUTLASS_OPS_OFFSET(Params, epilogue),
       CUTLASS_OPS_OFFSET(Params, epilogue.tma_load_c), CUTLASS_OPS_OFFSET(Params, epilogue.tma_store_d),
       CUTLASS_OPS_OFFSET(Params, hw_info), CUTLASS_OPS_OFFSET(Params, scheduler)}};
  static_assert(kSharedBytes <= 232448, "the kernel needs more shared memory than sm_90a has");

  CUTLASS_DEVICE static void run(Params const& params, char* shared) { KernelType{}(params, shared); }

#ifndef __CUDACC_RTC__
  static bool accepts(Arguments const& arguments) { return KernelType::can_implement(arguments); }

  // An operand's rows, if it has fewer than a tile and each block loads them in one box. Otherwise 0.
  template <class Stride, class Extent> static int few_rows(Extent extent, int tile, unsigned sharing_blocks) {
    constexpr bool kIsKMajor = cute::is_constant<1, decltype(cute::get<1>(Stride{}))>::value;
    return kIsKMajor && cute::is_integral<Extent>::value && sharing_blocks == 1 && cute::size(extent) < tile
               ? cute::size(extent) : 0;
  }

  // TMA fills rows that are out of bounds far more slowly than it loads real ones, so it is asked only for
  // those that exist. The others keep whatever shared memory held, and their results are never used.
  static Params params(Arguments const& arguments, void* workspace = nullptr) {
    using Mainloop = typename KernelType::CollectiveMainloop;
    typename KernelType::TileShape tile;
    int tile_m = cute::size<0>(tile), tile_n = cute::size<1>(tile);
    int m = few_rows<typename Mainloop::StrideA>(cute::get<0>(arguments.problem_shape), tile_m, kClusterN);
    int n = few_rows<typename Mainloop::StrideB>(cute::get<1>(arguments.problem_shape), tile_n, kClusterM);
    shorten_next_boxes(m, n);  // The descriptors of A and B are the first to be encoded.
    Params params = KernelType::to_underlying_arguments(arguments, workspace);
    size_t unread = (m ? tile_m - m : 0) * sizeof(typename Mainloop::ElementA) +
                    (n ? tile_n - n : 0) * sizeof(typename Mainloop::ElementB);
    params.mainloop.tma_transaction_bytes -= unread * cute::size<2>(tile);
    return params;
  }
  static dim3 grid(Params const& params) { return KernelType::get_grid_shape(params); }
#endif
};

}  // namespace cutlass_ops::gemm_3x
