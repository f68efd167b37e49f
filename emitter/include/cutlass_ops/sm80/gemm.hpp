// A CUTLASS 2.x GEMM whose epilogue is our visitor.
#pragma once
#include "cutlass_ops/sm80/visitor.hpp"

#include "cutlass/epilogue/threadblock/epilogue_with_visitor_callbacks.h"
#include "cutlass/gemm/kernel/gemm_universal_with_visitor.h"

namespace cutlass_ops::gemm_2x {

using cutlass::gemm::GemmShape;

// CUTLASS's swizzle of up to 8 tiles, widened where grid.y would otherwise pass its limit of 65535.
struct Swizzle : cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8> {
  CUTLASS_HOST_DEVICE static int get_log_tile(GemmCoord tiles) {
    int log_tile = GemmIdentityThreadblockSwizzle::get_log_tile(tiles);
    while (tiles.n() >> log_tile >= 65535) ++log_tile;
    return log_tile;
  }
  CUTLASS_HOST_DEVICE static dim3 get_grid_shape(GemmCoord tiles) {
    int width = 1 << get_log_tile(tiles);
    return dim3(tiles.m() * width, (tiles.n() + width - 1) / width, tiles.k());
  }
};

// The stock kernel that lends its mainloop and its way of moving accumulators between threads.
template <class ElementA, class LayoutA, int kAlignmentA, class ElementB, class LayoutB, int kAlignmentB,
          class Accumulator, class OperatorClass, class Arch, class Operator, class Tile, class Warp,
          class Instruction, int kStages, int kVector>
using Stock = typename cutlass::gemm::kernel::DefaultGemmUniversal<
    ElementA, LayoutA, cutlass::ComplexTransform::kNone, kAlignmentA, ElementB, LayoutB,
    cutlass::ComplexTransform::kNone, kAlignmentB, Accumulator, cutlass::layout::RowMajor, Accumulator,
    OperatorClass, Arch, Tile, Warp, Instruction,
    cutlass::epilogue::thread::LinearCombination<Accumulator, kVector, Accumulator, Accumulator>, Swizzle, kStages,
    Operator>::GemmKernel;

// Read from the epilogue's own thread map, so it holds for SIMT as for tensor cores. CUTLASS's stock
// visitor nodes assume the latter.
template <class StockKernel> struct MapOf {
  using Threads = typename StockKernel::Epilogue::OutputTileIterator::ThreadMap;
  using Shape = typename Threads::Shape;
  using Count = typename Threads::Count;
  using Iterations = typename Threads::Iterations;
  using Delta = typename Threads::Delta;

  static constexpr int kTileM = StockKernel::Mma::Shape::kM, kTileN = StockKernel::Mma::Shape::kN;
  static constexpr int kThreads = Threads::kThreads;
  static constexpr int kRows = 1, kColumns = Threads::kElementsPerAccess, kRun = kColumns;
  static constexpr int kRowLanes = Threads::Detail::kAccessWidth;
  static constexpr bool kWarpsOwnRows = false;
  static constexpr int kFragments = Iterations::kCount;  // in one step

  static_assert(Count::kCluster == 1 && kRowLanes * Threads::Detail::kAccessRows == 32);
  static_assert(Count::kRow * Count::kGroup * kFragments * kColumns * kThreads == kTileM * kTileN,
                "the thread map must cover the tile exactly once");

  CUTLASS_DEVICE static constexpr int row(int) { return 0; }
  CUTLASS_DEVICE static constexpr int column(int j) { return j; }
  CUTLASS_DEVICE static constexpr int slot(int, int j) { return j; }
  CUTLASS_DEVICE static void sync() { __syncthreads(); }

  CUTLASS_DEVICE static Corner corner(int thread, int step, int fragment) {
    auto first = Threads::initial_offset(thread);
    int line = fragment / Iterations::kColumn, group = line / Iterations::kRow;
    int by_step = (step % Count::kRow + step / Count::kRow * Shape::kGroup * Count::kRow) * Shape::kRow;
    int by_fragment = line % Iterations::kRow * Delta::kRow + group % Iterations::kGroup * Delta::kGroup +
                      group / Iterations::kGroup * Delta::kCluster;
    return {first.row() + by_step + by_fragment, first.column() + fragment % Iterations::kColumn * Delta::kColumn};
  }
};

// The steps are a loop and not unrolled, which keeps a long formula quick to compile.
template <class StockKernel, class VisitorType>
using EpilogueOf =
    cutlass::epilogue::threadblock::EpilogueWithVisitorCallbacks<typename StockKernel::Epilogue, VisitorType, 1, false>;

template <class StockKernel, class VisitorType>
using KernelOf = cutlass::gemm::kernel::GemmWithEpilogueVisitor<typename StockKernel::Mma,
                                                                EpilogueOf<StockKernel, VisitorType>, Swizzle>;

template <class KernelType> struct LauncherOf {
  using Arguments = typename KernelType::Arguments;
  using Params = typename KernelType::Params;
  static constexpr unsigned kThreads = KernelType::kThreadCount, kClusterM = 1, kClusterN = 1;
  static constexpr unsigned kSharedBytes = sizeof(typename KernelType::SharedStorage);
  static constexpr Facts kFacts = {
      CUTLASS_OPS_FACTS_MARKER, kSharedBytes, sizeof(Params),
      {CUTLASS_OPS_OFFSET(Params, params_A), CUTLASS_OPS_OFFSET(Params, params_B),
       CUTLASS_OPS_OFFSET(Params, output_op), CUTLASS_OPS_OFFSET(Params, ptr_A)}};

  CUTLASS_DEVICE static void run(Params const& params, char* shared) {
    KernelType::invoke(params, *reinterpret_cast<typename KernelType::SharedStorage*>(shared));
  }

#ifndef __CUDACC_RTC__
  // can_implement would also hold N to the epilogue's vector width, which our nodes do not need.
  static bool accepts(Arguments const& arguments) {
    GemmCoord size = arguments.problem_size;
    return size.m() > 0 && size.n() > 0 && size.k() > 0 && arguments.batch_count <= 65535;
  }
  static Params params(Arguments const& arguments) { return Params(arguments, 0, 0); }
  static dim3 grid(Params const& params) { return params.get_grid_dims(); }
#endif
};

}  // namespace cutlass_ops::gemm_2x
