// CUTLASS's 2.x grouped GEMM with our visitor. Its arguments, its way of dealing out tiles and its mainloop are the
// stock ones; the loop that joins them is ours, because the stock one can only call an elementwise functor.
#pragma once
#include "cutlass_ops/sm80/gemm.hpp"
#include "cutlass_ops/epilogue/groups.hpp"

#include "cutlass/gemm/kernel/gemm_grouped.h"

namespace cutlass_ops::gemm_2x {

template <class StockKernel, class VisitorType>
using GroupedKernelOf = cutlass::gemm::kernel::GemmGrouped<typename StockKernel::Mma, EpilogueOf<StockKernel, VisitorType>,
                                                           Swizzle, cutlass::gemm::kernel::GroupScheduleMode::kDeviceOnly>;

template <class KernelType> struct GroupedLauncherOf {
  using Mma = typename KernelType::Mma;
  using Epilogue = typename KernelType::Epilogue;
  using Arguments = typename KernelType::Arguments;
  struct Params {
    typename KernelType::Params groups;
    typename Epilogue::Params visitor;
  };
  static constexpr unsigned kThreads = KernelType::kThreadCount, kClusterM = 1, kClusterN = 1;
  static constexpr unsigned kSharedBytes = sizeof(typename KernelType::SharedStorage);
  static constexpr Facts kFacts = {CUTLASS_OPS_FACTS_MARKER, kSharedBytes, sizeof(Params),
                                   {CUTLASS_OPS_OFFSET(Params, groups.ptr_A), CUTLASS_OPS_OFFSET(Params, visitor)}};

  CUTLASS_DEVICE static void run(Params const& params, char* shared) {
    auto const& groups = params.groups;
    auto& storage = *reinterpret_cast<typename KernelType::SharedStorage*>(shared);
    int thread = threadIdx.x, warp = cutlass::canonical_warp_idx_sync(), lane = thread % 32;
    typename KernelType::ProblemVisitor tiles(groups.problem_visitor, storage.problem_visitor, blockIdx.x);
    for (; tiles.next_tile(); tiles.advance(gridDim.x)) {
      GemmCoord size = tiles.problem_size();
      int group = tiles.problem_index(), across = tiles.grid_shape(size).n();
      GemmCoord tile(tiles.threadblock_idx() / across, tiles.threadblock_idx() % across, group);

      typename Mma::FragmentC accumulators;
      accumulators.clear();
      __syncthreads();  // The last tile's epilogue may still be using shared memory.
      if (size.k() > 0) {
        typename Mma::IteratorA a(typename KernelType::LayoutA(groups.lda[group]), groups.ptr_A[group], size.mk(), thread,
                                  {tile.m() * Mma::Shape::kM, 0});
        typename Mma::IteratorB b(typename KernelType::LayoutB(groups.ldb[group]), groups.ptr_B[group], size.kn(), thread,
                                  {0, tile.n() * Mma::Shape::kN});
        Mma(storage.kernel.main_loop, thread, warp, lane)(cutlass::ceil_div(size.k(), Mma::Shape::kK), accumulators, a, b,
                                                          accumulators);
      }
      Epilogue(params.visitor, storage.kernel.epilogue, thread, warp, lane)(
          accumulators, tile, cute::make_shape(size.m(), size.n(), 1), thread);
    }
  }

#ifndef __CUDACC_RTC__
  static bool accepts(Arguments const& arguments) { return arguments.problem_count > 0; }
  static Params params(Arguments const& arguments) {
    return {arguments, Epilogue::FusionCallbacks::to_underlying_arguments(GemmCoord(), arguments.output_op, nullptr)};
  }
  static dim3 grid(Params const& params) { return dim3(params.groups.threadblock_count); }
#endif
};

}  // namespace cutlass_ops::gemm_2x
