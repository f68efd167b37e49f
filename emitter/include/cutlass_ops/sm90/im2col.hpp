// The loads of a convolution, which gather one operand with TMA's im2col mode.
#pragma once
#include "cutlass_ops/epilogue/pixels.hpp"
#include "cutlass_ops/sm90/operands.hpp"

namespace cutlass_ops::sm90 {

enum Conv { kFprop, kDgrad, kWgrad };

// The gathered operand is the image (the output gradient in dgrad), and the other one the filter (the output
// gradient in wgrad). With kGathersB it is the GEMM's B: always in wgrad, and elsewhere if the product is transposed.
template <class Tile, class A, class B, Conv kConv, bool kGathersB> struct Im2colLoads {
  using Gathered = cute::conditional_t<kGathersB, B, A>;
  using Other = cute::conditional_t<kGathersB, A, B>;
  static constexpr int kLine = Tile::kK, kLineBytes = 128;
  // The other operand comes as rows of K if it is K-major, and else as squares.
  static constexpr int kBoxLines = Other::kIsKMajor ? Other::kRows : kLine;
  static_assert(A::kLineBytes == kLineBytes && B::kLineBytes == kLineBytes && (kConv != kWgrad || kGathersB));
  static_assert((kGathersB ? Tile::kClusterN : Tile::kClusterM) == Tile::kCluster);

  // Along one spatial axis.
  struct Axis {
    Divisor positions;  // of the window
    int first, stride, taps, dilation;
  };
  struct Arguments {
    TensorMap gathered, other;
    Axis h, w;
    int channels;
    bool is_reversed;  // whether the window's first tap is the filter's last
  };

  CUTLASS_DEVICE static void prefetch_maps(Arguments const& arguments) {
    if (int lane = threadIdx.x % 32; lane < 2) prefetch(lane == 0 ? arguments.gathered : arguments.other);
  }

  // Where a window starts in the image.
  struct Window {
    int n, h, w;
  };
  CUTLASS_DEVICE static Window window(Arguments const& arguments, unsigned index) {
    Axis const &h = arguments.h, &w = arguments.w;
    unsigned line = w.positions.quotient(index), n = h.positions.quotient(line);
    int p = line - n * unsigned(h.positions.value), q = index - line * unsigned(w.positions.value);
    return {int(n), h.first + p * h.stride, w.first + q * w.stride};
  }
  CUTLASS_DEVICE static uint16_t reach(Arguments const& arguments, Axis const& axis, int tap) {
    return (arguments.is_reversed ? axis.taps - 1 - tap : tap) * axis.dilation;
  }

  // Begins a step, and loads its part of the other operand, which starts at `channel` of the product and at `k` of
  // the reduction. Returns the step's barrier.
  CUTLASS_DEVICE static uint64_t* begin_step(Arguments const& arguments, Pipeline<Tile::kStages>& pipeline, Stage<Tile::kStages> stage,
                                             int channel, int s, int r, int k) {
    uint64_t* barrier = pipeline.acquire(stage);
    pipeline.full[stage.index].arrive_and_expect_tx(Stages<A, B>::kBytes);
    int own = Tile::rank() * (kBoxLines / Tile::kCluster);
    CUTLASS_PRAGMA_UNROLL
    for (int box = 0; box < Other::kRows; box += kBoxLines) {
      int inner = Other::kIsKMajor ? k : channel + box, outer = (Other::kIsKMajor ? channel : k) + own;
      char* target = (kGathersB ? Stages<A, B>::a(stage.index) : Stages<A, B>::b(stage.index)) + (box + own) * kLineBytes;
      if constexpr (Tile::kCluster == 1) cute::SM90_TMA_LOAD_4D::copy(&arguments.other, barrier, kNoHint, target, inner, s, r, outer);
      else cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&arguments.other, barrier, (1 << Tile::kCluster) - 1, kNoHint, target, inner, s, r, outer);
    }
    return barrier;
  }

  CUTLASS_DEVICE void load(Arguments const& arguments, Work const& work, Pipeline<Tile::kStages>& pipeline, Stage<Tile::kStages>& stage) {
    int first = kGathersB ? work.column : work.row, channel = kGathersB ? work.row : work.column, steps = work.steps;
    auto gather = [&](uint64_t* barrier, int box, int c, Window at, uint16_t across, uint16_t down) {
      char* target = (kGathersB ? Stages<A, B>::b(stage.index) : Stages<A, B>::a(stage.index)) + box * kLine * kLineBytes;
      cute::SM90_TMA_LOAD_IM2COL_4D::copy(&arguments.gathered, barrier, target, c, at.w, at.h, at.n, across, down);
    };

    if constexpr (kConv == kWgrad) {  // `steps` are one slice's, and the batch is the slice.
      // Each kLine columns of the tile lie within one tap. Those past the filter's end repeat its last.
      constexpr int kBoxes = Gathered::kRows / kLine;
      int c[kBoxes];
      uint16_t down[kBoxes], across[kBoxes];
      CUTLASS_PRAGMA_UNROLL
      for (int box = 0; box < kBoxes; ++box) {
        unsigned column = min(first + box * kLine, work.n - kLine), tap = column / arguments.channels;
        c[box] = column % arguments.channels;
        down[box] = reach(arguments, arguments.h, tap / arguments.w.taps);
        across[box] = reach(arguments, arguments.w, tap % arguments.w.taps);
      }
      CUTLASS_PRAGMA_NO_UNROLL
      for (int pixel = work.batch * steps * kLine; steps > 0; --steps, pixel += kLine, ++stage) {
        Window at = window(arguments, pixel);
        uint64_t* barrier = begin_step(arguments, pipeline, stage, channel, 0, 0, pixel);
        CUTLASS_PRAGMA_UNROLL
        for (int box = 0; box < kBoxes; ++box) gather(barrier, box, c[box], at, across[box], down[box]);
      }
    } else {
      Window at = window(arguments, first);
      CUTLASS_PRAGMA_NO_UNROLL
      for (int c = 0, s = 0, r = 0; steps > 0; --steps, ++stage) {
        uint64_t* barrier = begin_step(arguments, pipeline, stage, channel, s, r, c);
        gather(barrier, 0, c, at, reach(arguments, arguments.w, s), reach(arguments, arguments.h, r));
        if ((c += kLine) >= arguments.channels) c = 0, ++s;
        if (s == arguments.w.taps) s = 0, ++r;
      }
    }
  }
};

}  // namespace cutlass_ops::sm90
