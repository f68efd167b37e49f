// A GEMM whose tiles have a width that each launch chooses, up to the compiled one.
//
// With a width that makes the tiles fill whole waves, one kernel does the work of a dozen. The scheduler is shown an
// N that is stretched to as many full tiles. Shared memory and registers keep the full tile's layout.
// The last columns may be a tail of narrower tiles, so that what is left for the last wave is spread over every SM.
#pragma once
#ifdef __CUDACC__
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#endif
#include "cutlass_ops/gemm_3x.hpp"

namespace cutlass_ops::gemm_3x {

// The widths are kLeast and every kGranule above it.
template <class Stock, int kLeast, int kGranule> struct Elastic : Loading<Stock> {
  using Base = Loading<Stock>;
  using Mma = typename Stock::TiledMma;
  using State = typename Stock::PipelineState;
  static constexpr int kFull = cute::size<1>(typename Stock::TileShape{});
  template <class Operand> static constexpr auto kMajor = Operand::kIsKMajor ? cute::GMMA::Major::K : cute::GMMA::Major::MN;

  struct Arguments : Base::Arguments {
    Columns columns;
  };
  struct Params : Base::Params {
    typename Base::B::Params tail;  // B from the tail's first column on
    int wide;                       // tiles before that column
    int64_t wide_steps;             // of all clusters together, before the tail
  };

  static bool is_width(int width) { return width >= kLeast && width <= kFull && width % kGranule == 0; }
  template <class Shape> static bool can_implement(Shape const& shape, Arguments const& arguments) {
    Columns columns = arguments.columns;
    bool has_tail = columns.start_of(columns.wide) < columns.count, may_have_tail = Base::kClusterN == 1 && cute::get<3>(shape) == 1;
    return is_width(columns.width) && is_width(columns.tail_width) && (may_have_tail || !has_tail);
  }
#ifndef __CUDACC_RTC__
  template <class Shape> static Params to_underlying_arguments(Shape shape, Arguments const& arguments, void*) {
    Columns columns = arguments.columns;
    cute::get<1>(shape) = columns.count;
    Params params{Base::params(shape, arguments, columns.width), {}, INT_MAX, INT64_MAX};
    if (int first = columns.start_of(columns.wide); first < columns.count) {
      auto [m, n, k, batches] = shape;
      params.tail = Base::B::params(arguments.ptr_B + first * int64_t(cute::get<0>(arguments.dB)), n - first, k, batches, arguments.dB,
                                    arguments.hint_B, columns.tail_width);
      params.wide = columns.wide;
      params.wide_steps = int64_t(cute::ceil_div(m, Base::A::kRows * Base::kClusterM)) * columns.wide * cute::ceil_div(k, Base::kDepth);
    }
    return params;
  }
#endif

  template <class Inputs, class Coord, class Iterator>
  CUTLASS_DEVICE void load(Params const& params, typename Stock::MainloopPipeline pipeline, State state, Inputs const&, Coord const& tile,
                           Iterator, int steps, int, uint32_t rank, typename Stock::TensorStorage& shared) {
    bool is_wide = cute::get<1>(tile) < params.wide;
    Base::load_tile(params.a, is_wide ? params.b : params.tail, pipeline, state, cute::get<0>(tile),
                    cute::get<1>(tile) - (is_wide ? 0 : params.wide), cute::get<3>(tile), 0, steps, rank, shared);
  }

  template <class Operation, class Register, int... kIndices>
  CUTLASS_DEVICE static void issue(uint64_t a, uint64_t b, Register* sums, bool adds, cute::int_sequence<kIndices...>) {
    Operation::fma(a, b, sums[kIndices]..., adds ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero);
  }

  // A narrower instruction takes the same descriptors, and the first of the same accumulators.
  template <int kWidth, class Pipe, class Accumulators, class A, class B>
  CUTLASS_DEVICE static void multiply(int width, Pipe& pipeline, State state, Accumulators& accumulators, int steps,
                                      A const& a, B const& b) {
    if constexpr (kWidth > kLeast) {
      if (width < kWidth) return multiply<kWidth - kGranule>(width, pipeline, state, accumulators, steps, a, b);
    }
    using Operation = decltype(cute::GMMA::ss_op_selector<typename Mma::ValTypeA, typename Mma::ValTypeB, typename Mma::ValTypeC,
                                                          cute::Shape<cute::_64, cute::Int<kWidth>, cute::Int<Base::kDepth>>,
                                                          kMajor<typename Base::A>, kMajor<typename Base::B>>());
    using Register = typename cute::remove_extent<typename Operation::CRegisters>::type;
    constexpr int kRegisters = sizeof(typename Operation::CRegisters) / 4, kValues = decltype(cute::size<0>(accumulators))::value;
    static_assert(kValues == kFull / 2 && 8 * kRegisters == kWidth * sizeof(typename Mma::ValTypeC), "one instruction wide");

    State release = state;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < steps; ++step, ++state) {
      pipeline.consumer_wait(state);
      cute::warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int k = 0; k < cute::size<2>(a); ++k) {
        CUTLASS_PRAGMA_UNROLL
        for (int m = 0; m < cute::size<1>(a); ++m) {
          issue<Operation>(a(0, m, k, state.index()), b(0, 0, k, state.index()),
                           reinterpret_cast<Register*>(accumulators.data() + m * kValues), step > 0 || k > 0,
                           cute::make_int_sequence<kRegisters>{});
        }
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (step > 0) pipeline.consumer_release(release), ++release;
    }
  }

  // As the stock one, it leaves the last step to mma_tail.
  template <class Pipe, class Accumulators>
  CUTLASS_DEVICE void mma(Pipe pipeline, State state, Accumulators& accumulators, int steps, int thread,
                          typename Stock::TensorStorage& shared, Params const& params) {
    auto group = Mma{}.get_slice(__shfl_sync(~0u, thread / 128, 0) * 128);
    auto a = group.make_fragment_A(group.partition_A(cute::make_tensor(cute::make_smem_ptr(shared.smem_A.data()), typename Stock::SmemLayoutA{})));
    auto b = group.make_fragment_B(group.partition_B(cute::make_tensor(cute::make_smem_ptr(shared.smem_B.data()), typename Stock::SmemLayoutB{})));
    // The kernel does not say which tile this is. But they are dealt out in turn, and the state counts this block's steps.
    bool is_wide = int64_t(state.count()) * gridDim.y + int64_t(blockIdx.y) * steps < params.wide_steps;
    cute::warpgroup_fence_operand(accumulators);
    multiply<kFull>(is_wide ? params.b.width : params.tail.width, pipeline, state, accumulators, steps, a, b);
    cute::warpgroup_fence_operand(accumulators);
  }
};

// The epilogue, shown the real N.
template <class Base> struct ElasticEpilogue : Base {
  using Base::Base;
  struct Arguments : Base::Arguments {
    Columns columns;
  };
#ifndef __CUDACC_RTC__
  template <class Shape> static auto to_underlying_arguments(Shape shape, Arguments const& arguments, void*) {
    cute::get<1>(shape) = arguments.columns.count;
    auto params = Base::to_underlying_arguments(shape, arguments, nullptr);
    params.columns = arguments.columns;
    return params;
  }
#endif
};

}  // namespace cutlass_ops::gemm_3x
