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
  static Params params(Arguments const& arguments) { return KernelType::to_underlying_arguments(arguments, nullptr); }
  static dim3 grid(Params const& params) { return KernelType::get_grid_shape(params); }
#endif
};

}  // namespace cutlass_ops::gemm_3x
