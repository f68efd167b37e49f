// What TMA cannot load: scales of any strides, and gathered rows. A warp of its own copies them into each stage.
#pragma once
#include "cutlass_ops/sm90/operands.hpp"

namespace cutlass_ops::sm90 {

// Each kind of copies is built for a piece of work, and has load(stage, k). This joins two kinds.
template <class First, class Second> struct Both {
  struct Arguments {
    typename First::Arguments first;
    typename Second::Arguments second;
  };
  First first;
  Second second;

  CUTLASS_DEVICE Both(Arguments const& arguments, Work const& work) : first(arguments.first, work), second(arguments.second, work) {}
  CUTLASS_DEVICE void load(int stage, int k) { first.load(stage, k), second.load(stage, k); }
};

template <class Tile, class A, class B, class Copies> struct AssistedLoads {
  using Tiled = TiledLoads<Tile, A, B>;
  struct Arguments {
    typename Tiled::Arguments tiled;
    typename Copies::Arguments copies;
  };

  CUTLASS_DEVICE static void prefetch_maps(Arguments const& arguments) { Tiled::prefetch_maps(arguments.tiled); }

  CUTLASS_DEVICE void load(Arguments const& arguments, Work const& work, Pipeline<Tile::kStages>& pipeline, Stage<Tile::kStages>& stage) {
    Tiled{}.load(arguments.tiled, work, pipeline, stage);
  }

  CUTLASS_DEVICE static void assist(Arguments const& arguments, Work const& work, Pipeline<Tile::kStages>& pipeline, Stage<Tile::kStages>& stage) {
    Copies copies(arguments.copies, work);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int k = work.k; k < work.end; k += Tile::kK, ++stage) {
      uint64_t* barrier = pipeline.acquire(stage);
      copies.load(stage.index, k);
      cutlass::arch::cpasync_barrier_arrive_noinc(barrier);
    }
  }
};

template <class Tile, class A, class B, class Copies> constexpr bool kIsAssisted<AssistedLoads<Tile, A, B, Copies>> = true;

// The scales, or the zeros, of a tile of A or of B: one for every kSpan of its rows, in each kGroup of K.
template <class Tile, class Element, bool kOfA, int kSpan_, int kGroup, int kOffset> struct Scales {
  using Value = Element;
  static constexpr int kSpan = kSpan_, kCount = (kOfA ? Tile::kM : Tile::kN) / kSpan, kGroups = Tile::kK / kGroup;
  static constexpr int kBranches = Tile::kPairs == (kOfA ? kPairedRows : kPairedColumns) ? 2 : 1;
  static constexpr int kEach = kCount / kBranches, kTurns = (kEach + 31) / 32;

  struct Branch {
    Element const* data;
    Strides strides;
    int first, step;  // A branch may be the second half of the rows that the blocks count, or every other one.
  };
  struct Arguments {
    Branch branches[kBranches];
    Divisor rows, columns;  // of a block
    int last;               // of the blocks along K
  };

  CUTLASS_DEVICE static Element* of(int stage, int group) {
    return reinterpret_cast<Element*>(shared_memory() + kOffset) + (stage * kGroups + group) * kCount;
  }

  Arguments const& arguments;
  int batch, offsets[kBranches][kTurns];

  CUTLASS_DEVICE Scales(Arguments const& arguments, Work const& work) : arguments(arguments), batch(work.batch) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBranches * kTurns; ++i) {
      Branch const& branch = arguments.branches[i / kTurns];
      int row = min((kOfA ? work.row : work.column) + int(i % kTurns * 32 + threadIdx.x % 32) * kSpan, (kOfA ? work.m : work.n) - 1);
      offsets[i / kTurns][i % kTurns] = int(arguments.rows.quotient(unsigned(branch.first + row * branch.step))) * int(cute::get<kRow>(branch.strides));
    }
  }

  CUTLASS_DEVICE void load(int stage, int k) const {
    int lane = threadIdx.x % 32;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      int block = min(int(arguments.columns.quotient(unsigned(k + group * kGroup))), arguments.last);
      unsigned target = cute::cast_smem_ptr_to_uint(of(stage, group) + lane);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kBranches * kTurns; ++i) {
        Branch const& branch = arguments.branches[i / kTurns];
        Element const* source = branch.data + offset_of(branch.strides, batch, 0, block) + offsets[i / kTurns][i % kTurns];
        if (kEach % 32 == 0 || i % kTurns * 32 + lane < kEach) {
          asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target + 4 * (i / kTurns * kEach + i % kTurns * 32)), "l"(source) : "memory");
        }
      }
    }
  }
};

// An operand whose lines are the rows of a matrix that some positions name. A row outside it reads as zeros.
// The lines are the tile's rows if the operand is K-major, and its K otherwise. Eight lanes copy each.
template <class Tile, class A, class B, bool kOfA, class Position> struct GatheredRows {
  using Own = cute::conditional_t<kOfA, A, B>;
  static constexpr int kLines = Own::kBoxBytes / 128, kBoxes = Own::kBytes / Own::kBoxBytes, kTurns = (kLines + 31) / 32;
  static constexpr int kSize = Own::kBytes / Own::kRows / Own::kDepth;
  static_assert(Own::kLineBytes == 128);

  struct Arguments {
    char const* data;
    Position const* positions;
    int64_t stride;
    int rows, columns, pitch;  // of the matrix. The last is in bytes.
  };

  Arguments const& arguments;
  int first, limit, rows[kTurns];

  CUTLASS_DEVICE void look_up(int line) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kTurns; ++i) {
      int own = line + 32 * i + threadIdx.x % 32;
      Position row = own < limit ? arguments.positions[own * arguments.stride] : -1;
      rows[i] = sizeof(Position) == 4 || row == int(row) ? int(row) : -1;
    }
  }

  CUTLASS_DEVICE GatheredRows(Arguments const& arguments, Work const& work)
      : arguments(arguments), first(kOfA ? work.row : work.column), limit(!Own::kIsKMajor ? work.end : kOfA ? work.m : work.n) {
    look_up(Own::kIsKMajor ? first : work.k);
  }

  CUTLASS_DEVICE void load(int stage, int k) {
    int lane = threadIdx.x % 32, column = (Own::kIsKMajor ? k : first) + lane % 8 * 16 / kSize;
    unsigned start = cute::cast_smem_ptr_to_uint(kOfA ? Stages<A, B>::a(stage) : Stages<A, B>::b(stage));
    unsigned targets[2] = {start + swizzled<128>(16 * lane), start + swizzled<128>(512 + 16 * lane)};
    char const* source = arguments.data + int64_t(column) * kSize;
    unsigned heights[kBoxes];
    CUTLASS_PRAGMA_UNROLL
    for (int box = 0; box < kBoxes; ++box) heights[box] = column + box * 128 / kSize < arguments.columns ? arguments.rows : 0;
    int now[kTurns];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kTurns; ++i) now[i] = rows[i];
    if constexpr (!Own::kIsKMajor) look_up(k + Tile::kK);
    CUTLASS_PRAGMA_UNROLL
    for (int line = 0; line < kLines; line += 4) {
      if (Own::kIsKMajor && line % 32 == 0 && first + line >= limit) break;
      unsigned row = __shfl_sync(~0u, now[line / 32], line % 32 + lane / 8);
      CUTLASS_PRAGMA_UNROLL
      for (int box = 0; box < kBoxes; ++box) {
        asm volatile("{ .reg .pred p; setp.ge.u32 p, %2, %3; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
                         targets[line / 4 % 2] + line / 8 * 1024 + box * Own::kBoxBytes),
                     "l"(source + uint64_t(row) * unsigned(arguments.pitch) + 128 * box), "r"(row), "r"(heights[box])
                     : "memory");
      }
    }
  }
};

}  // namespace cutlass_ops::sm90
