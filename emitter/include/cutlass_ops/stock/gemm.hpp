// CUTLASS's own SM90 GemmUniversal, from its collective builders. Only the visitor in its epilogue is ours.
#pragma once
#include "cutlass_ops/stock/visitor.hpp"

#include "cutlass/gemm/kernel/gemm_universal.hpp"

namespace cutlass_ops::stock {

// The builder for mainloops that load A through registers reads the count from `bytes`.
template <int kStages> struct StageCount : cutlass::gemm::collective::StageCount<kStages> {
  static constexpr int bytes = kStages;
};

template <class Kernel> struct LauncherOf {
  using Arguments = typename Kernel::Arguments;
  using Params = typename Kernel::Params;
  static constexpr unsigned kThreads = Kernel::MaxThreadsPerBlock, kSharedBytes = Kernel::SharedStorageSize;
  static constexpr unsigned kClusterM = cute::size<0>(typename Kernel::ClusterShape{});
  static constexpr unsigned kClusterN = cute::size<1>(typename Kernel::ClusterShape{});
  static constexpr Facts kFacts = {
      CUTLASS_OPS_FACTS_MARKER, kSharedBytes, sizeof(Params),
      {CUTLASS_OPS_OFFSET(Params, mainloop), CUTLASS_OPS_OFFSET(Params, epilogue),
       CUTLASS_OPS_OFFSET(Params, epilogue.tma_load_c), CUTLASS_OPS_OFFSET(Params, epilogue.tma_store_d),
       CUTLASS_OPS_OFFSET(Params, hw_info), CUTLASS_OPS_OFFSET(Params, scheduler)}};
  static_assert(kSharedBytes <= 232448, "the kernel needs more shared memory than sm_90a has");

  CUTLASS_DEVICE static void run(Params const& params, char* shared) { Kernel{}(params, shared); }

#ifndef __CUDACC_RTC__
  static bool accepts(Arguments const& arguments) { return Kernel::can_implement(arguments); }
  static Params params(Arguments const& arguments) { return Kernel::to_underlying_arguments(arguments, nullptr); }
  static dim3 grid(Params const& params) { return Kernel::get_grid_shape(params); }
#endif
};

// For CUTLASS's stream-K scheduler, which also does serial split-K.
template <class Kernel> struct StreamKLauncherOf : LauncherOf<Kernel> {
  using Params = typename Kernel::Params;
  struct Arguments : Kernel::Arguments {
    Region workspace;
  };

#ifndef __CUDACC_RTC__
  using Schedule = typename Kernel::TileSchedulerParams;
  using Tile = typename Kernel::TileShape;

  // The scheduler finds them behind the partial sums.
  static Region barriers(Schedule const& schedule) {
    size_t tiles = schedule.divmod_splits_.divisor > 1 ? schedule.units_per_problem_ : schedule.sk_tiles_;
    size_t sums = Schedule::get_reduction_workspace_size(tiles, cutlass::gemm::to_gemm_coord(Tile{}),
                                                         8 * sizeof(typename Kernel::ElementAccumulator));
    return {static_cast<char*>(schedule.reduction_workspace_) + sums, tiles * Kernel::NumFixupBarriers * sizeof(int)};
  }
  static Region barriers(Params const& params) { return barriers(params.scheduler); }

  static bool accepts(Arguments const& arguments) {
    if (!Kernel::can_implement(arguments) || cute::get<2>(arguments.problem_shape) <= 0) return false;
    Region last = barriers(Kernel::TileScheduler::to_underlying_arguments(
        arguments.problem_shape, Tile{}, typename Kernel::ClusterShape{}, arguments.hw_info, arguments.scheduler,
        arguments.workspace.data));
    return last.data + last.bytes <= arguments.workspace.data + arguments.workspace.bytes;
  }
  static Params params(Arguments const& arguments) { return Kernel::to_underlying_arguments(arguments, arguments.workspace.data); }
#endif
};

}  // namespace cutlass_ops::stock
