// CUTLASS's 2.x implicit GEMM with our visitor. The arguments, the iterators and the mainloop are the stock ones.
// The kernel that joins them is ours: the stock one calls only an elementwise functor, passes serial split-K's sums
// through D, and has groups only in fprop.
#pragma once
#include "cutlass_ops/sm80/gemm.hpp"
#include "cutlass_ops/epilogue/pixels.hpp"

#include "cutlass/barrier.h"
#include "cutlass/block_striped.h"
#include "cutlass/conv/kernel/implicit_gemm_convolution.h"
#include "cutlass/conv/threadblock/conv2d_dgrad_filter_tile_access_iterator_analytic.h"
#include "cutlass/conv/threadblock/conv2d_dgrad_filter_tile_access_iterator_optimized.h"
#include "cutlass/conv/threadblock/conv2d_dgrad_output_gradient_tile_access_iterator_analytic.h"
#include "cutlass/conv/threadblock/conv2d_dgrad_output_gradient_tile_access_iterator_optimized.h"
#include "cutlass/conv/threadblock/conv2d_fprop_activation_tile_access_iterator_analytic.h"
#include "cutlass/conv/threadblock/conv2d_fprop_activation_tile_access_iterator_few_channels.h"
#include "cutlass/conv/threadblock/conv2d_fprop_activation_tile_access_iterator_optimized.h"
#include "cutlass/conv/threadblock/conv2d_fprop_filter_tile_access_iterator_analytic.h"
#include "cutlass/conv/threadblock/conv2d_fprop_filter_tile_access_iterator_few_channels.h"
#include "cutlass/conv/threadblock/conv2d_fprop_filter_tile_access_iterator_optimized.h"
#include "cutlass/conv/threadblock/conv2d_tile_iterator.h"
#include "cutlass/conv/threadblock/conv2d_wgrad_activation_tile_access_iterator_analytic.h"
#include "cutlass/conv/threadblock/conv2d_wgrad_activation_tile_access_iterator_optimized.h"
#include "cutlass/conv/threadblock/conv2d_wgrad_output_gradient_tile_access_iterator_analytic.h"
#include "cutlass/conv/threadblock/conv2d_wgrad_output_gradient_tile_access_iterator_optimized.h"
#include "cutlass/conv/threadblock/implicit_gemm_multistage.h"
#include "cutlass/conv/threadblock/implicit_gemm_pipelined.h"

namespace cutlass_ops::gemm_2x {

namespace conv = cutlass::conv;
namespace blocks = cutlass::conv::threadblock;
using conv::IteratorAlgorithm;
using conv::Operator;
using NHWC = cutlass::layout::TensorNHWC;

// Past the filter's last tap the stock iterator goes on reading the image, where a NaN would survive the
// filter's zeros.
template <class Base> struct WithinFilter : Base {
  int index, vector = 0, end, step;

  CUTLASS_DEVICE WithinFilter(typename Base::Params const& params, conv::Conv2dProblemSize const& size,
                              typename Base::Element const* data, int thread, cutlass::MatrixCoord offset)
      : Base(params, size, data, thread, offset),
        index(offset.column() + Base::ThreadMap::initial_offset(thread).contiguous()),
        end(size.R * size.S * size.C),
        step(Base::Shape::kColumn * size.split_k_slices) {}

  CUTLASS_DEVICE void set_iteration_index(int iteration) {
    Base::set_iteration_index(iteration);
    vector = iteration % Base::kAccessesPerVector;
  }
  CUTLASS_DEVICE WithinFilter& operator++() {
    Base::operator++();
    vector = (vector + 1) % Base::kAccessesPerVector;
    return *this;
  }
  CUTLASS_DEVICE void advance() {
    Base::advance();
    index += step;
  }
  CUTLASS_DEVICE bool valid() const { return index + vector * Base::AccessType::kElements < end && Base::valid(); }
};

// The stock GEMM of the same layouts lends its thread maps, its shared-memory iterators and its warps.
template <class StockKernel, Operator kOperator, IteratorAlgorithm kAlgorithm, int kVector> struct ImplicitOf {
  using Gemm = typename StockKernel::Mma;
  using Shape = typename Gemm::Shape;
  using Element = typename Gemm::IteratorA::Element;
  using TileA = cutlass::MatrixShape<Shape::kM, Shape::kK>;
  using TileB = cutlass::MatrixShape<Shape::kK, Shape::kN>;
  using MapA = typename Gemm::IteratorA::ThreadMap;
  using MapB = typename Gemm::IteratorB::ThreadMap;
  using Access = cutlass::AlignedArray<Element, kVector>;
  static constexpr auto kUnity = conv::StrideSupport::kUnity;

  template <class... Choices>
  using Pick = typename cute::tuple_element<kAlgorithm == IteratorAlgorithm::kFewChannels ? 6
                                                : 2 * int(kOperator) + (kAlgorithm == IteratorAlgorithm::kOptimized),
                                            cute::type_list<Choices...>>::type;
  using A = Pick<blocks::Conv2dFpropActivationTileAccessIteratorAnalytic<TileA, Element, NHWC, MapA, Access>,
                 blocks::Conv2dFpropActivationTileAccessIteratorOptimized<TileA, Element, NHWC, MapA, Access>,
                 blocks::Conv2dDgradOutputGradientTileAccessIteratorAnalytic<TileA, Element, MapA, kUnity, Access>,
                 blocks::Conv2dDgradOutputGradientTileAccessIteratorOptimized<TileA, Element, MapA, kUnity, Access>,
                 blocks::Conv2dWgradOutputGradientTileAccessIteratorAnalytic<TileA, Element, MapA, Access>,
                 blocks::Conv2dWgradOutputGradientTileAccessIteratorOptimized<TileA, Element, MapA, Access>,
                 WithinFilter<blocks::Conv2dFpropActivationTileAccessIteratorFewChannels<TileA, Element, NHWC, MapA, Access>>>;
  using B = Pick<blocks::Conv2dFpropFilterTileAccessIteratorAnalytic<TileB, Element, NHWC, MapB, Access>,
                 blocks::Conv2dFpropFilterTileAccessIteratorOptimized<TileB, Element, NHWC, MapB, Access>,
                 blocks::Conv2dDgradFilterTileAccessIteratorAnalytic<TileB, Element, MapB, kUnity, Access>,
                 blocks::Conv2dDgradFilterTileAccessIteratorOptimized<TileB, Element, MapB, kUnity, Access>,
                 blocks::Conv2dWgradActivationTileAccessIteratorAnalytic<TileB, Element, MapB, Access>,
                 blocks::Conv2dWgradActivationTileAccessIteratorOptimized<TileB, Element, MapB, Access>,
                 blocks::Conv2dFpropFilterTileAccessIteratorFewChannels<TileB, Element, NHWC, MapB, Access>>;

  template <int kStages, class = void> struct Staged {
    using Cache = cutlass::arch::CacheOperation;  // Only whole 16 bytes can bypass L1.
    using type = blocks::ImplicitGemmMultistage<Shape, A, typename Gemm::SmemIteratorA, Cache::Always, B,
                                                typename Gemm::SmemIteratorB,
                                                sizeof(Access) == 16 ? Cache::Global : Cache::Always,
                                                typename Gemm::Policy, kStages>;
  };
  template <class Unused> struct Staged<2, Unused> {
    using type = blocks::ImplicitGemmPipelined<Shape, blocks::TileIterator<A>, typename Gemm::SmemIteratorA,
                                               blocks::TileIterator<B>, typename Gemm::SmemIteratorB,
                                               typename Gemm::ElementC, cutlass::layout::RowMajor, typename Gemm::Policy>;
  };
  using Mma = typename Staged<Gemm::kStages>::type;
};

template <class StockKernel, class VisitorType, Operator kOperator, IteratorAlgorithm kAlgorithm, int kVector>
struct ConvLauncherOf {
  using Mma = typename ImplicitOf<StockKernel, kOperator, kAlgorithm, kVector>::Mma;
  using Shape = typename Mma::Shape;
  using Element = typename Mma::IteratorA::Element;
  using Sums = typename Mma::FragmentC;
  using Epilogue = EpilogueOf<StockKernel, VisitorType>;

  struct AsFunctor : Epilogue {
    struct OutputOp {
      using ElementOutput = typename Sums::Element;
      using ElementAccumulator = ElementOutput;
      using ElementCompute = ElementOutput;
      using Params = typename VisitorType::Arguments;
    };
  };
  using Stock = conv::kernel::ImplicitGemmConvolution<Mma, AsFunctor, Swizzle, kOperator>;

  // `conv` describes one group.
  struct Arguments {
    typename Stock::Arguments conv;
    int64_t group_stride_a, group_stride_b;
    int groups;
    Sums* sums;     // for serial split-K: a tile of them for each tile of the product
    int* barriers;  // and one of these, which starts and ends as 0
  };
  struct Params {
    Arguments arguments;
    typename Mma::IteratorA::Params a;
    typename Mma::IteratorB::Params b;
    typename VisitorType::Params visitor;
    int m, n, steps, tiles_across;
  };
  union Storage {
    typename Mma::SharedStorage mainloop;
    typename Epilogue::SharedStorage epilogue;
  };
  static constexpr unsigned kThreads = Stock::kThreadCount, kSharedBytes = sizeof(Storage), kClusterM = 1, kClusterN = 1;
  static constexpr Facts kFacts = {CUTLASS_OPS_FACTS_MARKER, kSharedBytes, sizeof(Params),
                                   {CUTLASS_OPS_OFFSET(Params, a), CUTLASS_OPS_OFFSET(Params, b),
                                    CUTLASS_OPS_OFFSET(Params, visitor), CUTLASS_OPS_OFFSET(Params, m)}};

  // Each slice adds its sums to those of the one before, which is an earlier block. Returns whether they are whole.
  CUTLASS_DEVICE static bool pass_on(Arguments const& arguments, Sums& sums) {
    using Striped = cutlass::BlockStriped<kThreads, Sums>;
    int tile = blockIdx.y * gridDim.x + blockIdx.x, slice = blockIdx.z, thread = threadIdx.x;
    Sums* kept = arguments.sums + int64_t(tile) * kThreads;
    bool is_last = slice + 1 == gridDim.z;
    if (slice > 0) {
      if (is_last) cutlass::Barrier::wait_eq_reset(arguments.barriers, thread, tile, slice);
      else cutlass::Barrier::wait_eq(arguments.barriers, thread, tile, slice);
      __threadfence();
      Sums earlier;
      Striped::load(earlier, kept, thread);
      sums = cutlass::plus<Sums>()(earlier, sums);
    }
    if (!is_last) {
      Striped::store(kept, sums, thread);
      cutlass::Barrier::arrive_inc(arguments.barriers, thread, tile);
    }
    return is_last;
  }

  // The grid is (tile, group, slice).
  CUTLASS_DEVICE static void run(Params const& params, char* shared) {
    Arguments const& arguments = params.arguments;
    auto const& size = arguments.conv.problem_size;
    auto& storage = *reinterpret_cast<Storage*>(shared);
    int thread = threadIdx.x, warp = cutlass::canonical_warp_idx_sync(), lane = thread % 32;
    GemmCoord tile(blockIdx.x / params.tiles_across, blockIdx.x % params.tiles_across, blockIdx.y);

    Sums sums;
    sums.clear();
    if (params.steps > 0) {
      int k = blockIdx.z * Shape::kK;
      typename Mma::IteratorA a(params.a, size, arguments.conv.ref_A.data() + tile.k() * arguments.group_stride_a, thread,
                                cutlass::MatrixCoord(tile.m() * Shape::kM, k));
      typename Mma::IteratorB b(params.b, size, arguments.conv.ref_B.data() + tile.k() * arguments.group_stride_b, thread,
                                cutlass::MatrixCoord(k, tile.n() * Shape::kN));
      Mma(storage.mainloop, thread, warp, lane)(params.steps, sums, a, b, sums);
    }
    if (arguments.conv.split_k_mode == conv::SplitKMode::kParallel) tile.k() += blockIdx.z * gridDim.y;
    else if (gridDim.z > 1 && !pass_on(arguments, sums)) return;
    Epilogue(params.visitor, storage.epilogue, thread, warp, lane)(sums, tile, cute::make_shape(params.m, params.n, 1), thread);
  }

#ifndef __CUDACC_RTC__
  static bool accepts(Arguments const& arguments) {
    return arguments.groups <= 65535 && arguments.conv.problem_size.split_k_slices <= 65535;
  }
  static Params params(Arguments const& arguments) {
    auto const& size = arguments.conv.problem_size;
    GemmCoord product = conv::implicit_gemm_problem_size(kOperator, size);
    // The slices take turns at the steps: over the channels for each tap, or else over all of K.
    bool by_tap = kOperator != Operator::kWgrad && kAlgorithm != IteratorAlgorithm::kFewChannels;
    int depth = !by_tap ? product.k() : kOperator == Operator::kFprop ? size.C : size.K;
    int steps = cutlass::ceil_div(cutlass::ceil_div(depth, Shape::kK), size.split_k_slices) * (by_tap ? size.R * size.S : 1);
    return {arguments,
            Mma::IteratorA::getParams(size, arguments.conv.ref_A.layout()),
            typename Mma::IteratorB::Params(size, arguments.conv.ref_B.layout()),
            VisitorType::to_underlying_arguments(product, arguments.conv.output_op, nullptr),
            product.m(), product.n(), steps, cutlass::ceil_div(product.n(), Shape::kN)};
  }
  static dim3 grid(Params const& params) {
    return dim3(cutlass::ceil_div(params.m, Shape::kM) * params.tiles_across, params.arguments.groups,
                params.arguments.conv.problem_size.split_k_slices);
  }
#endif
};

}  // namespace cutlass_ops::gemm_2x
