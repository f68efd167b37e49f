// What TMA cannot load: scales of any strides, and gathered rows. Further warps copy them into each stage.
#pragma once
#include "cutlass_ops/sm90/operands.hpp"

namespace cutlass_ops::sm90 {

// Each kind of copies is built for a piece of work, and has load(stage, k) for kWarps warps. This joins two kinds.
template <class First, class Second> struct Both {
  static constexpr int kWarps = First::kWarps > Second::kWarps ? First::kWarps : Second::kWarps;
  struct Arguments {
    typename First::Arguments first;
    typename Second::Arguments second;
  };
  First first;
  Second second;

  CUTLASS_DEVICE Both(Arguments const& arguments, Work const& work) : first(arguments.first, work), second(arguments.second, work) {}
  CUTLASS_DEVICE void load(int stage, int k) {
    if (First::kWarps == kWarps || threadIdx.x % 128 < 32) first.load(stage, k);
    if (Second::kWarps == kWarps || threadIdx.x % 128 < 32) second.load(stage, k);
  }
};

template <class Tile, class A, class B, class Copies> struct AssistedLoads {
  using Tiled = TiledLoads<Tile, A, B>;
  struct Arguments {
    typename Tiled::Arguments tiled;
    typename Copies::Arguments copies;
  };

  CUTLASS_DEVICE static void prefetch_maps(Arguments const& arguments) { Tiled::prefetch_maps(arguments.tiled); }

  CUTLASS_DEVICE void load(Arguments const& arguments, Work const& work, Producer<Tile>& producer) {
    Tiled{}.load(arguments.tiled, work, producer);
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

template <class Tile, class A, class B, class Copies> constexpr int kAssistants<AssistedLoads<Tile, A, B, Copies>> = Copies::kWarps;

// The scales, or the zeros, of a tile of A or of B: one for every kSpan of its rows, in each kGroup of K.
template <class Tile, class Element, bool kOfA, int kSpan_, int kGroup, int kOffset> struct Scales {
  using Value = Element;
  static constexpr int kWarps = 1, kSpan = kSpan_, kCount = (kOfA ? Tile::kM : Tile::kN) / kSpan, kGroups = Tile::kK / kGroup;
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
  Element const* sources[kBranches];  // for the present block along K
  int offsets[kBranches][kTurns], block;
  unsigned next;  // where the block after it starts

  CUTLASS_DEVICE Scales(Arguments const& arguments, Work const& work)
      : arguments(arguments), block(min(int(arguments.columns.quotient(unsigned(work.k))), arguments.last)),
        next((block + 1) * unsigned(arguments.columns.value)) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBranches * kTurns; ++i) {
      Branch const& branch = arguments.branches[i / kTurns];
      int row = min((kOfA ? work.row : work.column) + int(i % kTurns * 32 + threadIdx.x % 32) * kSpan, (kOfA ? work.m : work.n) - 1);
      offsets[i / kTurns][i % kTurns] = int(arguments.rows.quotient(unsigned(branch.first + row * branch.step))) * int(cute::get<kRow>(branch.strides));
      sources[i / kTurns] = branch.data + offset_of(branch.strides, work.batch, 0, block);
    }
  }

  // It only steps on, since one warp that divided for each group would not keep up.
  CUTLASS_DEVICE void load(int stage, int k) {
    int lane = threadIdx.x % 32;
    CUTLASS_PRAGMA_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      if (unsigned(k + group * kGroup) >= next && block < arguments.last) {
        ++block, next += unsigned(arguments.columns.value);
        for (int i = 0; i < kBranches; ++i) sources[i] += cute::get<kColumn>(arguments.branches[i].strides);
      }
      unsigned target = cute::cast_smem_ptr_to_uint(of(stage, group) + lane);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kBranches * kTurns; ++i) {
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(target + 4 * (i / kTurns * kEach + i % kTurns * 32)),
                     "l"(sources[i / kTurns] + offsets[i / kTurns][i % kTurns]), "r"(int(kEach % 32 == 0 || i % kTurns * 32 + lane < kEach))
                     : "memory");
      }
    }
  }
};

// An operand whose lines are the rows of a matrix that some positions name. A row outside it reads as zeros.
// The lines are the tile's rows if the operand is K-major, and its K otherwise. Eight lanes copy each. One warp could
// not issue them half as fast as the tensor cores take them.
template <class Tile, class A, class B, bool kOfA, class Position> struct GatheredRows {
  using Own = cute::conditional_t<kOfA, A, B>;
  static constexpr int kWarps = 4, kBoxes = Own::kBytes / Own::kBoxBytes, kTurns = Own::kBoxBytes / 128 / 16;
  static constexpr int kSize = Own::kBytes / Own::kRows / Own::kDepth;
  static_assert(Own::kLineBytes == 128);

  struct Arguments {
    char const* data;
    Position const* positions;
    int64_t stride;
    int rows, columns, pitch;  // of the matrix. The last is in bytes.
  };

  Arguments const& arguments;
  int first, limit, held = 0;
  // Along K, a warp's lanes hold its rows for kHeld steps, and those for the next as many are on their way.
  static constexpr int kHeld = 8 / kTurns;
  unsigned rows[Own::kIsKMajor ? kTurns : 2];

  CUTLASS_DEVICE unsigned look_up(int line) const {
    Position row = line < limit ? arguments.positions[line * arguments.stride] : -1;
    return sizeof(Position) == 4 || row == int(row) ? int(row) : -1;
  }
  CUTLASS_DEVICE unsigned look_ahead(int k) const { return look_up(k + threadIdx.x % 32 / 4 * 16 + threadIdx.x % 128 / 32 * 4 + threadIdx.x % 4); }

  CUTLASS_DEVICE GatheredRows(Arguments const& arguments, Work const& work)
      : arguments(arguments), first(kOfA ? work.row : work.column), limit(!Own::kIsKMajor ? work.end : kOfA ? work.m : work.n) {
    if constexpr (Own::kIsKMajor) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kTurns; ++i) rows[i] = look_up(first + 16 * i + threadIdx.x % 128 / 8);
    } else {
      static_assert(kHeld * kTurns == 8);
      rows[1] = look_ahead(work.k);
    }
  }

  CUTLASS_DEVICE void load(int stage, int k) {
    int column = (Own::kIsKMajor ? k : first) + threadIdx.x % 8 * 16 / kSize;
    unsigned target = cute::cast_smem_ptr_to_uint(kOfA ? Stages<A, B>::a(stage) : Stages<A, B>::b(stage)) + swizzled<128>(threadIdx.x % 128 * 16);
    char const* source = arguments.data + int64_t(column) * kSize;
    unsigned now[kTurns];
    if constexpr (!Own::kIsKMajor) {
      if (held == 0) rows[0] = rows[1], rows[1] = look_ahead(k + kHeld * Tile::kK);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kTurns; ++i) now[i] = Own::kIsKMajor ? rows[i] : __shfl_sync(~0u, rows[0], (held + i) * 4 + threadIdx.x % 32 / 8);
    held = (held + kTurns) % 8;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kTurns * kBoxes; ++i) {
      int turn = i / kBoxes, box = i % kBoxes;
      unsigned height = column + box * 128 / kSize < arguments.columns ? arguments.rows : 0;
      asm volatile("{ .reg .pred p; setp.ge.u32 p, %2, %3; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(target + turn * 2048 + box * Own::kBoxBytes),
                   "l"(source + uint64_t(now[turn]) * unsigned(arguments.pitch) + 128 * box), "r"(now[turn]), "r"(height)
                   : "memory");
    }
  }
};

}  // namespace cutlass_ops::sm90
