// A warp-specialised, persistent CUTLASS 3.x GEMM for sm_90a whose epilogue is our visitor.
#pragma once
#include "cutlass_ops/epilogue_3x.hpp"
#include "cutlass_ops/loading_3x.hpp"
#include "cutlass_ops/stripes_3x.hpp"

#include "cutlass/gemm/kernel/gemm_universal.hpp"

namespace cutlass_ops::gemm_3x {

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
       CUTLASS_OPS_OFFSET(Params, mainloop.tma_transaction_bytes), CUTLASS_OPS_OFFSET(Params, epilogue.thread),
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

  // The stock producer cannot leave out rows as loading_3x.hpp does, but its boxes can be shortened to a matrix's.
  static Params params(Arguments const& arguments, void* workspace = nullptr) {
    using Mainloop = typename KernelType::CollectiveMainloop;
    if constexpr (cute::is_base_of_v<OwnLoads, Mainloop>) {
      return KernelType::to_underlying_arguments(arguments, workspace);
    } else {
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
  }
  static dim3 grid(Params const& params) { return KernelType::get_grid_shape(params); }
#endif
};

}  // namespace cutlass_ops::gemm_3x
