// Convolutions on SM90: the persistent GEMM kernel, whose producer gathers one operand with TMA's im2col mode.
//
// CUTLASS's own SM90 convolution has one consumer and a block for each tile, so nothing hides a short reduction's
// epilogue. This keeps its problem shape and the GEMM's pipeline, MMA and epilogue, and replaces only the loads.
#pragma once
#include "cutlass_ops/gemm_3x.hpp"
#include "cutlass_ops/pixels.hpp"

#include "cutlass/conv/convnd_problem_shape.hpp"

namespace cutlass_ops::gemm_3x {

using cutlass::conv::Operator;

// The gathered operand is the image (the output gradient in dgrad), and the other one the filter (the output
// gradient in wgrad). With kGathersB it is the GEMM's B: always in wgrad, and elsewhere if the product is transposed.
template <class Base, Operator kOperator, bool kGathersB> struct Im2col : WithOwnLoads<Base> {
  using Element = typename Base::ElementA;
  using Tile = typename Base::TileShape;
  static constexpr bool kIsWgrad = kOperator == Operator::kWgrad;
  static constexpr int kLine = 128 / sizeof(Element);  // one row of shared memory
  static constexpr int kGathered = cute::size<kGathersB>(Tile{}), kOther = cute::size<!kGathersB>(Tile{});
  static constexpr int kSharing = cute::size(typename Base::DispatchPolicy::ClusterShape{});  // of the other operand
  // That one comes as rows of K if it is K-major, and else as squares of kLine.
  static constexpr int kBoxRows = kOperator == Operator::kFprop ? kOther : kLine;
  static_assert(cute::size<2>(Tile{}) == kLine && kOther % kBoxRows == 0 && (!kIsWgrad || kGathersB));
  static_assert(cute::size<kGathersB>(typename Base::DispatchPolicy::ClusterShape{}) == kSharing);

  struct Arguments {
    cutlass::conv::ConvProblemShape<kOperator, 2> problem;
    Element const* ptr_A;
    Element const* ptr_B;
  };

  // Along one spatial axis.
  struct Axis {
    cutlass::FastDivmod positions;  // of the window
    int first, stride, taps, dilation;
  };
  struct Params {
    cute::TmaDescriptor gathered, other;
    Axis h, w;
    int channels;
    bool is_reversed;  // whether the window's first tap is the filter's last
    uint32_t tma_transaction_bytes;
  };

  template <class Shape> static bool can_implement(Shape const&, Arguments const&) { return true; }

#ifndef __CUDACC_RTC__
  template <class Shape> static Params to_underlying_arguments(Shape const&, Arguments const& arguments, void*) {
    auto const& problem = arguments.problem;
    auto const& image = kIsWgrad ? problem.shape_B : problem.shape_A;
    auto const& image_strides = kIsWgrad ? problem.stride_B : problem.stride_A;
    auto const& filter = kIsWgrad ? problem.shape_C : problem.shape_B;
    auto const& windows = kIsWgrad ? problem.shape_A : problem.shape_C;
    constexpr bool kIsDgrad = kOperator == Operator::kDgrad;

    Params params{};
    int lower[2], upper[2];
    for (int i = 0; i < 2; ++i) {
      int taps = filter[1 + i], dilation = problem.dilation[i], stride = problem.traversal_stride[i];
      int first = kIsDgrad ? problem.lower_padding[i] - (taps - 1) * dilation : -problem.lower_padding[i];
      (i == 0 ? params.h : params.w) = Axis{cutlass::FastDivmod(windows[1 + i]), first, stride, taps, dilation};
      lower[1 - i] = first;
      upper[1 - i] = first + (windows[1 + i] - 1) * stride + 1 - image[1 + i];
    }
    params.channels = image[3];
    params.is_reversed = kIsDgrad != (problem.mode == cutlass::conv::Mode::kConvolution);
    params.tma_transaction_bytes = Base::TmaTransactionBytes;

    auto type = cute::TMA::to_CUtensorMapDataType<typename Base::InternalElementA>();
    constexpr cuuint64_t kBytes = sizeof(Element);
    cuuint64_t extents[] = {image[3], image[2], image[1], image[0]};
    cuuint64_t strides[] = {image_strides[2] * kBytes, image_strides[1] * kBytes, image_strides[0] * kBytes};
    cuuint32_t steps[] = {1, params.w.stride, params.h.stride, 1};
    cuTensorMapEncodeIm2col(&params.gathered, type, 4, const_cast<Element*>(kIsWgrad ? arguments.ptr_B : arguments.ptr_A),
                            extents, strides, lower, upper, kLine, kIsWgrad ? kLine : kGathered, steps,
                            CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);

    // The output gradient's pixels are evenly spaced, so it passes for a filter with one tap.
    auto shape = kIsWgrad ? decltype(problem.shape_A){windows[0] * windows[1] * windows[2], 1, 1, windows[3]} : filter;
    auto pitch = kIsWgrad ? decltype(problem.stride_A){problem.stride_A[2], 0, 0, 1} : problem.stride_B;
    cuuint64_t other_extents[] = {shape[3], shape[2], shape[1], shape[0]};
    cuuint64_t other_strides[] = {pitch[2] * kBytes, pitch[1] * kBytes, pitch[0] * kBytes};
    cuuint32_t box[] = {kLine, 1, 1, kBoxRows / kSharing}, ones[] = {1, 1, 1, 1};
    cuTensorMapEncodeTiled(&params.other, type, 4, const_cast<Element*>(kIsWgrad ? arguments.ptr_A : arguments.ptr_B),
                           other_extents, other_strides, box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE,
                           CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return params;
  }
#endif

  CUTLASS_DEVICE static void prefetch_tma_descriptors(Params const& params) {
    cute::prefetch_tma_descriptor(&params.gathered);
    cute::prefetch_tma_descriptor(&params.other);
  }

  // Where a window starts in the image.
  struct Window {
    int n, h, w;
  };
  CUTLASS_DEVICE static Window window(Params const& params, int index) {
    int p, q, line = params.w.positions.divmod(q, index), n = params.h.positions.divmod(p, line);
    return {n, params.h.first + p * params.h.stride, params.w.first + q * params.w.stride};
  }
  CUTLASS_DEVICE static uint16_t reach(Params const& params, Axis const& axis, int tap) {
    return (params.is_reversed ? axis.taps - 1 - tap : tap) * axis.dilation;
  }

  // One step's part of the other operand, which starts at `channel` of the product and at `k` of the reduction.
  CUTLASS_DEVICE static void load_other(Params const& params, uint64_t* barrier, Element* target, unsigned rank,
                                        int channel, int s, int r, int k) {
    constexpr uint64_t kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    int own = rank * (kBoxRows / kSharing);
    CUTLASS_PRAGMA_UNROLL
    for (int box = 0; box < kOther; box += kBoxRows) {
      int inner = kOperator == Operator::kFprop ? k : channel + box, outer = (kOperator == Operator::kFprop ? channel : k) + own;
      Element* rows = target + (box + own) * kLine;
      if constexpr (kSharing == 1) cute::SM90_TMA_LOAD_4D::copy(&params.other, barrier, kHint, rows, inner, s, r, outer);
      else cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&params.other, barrier, (1 << kSharing) - 1, kHint, rows, inner, s, r, outer);
    }
  }

  template <class Inputs, class Coord, class Iterator>
  CUTLASS_DEVICE void load(Params const& params, typename Base::MainloopPipeline pipeline, typename Base::PipelineState state,
                           Inputs const&, Coord const& tile, Iterator, int steps, int, uint32_t rank,
                           typename Base::TensorStorage& shared) {
    if (!cute::elect_one_sync()) return;
    auto* a = reinterpret_cast<Element*>(shared.smem_A.data());
    auto* b = reinterpret_cast<Element*>(shared.smem_B.data());
    int first = cute::get<kGathersB>(tile) * kGathered, channel = cute::get<!kGathersB>(tile) * kOther;
    auto step = [&](auto issue) {
      pipeline.producer_acquire(state);
      issue(pipeline.producer_get_barrier(state), (kGathersB ? b : a) + state.index() * kGathered * kLine,
            (kGathersB ? a : b) + state.index() * kOther * kLine);
      ++state;
    };

    if constexpr (kIsWgrad) {  // `steps` are one slice's, and the batch is the slice.
      // Each kLine columns of the tile lie within one tap. Those past the filter's end repeat its last.
      constexpr int kBoxes = kGathered / kLine;
      int c[kBoxes];
      uint16_t down[kBoxes], across[kBoxes];
      CUTLASS_PRAGMA_UNROLL
      for (int box = 0; box < kBoxes; ++box) {
        int column = cute::min(first + box * kLine, params.h.taps * params.w.taps * params.channels - kLine);
        int tap = column / params.channels;
        c[box] = column % params.channels;
        down[box] = reach(params, params.h, tap / params.w.taps);
        across[box] = reach(params, params.w, tap % params.w.taps);
      }
      CUTLASS_PRAGMA_NO_UNROLL
      for (int pixel = cute::get<3>(tile) * steps * kLine; steps > 0; --steps, pixel += kLine) {
        Window at = window(params, pixel);
        step([&](uint64_t* barrier, Element* gathered, Element* other) {
          load_other(params, barrier, other, rank, channel, 0, 0, pixel);
          CUTLASS_PRAGMA_UNROLL
          for (int box = 0; box < kBoxes; ++box) {
            cute::SM90_TMA_LOAD_IM2COL_4D::copy(&params.gathered, barrier, gathered + box * kLine * kLine, c[box], at.w, at.h,
                                                at.n, across[box], down[box]);
          }
        });
      }
    } else {
      Window at = window(params, first);
      CUTLASS_PRAGMA_NO_UNROLL
      for (int c = 0, s = 0, r = 0; steps > 0; --steps) {
        step([&](uint64_t* barrier, Element* gathered, Element* other) {
          cute::SM90_TMA_LOAD_IM2COL_4D::copy(&params.gathered, barrier, gathered, c, at.w, at.h, at.n,
                                              reach(params, params.w, s), reach(params, params.h, r));
          load_other(params, barrier, other, rank, channel, s, r, c);
        });
        if ((c += kLine) >= params.channels) c = 0, ++s;
        if (s == params.w.taps) s = 0, ++r;
      }
    }
  }
};

}  // namespace cutlass_ops::gemm_3x
