// The loads of a convolution, which gather one operand with TMA's im2col mode.
#pragma once
#include "cutlass_ops/epilogue/pixels.hpp"
#include "cutlass_ops/sm90/operands.hpp"

namespace cutlass_ops::sm90 {

enum Conv { kFprop, kDgrad, kWgrad };

// The gathered operand is the image (the output gradient in dgrad), and the other one the filter (the output
// gradient in wgrad). With kGathersB it is the GEMM's B, as in wgrad or in a transposed fprop.
//
// An operand comes as one box of rows if it is K-major, and else as boxes of kLine rows. The blocks that share it each load a part
// of every box's lines. TMA is slow on a line that is out of bounds even in part, so a second map has the box that ends with the
// channels or the filters.
template <class Tile, class A, class B, Conv kConv, bool kGathersB> struct Im2colLoads {
  using Gathered = cute::conditional_t<kGathersB, B, A>;
  using Other = cute::conditional_t<kGathersB, A, B>;
  using Position = Stage<Tile::kStages>;
  static constexpr int kLine = 64;  // of an operand that is not K-major

  // Along one spatial axis.
  struct Axis {
    Divisor positions;  // of the window
    int first, stride, taps, dilation;
  };
  struct Arguments {
    TensorMap gathered[1 + (kConv == kWgrad)], other[2];
    Axis h, w;
    int channels;      // in whole lines
    int last_box;      // the channels in the last line of a wgrad's image, unless it is whole
    bool is_reversed;  // whether the window's first tap is the filter's last
    bool is_beside;    // whether the launch before is another phase of the same dgrad
  };

  CUTLASS_DEVICE static void prefetch_maps(Arguments const& arguments) {
    for (TensorMap const& map : arguments.other) prefetch(map);
    for (TensorMap const& map : arguments.gathered) prefetch(map);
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

  // What this block loads of a tile's B, or of its A.
  template <bool kIsB> struct Share {
    using Own = cute::conditional_t<kIsB, B, A>;
    static constexpr int kSharing = kIsB ? Tile::kClusterM : Tile::kClusterN;
    static_assert(Own::kIsKMajor ? Own::kLineBytes >= Own::kRowBytes : Own::kLineBytes == 2 * kLine);
    int first, rows;  // the tile's first row, and how many it gets
    int lines, own;   // how many the block loads of a box, and the first of those

    CUTLASS_DEVICE explicit Share(Work const& work) : first(kIsB ? work.column : work.row), rows(kIsB ? work.width : Own::kRows) {
      lines = (Own::kIsKMajor ? rows : Tile::kK) / kSharing, own = (kIsB ? Tile::x() : Tile::y()) * lines;
      int left = max((kIsB ? work.n : work.m) - first, 0);
      if (!Own::kIsKMajor && left > rows) rows = (rows + kLine - 1) / kLine * kLine;
      else if (!Own::kIsKMajor || kIsB != kGathersB) rows = min(rows, left);
    }
    CUTLASS_DEVICE static uint16_t blocks() { return kIsB ? Tile::sharing_b() : Tile::sharing_a(); }
    CUTLASS_DEVICE char* target(Position stage, int row) const {
      return (kIsB ? Stages<A, B>::b : Stages<A, B>::a)(stage.index, stage.ring.bytes) + row * Own::kRowBytes + own * Own::kLineBytes;
    }

    // From `k` of the reduction on, at one tap.
    CUTLASS_DEVICE void load(TensorMap const* maps, uint64_t* barrier, Position stage, int s, int r, int k) const {
      CUTLASS_PRAGMA_UNROLL
      for (int row = 0; row < (Own::kIsKMajor ? 1 : Own::kRows); row += kLine) {
        int left = rows - (Own::kIsKMajor ? own : row);
        if (left <= 0) break;
        TensorMap const& map = maps[left < (Own::kIsKMajor ? lines : kLine)];
        int inner = Own::kIsKMajor ? k : first + row, outer = (Own::kIsKMajor ? first : k) + own;
        if constexpr (kSharing == 1) cute::SM90_TMA_LOAD_4D::copy(&map, barrier, kNoHint, target(stage, row), inner, s, r, outer);
        else cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, barrier, blocks(), kNoHint, target(stage, row), inner, s, r, outer);
      }
    }
    CUTLASS_DEVICE void gather(TensorMap const& map, uint64_t* barrier, Position stage, int row, int c, Window at, uint16_t across, uint16_t down) const {
      if constexpr (kSharing == 1) cute::SM90_TMA_LOAD_IM2COL_4D::copy(&map, barrier, target(stage, row), c, at.w, at.h, at.n, across, down);
      else cute::SM90_TMA_LOAD_IM2COL_MULTICAST_4D::copy(&map, barrier, blocks(), target(stage, row), c, at.w, at.h, at.n, across, down);
    }
  };

  CUTLASS_DEVICE void load(Arguments const& arguments, Work const& work, Producer<Tile>& producer) {
    Position& stage = producer.stage;
    Share<kGathersB> image(work);
    Share<!kGathersB> other(work);
    int steps = work.steps, rows = image.rows + other.rows;
    auto begin_step = [&](int s, int r, int k) {
      uint64_t* barrier = producer.begin_step(rows * Other::kRowBytes);
      other.load(arguments.other, barrier, stage, s, r, k);
      return barrier;
    };

    if constexpr (kConv == kWgrad) {
      // Each kLine rows of the gathered operand lie within one tap.
      constexpr int kBoxes = Gathered::kRows / kLine;
      int c[kBoxes], last = arguments.last_box > 0 ? arguments.channels - kLine : -1;
      uint16_t down[kBoxes], across[kBoxes];
      CUTLASS_PRAGMA_UNROLL
      for (int box = 0; box < kBoxes; ++box) {
        unsigned row = image.first + box * kLine, tap = row / arguments.channels;
        c[box] = row % arguments.channels;
        down[box] = reach(arguments, arguments.h, tap / arguments.w.taps);
        across[box] = reach(arguments, arguments.w, tap % arguments.w.taps);
        if (box * kLine < image.rows && c[box] == last) rows -= kLine - arguments.last_box;
      }
      CUTLASS_PRAGMA_NO_UNROLL
      for (int pixel = work.k; steps > 0; --steps, pixel += Tile::kK, ++stage) {
        Window at = window(arguments, pixel + image.own);
        uint64_t* barrier = begin_step(0, 0, pixel);
        CUTLASS_PRAGMA_UNROLL
        for (int box = 0; box < kBoxes; ++box) {
          if (box * kLine < image.rows) image.gather(arguments.gathered[c[box] == last], barrier, stage, box * kLine, c[box], at, across[box], down[box]);
        }
      }
    } else {
      Window at = window(arguments, image.first + image.own);
      int c = 0, s = 0, r = 0;
      if (work.k > 0) c = work.k % arguments.channels, s = work.k / arguments.channels, r = s / arguments.w.taps, s %= arguments.w.taps;
      CUTLASS_PRAGMA_NO_UNROLL
      for (; steps > 0; --steps, ++stage) {
        uint64_t* barrier = begin_step(s, r, c);
        image.gather(arguments.gathered[0], barrier, stage, 0, c, at, reach(arguments, arguments.w, s), reach(arguments, arguments.h, r));
        if ((c += Tile::kK) == arguments.channels) c = 0, ++s;
        if (s == arguments.w.taps) s = 0, ++r;
      }
    }
  }
};

template <class Tile, class A, class B, bool kGathersB> constexpr bool kMayRunBeside<Im2colLoads<Tile, A, B, kDgrad, kGathersB>> = true;

}  // namespace cutlass_ops::sm90
