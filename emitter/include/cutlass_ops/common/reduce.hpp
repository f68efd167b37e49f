// The split-K reduction: sums partial products in order, and hands the sums to an epilogue.
//
// The parameters and the sum are those of CUTLASS's ReduceSplitK. Its own loop cannot serve, because it tells
// its functor no coordinates, always writes one aligned matrix, and lets threads leave before a barrier.
#pragma once
#include "cutlass_ops/epilogue/operands.hpp"

#include "cutlass/reduction/kernel/reduce_split_k.h"
#include "cutlass/reduction/thread/reduction_operators.h"

namespace cutlass_ops::reduce {

using namespace fused;

// A warp takes a row, and a thread one fragment.
struct TileMap {
  static constexpr int kTileM = 8, kTileN = 128, kThreads = 32 * kTileM;
  static constexpr int kRows = 1, kColumns = 4, kRun = kColumns, kRowLanes = 32;
  static constexpr bool kWarpsOwnRows = false;

  CUTLASS_DEVICE static constexpr int row(int) { return 0; }
  CUTLASS_DEVICE static constexpr int column(int j) { return j; }
  CUTLASS_DEVICE static constexpr int slot(int, int j) { return j; }
  CUTLASS_DEVICE static void sync() { __syncthreads(); }
  CUTLASS_DEVICE static Corner corner(int thread) { return {thread / 32, thread % 32 * kColumns}; }
};

template <class Element> struct Partials {
  using Value = ValueType<Element>;
  static constexpr int kCount = TileMap::kColumns;
  template <class Addend> using Add = cutlass::reduction::thread::ReduceAdd<Value, Addend, kCount>;

  struct OutputOp {
    using ElementOutput = Element;
    using Params = Nothing;
    static constexpr int kCount = TileMap::kColumns;
  };
  using Stock = cutlass::reduction::kernel::ReduceSplitK<cutlass::MatrixShape<TileMap::kTileM, TileMap::kTileN>,
                                                         OutputOp, Add<Element>, 8>;

  typename Stock::Params split_k;
  int64_t batch_stride, column_stride;
  int64_t pair_distance;  // from one branch of a gated pair to the other

  CUTLASS_DEVICE Site site() const {
    int m = split_k.problem_size.row(), n = split_k.problem_size.column();
    int across = (n + TileMap::kTileN - 1) / TileMap::kTileN, down = (m + TileMap::kTileM - 1) / TileMap::kTileM;
    int line = blockIdx.x / across, tile = blockIdx.x % across;
    return {m, n, line % down * TileMap::kTileM, tile * TileMap::kTileN, line / down, int(threadIdx.x), tile, across};
  }

  // With so many loads in flight. `load` takes the address of a thread's first element in one part.
  template <int kInFlight, class Load> CUTLASS_DEVICE auto sum_of(Element const* part, Load load) const {
    cutlass::Array<Value, kCount> sums;
    sums.clear();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int left = split_k.partitions; left > 0; left -= kInFlight) {
      Fragment<Element, kCount> loaded[kInFlight];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (i < left) loaded[i] = load(part);
        part += int64_t(split_k.partition_stride) / int64_t(sizeof(Element));
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (i < left) sums = Add<Value>{}(sums, narrow<Value>(convert<Value>(loaded[i])));
      }
    }
    return widen(sums);
  }

  CUTLASS_DEVICE Fragment<Value, kCount> sum(int64_t offset, Site site) const {
    using Run = typename MatrixNode<TileMap, Element>::Run;
    Corner corner = TileMap::corner(site.thread);
    int row = site.row + corner.row, column = site.column + corner.column, count = row < site.m ? site.n - column : 0;
    if (count <= 0) return {};
    Element const* first = split_k.workspace.data() + offset + offset_of({batch_stride, split_k.workspace.stride(0), column_stride}, site.batch, row, column);
    if (count >= kCount && column_stride == 1 && (reinterpret_cast<uint64_t>(first) | split_k.partition_stride) % alignof(Run) == 0) {
      return sum_of<(sizeof(Element) > 4 ? 8 : 16)>(first, [](Element const* part) { return Run(*reinterpret_cast<Run const*>(part)).elements; });
    }
    return sum_of<8>(first, [&](Element const* part) {
      Fragment<Element, kCount> elements;
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kCount; ++j) elements[j] = part[min(j, count - 1) * column_stride];
      return elements;
    });
  }
};

template <class Element, bool kIsGated, class Formula, class... Operands> struct Reduction {
  using Visitor = Epilogue<Formula, Operands...>;

  CUTLASS_DEVICE static void run(Partials<Element> const& partials, typename Operands::Arguments const&... arguments) {
    Site site = partials.site();
    wait_for_predecessor();
    finish(partials, site, Operands(arguments, site, 0)...);
  }

  CUTLASS_DEVICE static void finish(Partials<Element> const& partials, Site site, Operands... operands) {
    Visitor::begin_inputs(operands...);
    Visitor::begin_outputs(operands...);
    Subtile<TileMap, ValueType<Element>> subtile{TileMap::corner(site.thread), 0, 0, {partials.sum(0, site)}};
    if constexpr (kIsGated) subtile.sums[1] = partials.sum(partials.pair_distance, site);
    __syncthreads();  // for what the nodes have put in shared memory
    Visitor::visit(subtile, operands...);
    Visitor::end(operands...);
  }
};

}  // namespace cutlass_ops::reduce
