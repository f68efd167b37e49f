// The producer of a GEMM whose MMA reads both operands from shared memory.
#pragma once
#include "cutlass_ops/boxes_3x.hpp"

namespace cutlass_ops::gemm_3x {

// One operand's tile. In shared memory it is a row of boxes along its contiguous axis, each as wide as the stock
// layout's atom. kSharing blocks each load a part of every box's lines, and send it to all of them.
template <class Element, class Stride, class Atom, class Rows, int kDepth, int kSharing> struct OperandTile {
  static constexpr bool kIsKMajor = cute::is_constant<1, decltype(cute::get<1>(Stride{}))>::value;
  static constexpr int kMembers = cute::is_tuple<Rows>::value ? 2 : 1;  // A gated B has the shape (n, 2).
  static constexpr int kRows = cute::size(Rows{}) / kMembers, kElements = kMembers * kRows * kDepth;
  static constexpr int kLine = cute::size<kIsKMajor>(Atom{});
  static constexpr int kBoxes = (kIsKMajor ? kDepth : kRows) / kLine, kLines = kIsKMajor ? kRows : kDepth;
  static_assert((kIsKMajor ? kDepth : kRows) % kLine == 0 && kLines % (8 * kSharing) == 0);

  // TMA fills rows that are out of bounds far more slowly than it loads real ones, so they are left out as far
  // as the boxes allow. They keep whatever shared memory held, and their results are never used.
  struct Params {
    cute::TmaDescriptor whole, last;  // The second one's box has only the rows of a last, short part.
    uint64_t hint;                    // how long L2 should keep it
    int rows, width;                  // of the matrix, and of a tile, which is kRows unless the kernel is elastic

    CUTLASS_HOST_DEVICE int part() const { return (kIsKMajor ? width : kDepth) / kSharing; }
  };

#ifndef __CUDACC_RTC__
  template <class Extent> static Params params(void const* data, Extent extent, int k, int batches, Stride stride, uint64_t hint, int width) {
    auto steps = cute::flatten_to_tuple(cute::get<0>(stride));
    int rows = cute::size(extent) / kMembers;
    int64_t along = kIsKMajor ? k : rows, lines = kIsKMajor ? rows : k, batch_stride = cute::get<2>(stride);
    int64_t pitch = kIsKMajor ? int64_t(cute::get<0>(steps)) : int64_t(cute::get<1>(stride));
    auto encode = [&](cute::TmaDescriptor& descriptor, unsigned box) {
      constexpr int kBytes = kLine * sizeof(Element);
      if constexpr (kMembers == 1) encode_boxes<Element, kBytes>(descriptor, data, {along, lines, batches}, {pitch, batch_stride}, box);
      else encode_boxes<Element, kBytes>(descriptor, data, {along, lines, 2, batches}, {pitch, cute::get<1>(steps), batch_stride}, box);
    };
    Params params{{}, {}, hint, rows, width};
    encode(params.whole, params.part());
    if (kIsKMajor && rows % params.part() != 0) encode(params.last, rows % params.part());
    return params;
  }
#endif

  CUTLASS_DEVICE static void prefetch(Params const& params) {
    cute::prefetch_tma_descriptor(&params.whole);
    if (kIsKMajor && params.rows % params.part() != 0) cute::prefetch_tma_descriptor(&params.last);
  }

  // What one block does for a tile, at each step along K.
  struct Share {
    cute::TmaDescriptor const* descriptor;  // null if it has nothing to load
    uint64_t hint;
    uint16_t blocks;  // that share the tile
    int own, row, real, unread_bytes;
  };
  CUTLASS_DEVICE static Share share(Params const& params, int tile, int part, uint16_t blocks) {
    int row = tile * params.width, own = part * params.part(), real = max(min(params.rows - row, params.width), 0);
    if (!kIsKMajor) real = (real + kLine - 1) / kLine * kLine;
    auto* descriptor = !kIsKMajor || real >= own + params.part() ? &params.whole : real > own ? &params.last : nullptr;
    return {descriptor, params.hint, blocks, own, row, real, (kRows - real) * (kElements / kRows) * int(sizeof(Element))};
  }

  template <class... Coordinates> CUTLASS_DEVICE static void copy(Share const& share, uint64_t* barrier, void* target, Coordinates... at) {
    if constexpr (kSharing == 1) cute::SM90_TMA_LOAD::copy(share.descriptor, barrier, share.hint, target, at...);
    else cute::SM90_TMA_LOAD_MULTICAST::copy(share.descriptor, barrier, share.blocks, share.hint, target, at...);
  }

  CUTLASS_DEVICE static void load(Share const& share, uint64_t* barrier, void* stages, int stage, int step, int batch) {
    if (kIsKMajor && share.descriptor == nullptr) return;
    int k = step * kDepth;
    CUTLASS_PRAGMA_UNROLL
    for (int member = 0; member < kMembers; ++member) {
      CUTLASS_PRAGMA_UNROLL
      for (int box = 0; box < kBoxes; ++box) {
        if (!kIsKMajor && box * kLine >= share.real) break;
        int place = kIsKMajor ? box * kMembers + member : member * kBoxes + box;
        Element* target = static_cast<Element*>(stages) + stage * kElements + (place * kLines + share.own) * kLine;
        int along = (kIsKMajor ? k : share.row) + box * kLine, line = (kIsKMajor ? share.row : k) + share.own;
        if constexpr (kMembers == 1) copy(share, barrier, target, along, line, batch);
        else copy(share, barrier, target, along, line, member, batch);
      }
    }
  }
};

template <class Base> struct Loading : WithOwnLoads<Base> {
  using Tile = typename Base::TileShape;
  using Cluster = typename Base::DispatchPolicy::ClusterShape;
  static constexpr int kDepth = cute::size<2>(Tile{}), kClusterM = cute::size<0>(Cluster{}), kClusterN = cute::size<1>(Cluster{});
  using A = OperandTile<typename Base::InternalElementA, typename Base::StrideA, typename Base::SmemLayoutAtomA,
                        cute::tuple_element_t<0, Tile>, kDepth, kClusterN>;
  using B = OperandTile<typename Base::InternalElementB, typename Base::StrideB, typename Base::SmemLayoutAtomB,
                        cute::tuple_element_t<1, Tile>, kDepth, kClusterM>;

  struct Arguments {
    typename Base::ElementA const* ptr_A;
    typename Base::StrideA dA;
    typename Base::ElementB const* ptr_B;
    typename Base::StrideB dB;
    uint64_t hint_A, hint_B;
  };
  struct Params {
    typename A::Params a;
    typename B::Params b;
    uint32_t tma_transaction_bytes;
  };

  template <class Shape> static bool can_implement(Shape const&, Arguments const&) { return true; }

#ifndef __CUDACC_RTC__
  template <class Shape> static Params params(Shape const& shape, Arguments const& arguments, int width) {
    auto [m, n, k, batches] = shape;
    return {A::params(arguments.ptr_A, m, k, batches, arguments.dA, arguments.hint_A, A::kRows),
            B::params(arguments.ptr_B, n, k, batches, arguments.dB, arguments.hint_B, width), Base::TmaTransactionBytes};
  }
  template <class Shape> static Params to_underlying_arguments(Shape const& shape, Arguments const& arguments, void*) {
    return params(shape, arguments, B::kRows);
  }
#endif

  CUTLASS_DEVICE static void prefetch_tma_descriptors(Params const& params) {
    A::prefetch(params.a);
    B::prefetch(params.b);
  }

  template <class Inputs, class Coord, class Iterator>
  CUTLASS_DEVICE void load(Params const& params, typename Base::MainloopPipeline pipeline, typename Base::PipelineState state,
                           Inputs const&, Coord const& tile, Iterator first, int steps, int, uint32_t rank,
                           typename Base::TensorStorage& shared) {
    load_tile(params.a, params.b, pipeline, state, cute::get<0>(tile), cute::get<1>(tile), cute::get<3>(tile), *first, steps, rank, shared);
  }

  CUTLASS_DEVICE static void load_tile(typename A::Params const& from_a, typename B::Params const& from_b,
                                       typename Base::MainloopPipeline& pipeline, typename Base::PipelineState state, int m, int n,
                                       int batch, int step, int steps, uint32_t rank, typename Base::TensorStorage& shared) {
    if (!cute::elect_one_sync()) return;
    // Ranks run along M first. A's tile is shared along N, and B's along M.
    int x = rank % kClusterM, y = rank / kClusterM;
    uint16_t along_n = ((1 << kClusterM * kClusterN) - 1) / ((1 << kClusterM) - 1) << x;
    uint16_t along_m = ((1 << kClusterM) - 1) << y * kClusterM;
    auto a = A::share(from_a, m, y, along_n);
    auto b = B::share(from_b, n, x, along_m);
    int unread = a.unread_bytes + b.unread_bytes;
    CUTLASS_PRAGMA_NO_UNROLL
    for (; steps > 0; --steps, ++step, ++state) {
      pipeline.producer_acquire(state);
      uint64_t* barrier = pipeline.producer_get_barrier(state);
      A::load(a, barrier, shared.smem_A.data(), state.index(), step, batch);
      B::load(b, barrier, shared.smem_B.data(), state.index(), step, batch);
      cutlass::arch::ClusterTransactionBarrier::complete_transaction(barrier, rank, unread, unread != 0);
    }
  }
};

}  // namespace cutlass_ops::gemm_3x
