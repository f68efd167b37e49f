// The split-K reduction: sums partial products in order, and hands the sums to our visitor.
//
// The parameters and the sum are those of CUTLASS's ReduceSplitK. Its own loop cannot serve, because it tells
// its functor no coordinates, always writes one aligned matrix, and lets threads leave before a barrier.
#pragma once
#include "cutlass_ops/visitor_2x.hpp"

#include "cutlass/reduction/kernel/reduce_split_k.h"
#include "cutlass/reduction/thread/reduction_operators.h"

namespace cutlass_ops::reduce {

using gemm_2x::Accumulator;
using gemm_2x::Input;
using gemm_2x::Output;
using gemm_2x::Visitor;

// A warp takes a row, and a thread one fragment.
struct TileMap {
  static constexpr int kTileM = 8, kTileN = 128, kThreads = 32 * kTileM;
  static constexpr int kRows = 1, kColumns = 4, kRun = kColumns, kRowLanes = 32, kFragments = 1;

  CUTLASS_DEVICE static constexpr int row(int) { return 0; }
  CUTLASS_DEVICE static constexpr int column(int j) { return j; }
  CUTLASS_DEVICE static constexpr int slot(int, int j) { return j; }
  CUTLASS_DEVICE static void sync() { __syncthreads(); }
  CUTLASS_DEVICE static Corner corner(int thread, int, int) { return {thread / 32, thread % 32 * kColumns}; }
};

template <int kMember> struct Paired : PlainOp<Nothing, Nothing> {
  using PlainOp::PlainOp;
  struct Callbacks : gemm_2x::NoCallbacks {
    template <class T, int N, bool kSized>
    CUTLASS_DEVICE auto visit(cutlass::Array<Pair<T>, N, kSized> const& pairs, int, int) {
      return member_of<kMember>(pairs);
    }
  };
  template <class Shape> CUTLASS_DEVICE Callbacks get_callbacks(gemm_2x::GemmCoord, int, Shape) { return {}; }
};

template <class Element, class VisitorType, bool kIsGated, bool kStartsEarly> struct LauncherOf {
  using Value = ValueType<Element>;
  static constexpr int kCount = TileMap::kColumns;
  using Sums = cutlass::Array<Value, kCount>;
  template <class Addend> using Add = cutlass::reduction::thread::ReduceAdd<Value, Addend, kCount>;

  struct OutputOp {
    using ElementOutput = Element;
    using Params = typename VisitorType::Arguments;
    static constexpr int kCount = TileMap::kColumns;
  };
  using Stock = cutlass::reduction::kernel::ReduceSplitK<cutlass::MatrixShape<TileMap::kTileM, TileMap::kTileN>,
                                                         OutputOp, Add<Element>, 8>;

  // Stock::Params ends in an empty member, in whose padding a derived class would start.
  struct Arguments {
    typename Stock::Params split_k;
    int64_t batch_stride, column_stride;
    int64_t pair_distance;  // from one member of a gated pair to the other
    int batches;
  };
  struct Params {
    Arguments arguments;
    typename VisitorType::Params visitor;
  };
  static constexpr unsigned kThreads = TileMap::kThreads, kClusterM = 1, kClusterN = 1;
  static constexpr unsigned kSharedBytes = sizeof(typename VisitorType::SharedStorage);
  static constexpr bool kWaitsForPredecessor = kStartsEarly;
  static constexpr Facts kFacts = {CUTLASS_OPS_FACTS_MARKER, kSharedBytes, sizeof(Params),
                                   {CUTLASS_OPS_OFFSET(Params, arguments.batches), CUTLASS_OPS_OFFSET(Params, visitor)}};

  CUTLASS_HOST_DEVICE static unsigned tiles_across(Arguments const& arguments) {
    return (arguments.split_k.problem_size.column() + TileMap::kTileN - 1) / TileMap::kTileN;
  }

  CUTLASS_DEVICE static Sums sum(Arguments const& arguments, int64_t offset, Site site) {
    auto const& split_k = arguments.split_k;
    Corner corner = TileMap::corner(site.thread, 0, 0);
    Strided<Element const> part{split_k.workspace.data() + offset,
                                {arguments.batch_stride, split_k.workspace.stride(0), arguments.column_stride}};
    Sums sums;
    sums.clear();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int first = 0; first < split_k.partitions; first += Stock::kPartitionsPerStage) {
      Fragment<Value, kCount> loaded[Stock::kPartitionsPerStage];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Stock::kPartitionsPerStage; ++i) {
        if (first + i < split_k.partitions) loaded[i] = MatrixLoad<TileMap, Element>(part, nullptr, site).load(corner);
        part.data += int64_t(split_k.partition_stride) / int64_t(sizeof(Element));
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Stock::kPartitionsPerStage; ++i) {
        if (first + i < split_k.partitions) sums = Add<Value>{}(sums, narrow<Value>(loaded[i]));
      }
    }
    return sums;
  }

  CUTLASS_DEVICE static void run(Params const& params, char* shared) {
    Arguments const& arguments = params.arguments;
    int m = arguments.split_k.problem_size.row(), n = arguments.split_k.problem_size.column();
    gemm_2x::GemmCoord tile(blockIdx.x / tiles_across(arguments), blockIdx.x % tiles_across(arguments), blockIdx.y);
    Site site{m, n, tile.m() * TileMap::kTileM, tile.n() * TileMap::kTileN, tile.k(), int(threadIdx.x)};
    VisitorType visitor(params.visitor, *reinterpret_cast<typename VisitorType::SharedStorage*>(shared));
    auto callbacks = visitor.get_callbacks(tile, site.thread, cute::make_shape(m, n, arguments.batches));

    wait_for_predecessor();
    callbacks.begin_epilogue();
    callbacks.begin_step(0);
    Sums sums = sum(arguments, 0, site);
    __syncthreads();  // for what the nodes have put in shared memory
    if constexpr (kIsGated) {
      Sums seconds = sum(arguments, arguments.pair_distance, site);
      cutlass::Array<Pair<Value>, kCount> pairs;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kCount; ++i) pairs[i] = {{sums[i], seconds[i]}};
      callbacks.visit(0, 0, 0, 0, pairs);
    } else {
      callbacks.visit(0, 0, 0, 0, sums);
    }
    callbacks.end_epilogue();
  }

#ifndef __CUDACC_RTC__
  static bool accepts(Arguments const& arguments) { return arguments.batches <= 65535; }
  static Params params(Arguments const& arguments) {
    return {arguments, VisitorType::to_underlying_arguments(arguments.split_k.problem_size, arguments.split_k.output, nullptr)};
  }
  static dim3 grid(Params const& params) {
    unsigned down = (params.arguments.split_k.problem_size.row() + TileMap::kTileM - 1) / TileMap::kTileM;
    return dim3(down * tiles_across(params.arguments), params.arguments.batches);
  }
#endif
};

}  // namespace cutlass_ops::reduce
