// The cooperative SM90 kernel under CUTLASS's stream-K scheduler, which also does serial split-K.
#pragma once
#include "cutlass_ops/gemm_3x.hpp"

namespace cutlass_ops::gemm_3x {
struct StreamKScheduler : cutlass::gemm::StreamKScheduler {};
}

// The stock is_last_tile does not compile. The kernel asks it only to let its successor be launched, and that
// one waits for us anyway, so any tile will do.
template <class Tile, class Cluster, uint32_t kStages>
struct cutlass::gemm::kernel::detail::TileSchedulerSelector<cutlass_ops::gemm_3x::StreamKScheduler, cutlass::arch::Sm90,
                                                            Tile, Cluster, kStages> {
  struct Scheduler : PersistentTileSchedulerSm90StreamK<Tile, Cluster> {
    using PersistentTileSchedulerSm90StreamK<Tile, Cluster>::PersistentTileSchedulerSm90StreamK;
    template <class Work> CUTLASS_DEVICE bool is_last_tile(Work const&) const { return true; }
  };
};

namespace cutlass_ops::gemm_3x {

#ifdef __CUDACC__
// Zeros the barriers. A memset would keep the GEMM from starting while its predecessor still runs.
#ifdef __CUDACC_RTC__
extern "C"
#else
static  // An export may have several such kernels.
#endif
__global__ void cutlass_ops_clear(Region barriers) {
  wait_for_predecessor();
  for (size_t i = threadIdx.x; i < barriers.bytes / sizeof(int); i += blockDim.x) reinterpret_cast<int*>(barriers.data)[i] = 0;
}
#endif

template <class KernelType> struct StreamKLauncherOf : LauncherOf<KernelType> {
  using Params = typename KernelType::Params;
  struct Arguments : KernelType::Arguments {
    Region workspace;
  };

#ifndef __CUDACC_RTC__
  using Schedule = typename KernelType::TileSchedulerParams;
  using Tile = typename KernelType::TileShape;

  // The scheduler finds them behind the partial sums.
  static Region barriers(Schedule const& schedule) {
    size_t tiles = schedule.divmod_splits_.divisor > 1 ? schedule.units_per_problem_ : schedule.sk_tiles_;
    size_t sums = Schedule::get_reduction_workspace_size(tiles, cutlass::gemm::to_gemm_coord(Tile{}),
                                                         8 * sizeof(typename KernelType::ElementAccumulator));
    return {static_cast<char*>(schedule.reduction_workspace_) + sums, tiles * KernelType::NumFixupBarriers * sizeof(int)};
  }
  static Region barriers(Params const& params) { return barriers(params.scheduler); }

  static bool accepts(Arguments const& arguments) {
    if (!KernelType::can_implement(arguments) || cute::get<2>(arguments.problem_shape) <= 0) return false;
    Region last = barriers(KernelType::TileScheduler::to_underlying_arguments(
        arguments.problem_shape, Tile{}, typename KernelType::ClusterShape{}, arguments.hw_info, arguments.scheduler,
        arguments.workspace.data));
    return last.data + last.bytes <= arguments.workspace.data + arguments.workspace.bytes;
  }
  static Params params(Arguments const& arguments) {
    return LauncherOf<KernelType>::params(arguments, arguments.workspace.data);
  }
#endif
};

}  // namespace cutlass_ops::gemm_3x
