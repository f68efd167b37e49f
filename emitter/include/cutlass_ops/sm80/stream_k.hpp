// CUTLASS's 2.x stream-K kernel with our visitor. With a split factor it is also the serial split-K kernel.
#pragma once
#include "cutlass_ops/sm80/gemm.hpp"

#include "cutlass/gemm/kernel/gemm_universal_with_visitor_streamk.h"
#include "cutlass/gemm/threadblock/threadblock_swizzle_streamk.h"

namespace cutlass_ops::gemm_2x {

template <class StockKernel, class VisitorType>
using StreamKKernelOf =
    cutlass::gemm::kernel::GemmWithEpilogueVisitorStreamk<typename StockKernel::Mma, EpilogueOf<StockKernel, VisitorType>,
                                                          cutlass::gemm::threadblock::ThreadblockSwizzleStreamK>;

template <class KernelType> struct StreamKLauncherOf {
  struct Arguments : KernelType::Arguments {
    Region workspace;
  };
  using Params = typename KernelType::Params;
  static constexpr unsigned kThreads = KernelType::kThreadCount, kClusterM = 1, kClusterN = 1;
  static constexpr unsigned kSharedBytes = sizeof(typename KernelType::SharedStorage);
  static constexpr Facts kFacts = {
      CUTLASS_OPS_FACTS_MARKER, kSharedBytes, sizeof(Params),
      {CUTLASS_OPS_OFFSET(Params, params_A), CUTLASS_OPS_OFFSET(Params, params_B),
       CUTLASS_OPS_OFFSET(Params, block_mapping), CUTLASS_OPS_OFFSET(Params, barrier_workspace),
       CUTLASS_OPS_OFFSET(Params, output_op)}};

  CUTLASS_DEVICE static void run(Params const& params, char* shared) {
    KernelType::invoke(params, *reinterpret_cast<typename KernelType::SharedStorage*>(shared));
  }

#ifndef __CUDACC_RTC__
  static size_t split_blocks(Params const& params) {
    auto const& mapping = params.block_mapping;
    return mapping.sk_tiles == 0 ? 0 : size_t(mapping.sk_regions()) * mapping.sk_blocks_per_region();
  }
  static Region barriers(Params const& params) {
    return {static_cast<char*>(params.barrier_workspace), split_blocks(params) * sizeof(cutlass::Barrier::T)};
  }
  static bool accepts(Arguments const& arguments) {
    GemmCoord size = arguments.problem_size;
    if (size.m() <= 0 || size.n() <= 0 || size.k() <= 0 || arguments.avail_sms <= 0) return false;
    Region last = barriers(params(arguments));
    return last.data + last.bytes <= arguments.workspace.data + arguments.workspace.bytes;
  }
  // CUTLASS is told of one block for each SM, and `avail_sms` counts the blocks that fit on the GPU. With more
  // it would reorder blocks, so that some wait for later ones and may hang on a busy GPU, and it would finish
  // a tile in several blocks, which our reductions cannot follow.
  static Params params(Arguments const& arguments) {
    Params params(arguments, arguments.avail_sms, 1);
    params.partials_workspace = arguments.workspace.data;
    params.barrier_workspace =
        arguments.workspace.data + split_blocks(params) * kThreads * sizeof(typename KernelType::AccumulatorTile);
    return params;
  }
  static dim3 grid(Params const& params) { return params.get_grid_dims(); }
#endif
};

}  // namespace cutlass_ops::gemm_2x
