// The loads of a GEMM's operands, in either major.
#pragma once
#include "cutlass_ops/sm90/tile.hpp"

namespace cutlass_ops::sm90 {

// TMA fills lines that are out of bounds far more slowly than it loads real ones, so a tile's rows past the matrix
// are left out as far as the boxes allow. They keep whatever shared memory held, and their results are never used.
enum Boxes {
  kWholeBoxes,
  kShortLastBox,  // with a second map, whose box has only the rows of the matrix's last one
  kTailBoxes,     // and a third, for the narrower tiles of an elastic kernel's tail
  kRaggedK,       // K can end anywhere
  kNoBoxes,       // for gathered rows, which TMA does not load
};

// One operand's stage. It is a row of boxes along the contiguous axis, each of which has lines of kLine elements.
// kSharing blocks each load a part of every box's lines, and send it to all of them.
template <int kSize, bool kIsKMajor_, int kRows_, int kBranches, int kDepth_, int kLine, int kSharing, Boxes kBoxes> struct Operand {
  static constexpr bool kIsKMajor = kIsKMajor_;
  static constexpr int kRows = kRows_;    // of one branch
  static constexpr int kDepth = kDepth_;  // along K. An element may hold two 4-bit codes.
  static constexpr int kLineBytes = kLine * kSize, kRowBytes = kDepth * kSize;
  static constexpr bool kHasShortLines = kIsKMajor && kDepth < kLine;  // Each still takes a whole one's room.
  static constexpr int kBytes = kBranches * kRows * (kHasShortLines ? kLineBytes : kRowBytes);
  static constexpr int kBoxBytes = (kIsKMajor ? kBranches * kRows : kDepth) * kLineBytes;
  static constexpr int kKinds = kBoxes == kTailBoxes ? 3 : kBoxes == kShortLastBox ? 2 : 1, kMaps = kBranches * kKinds;
  static_assert(kHasShortLines || (kIsKMajor ? kDepth : kRows) % kLine == 0);
  static_assert((kIsKMajor ? kRows : kDepth) % (8 * kSharing) == 0);

  // In bytes, before the swizzle.
  CUTLASS_DEVICE static constexpr unsigned offset(unsigned row, unsigned k) {
    unsigned along = kIsKMajor ? k : row, line = kIsKMajor ? row : k;
    return along / kLine * kBoxBytes + line * kLineBytes + along % kLine * kSize;
  }

  // What one block does for a tile, at each step along K.
  struct Share {
    TensorMap const* map;  // null if it has nothing to load
    int row, real, own;

    CUTLASS_DEVICE Share(TensorMap const* maps, int row, int limit, int width, bool is_tail, int rank) : map(maps), row(row) {
      int part = (kIsKMajor ? width : kDepth) / kSharing;
      own = rank * part, real = max(min(limit - row, width), 0);
      if constexpr (!kIsKMajor) {
        real = (real + kLine - 1) / kLine * kLine;
      } else {
        if constexpr (kBoxes == kWholeBoxes) real = (real + part - 1) / part * part;
        map = real <= own ? nullptr : real < own + part ? maps + 1 : kBoxes == kTailBoxes && is_tail ? maps + 2 : maps;
      }
    }
    CUTLASS_DEVICE int bytes() const { return kBoxes == kNoBoxes ? 0 : real * (kBytes / kRows); }

    // Calls transfer(map, place, x) for each box. Its place is within the stage.
    template <class Transfer> CUTLASS_DEVICE void for_each_box(int k, Transfer transfer) const {
      if (kBoxes == kNoBoxes || (kIsKMajor && map == nullptr)) return;
      CUTLASS_PRAGMA_UNROLL
      for (int along = 0; along < (kIsKMajor ? kDepth : kRows); along += kLine) {
        if (!kIsKMajor && along >= real) break;
        CUTLASS_PRAGMA_UNROLL
        for (int branch = 0; branch < kBranches; ++branch) {
          unsigned place = own * kLineBytes + (kIsKMajor ? offset(branch * kRows, along) : offset(branch * kRows + along, 0));
          transfer(map + branch * kKinds, place, (kIsKMajor ? k : row) + along);
        }
      }
    }
    CUTLASS_DEVICE int line(int k) const { return (kIsKMajor ? row : k) + own; }

    CUTLASS_DEVICE void prefetch(int k, int batch) const {
      if constexpr (kBoxes != kRaggedK) {
        for_each_box(k, [&](TensorMap const* from, unsigned, int x) { cute::SM90_TMA_LOAD_3D::PREFETCH::copy(from, x, line(k), batch); });
      }
    }

    CUTLASS_DEVICE void load(char* stage, uint64_t* barrier, uint16_t blocks, uint64_t hint, int k, int end, int batch) const {
      Ragged ragged(line(k), end, kDepth / kSharing);
      for_each_box(k, [&](TensorMap const* from, unsigned place, int x) {
        auto copy = [&](auto... rest) {
          if constexpr (kSharing == 1) cute::SM90_TMA_LOAD::copy(from, barrier, hint, stage + place, x, rest...);
          else cute::SM90_TMA_LOAD_MULTICAST::copy(from, barrier, blocks, hint, stage + place, x, rest...);
        };
        if constexpr (kBoxes == kRaggedK) copy(ragged.line, ragged.end, int(Ragged::kFar));
        else copy(line(k), batch);
      });
    }
  };
};

// The stages of both operands, which follow the barriers in shared memory.
template <class A, class B> struct Stages {
  static constexpr int kBytes = A::kBytes + B::kBytes;
  CUTLASS_DEVICE static char* a(int index, int bytes = kBytes) { return shared_memory() + kControlBytes + index * bytes; }
  CUTLASS_DEVICE static char* b(int index, int bytes = kBytes) { return a(index, bytes) + A::kBytes; }
};

template <class A, class B> struct OperandMaps {
  TensorMap a[A::kMaps], b[B::kMaps];
};

// The further warps that call the loads' assist().
template <class Loads> constexpr int kAssistants = 0;
// Whether their arguments have `is_beside`.
template <class Loads> constexpr bool kMayRunBeside = false;

// A launch that runs beside the one before may start at once, as that has waited. But it must not end sooner.
CUTLASS_DEVICE void wait_for_operands(bool is_beside) { is_beside ? let_successor_start() : wait_for_predecessor(); }

// The thread that loads the operands. It waits for the launch before only when its first step is ready to go, since
// all that leads there takes half a microsecond.
template <class Tile> struct Producer {
  Pipeline<Tile::kStages>& pipeline;
  bool is_beside, has_started = false;
  Stage<Tile::kStages> stage = Stage<Tile::kStages>::for_producer();

  CUTLASS_DEVICE void start() {
    if (has_started) return;
    // It is alone in its warp, which CuTe's wait does not allow.
    if constexpr (Tile::kCluster > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
    wait_for_operands(is_beside);
    has_started = true;
  }

  // Returns the barrier on which so many bytes are to arrive.
  CUTLASS_DEVICE uint64_t* begin_step(int bytes) {
    uint64_t* barrier = pipeline.acquire(stage);
    pipeline.full[stage.index].arrive_and_expect_tx(bytes);
    start();
    return barrier;
  }
};

template <class Tile, class A, class B> struct TiledLoads {
  using Maps = OperandMaps<A, B>;
  struct Arguments {
    Maps maps;
    uint64_t hint_a;  // how long L2 should keep it
    int width;        // of the tiles before any tail
  };

  CUTLASS_DEVICE static void prefetch_maps(Arguments const& arguments) {
    for (TensorMap const& map : arguments.maps.a) prefetch(map);
    for (TensorMap const& map : arguments.maps.b) prefetch(map);
  }

  CUTLASS_DEVICE void load(Arguments const& arguments, Work const& work, Producer<Tile>& producer) {
    load(arguments.maps, arguments.hint_a, work.width != arguments.width, work.batch, work, producer);
  }

  CUTLASS_DEVICE static void load(Maps const& maps, uint64_t hint_a, bool is_tail, int batch, Work const& work, Producer<Tile>& producer) {
    constexpr int kSpread = Tile::kPairs == kInterleaved ? 2 : 1;
    typename A::Share a(maps.a, work.row, work.m, A::kRows, false, Tile::y());
    typename B::Share b(maps.b, kSpread * work.column, kSpread * work.n, kSpread * work.width, is_tail, Tile::x());
    int bytes = a.bytes() + b.bytes();
    auto in_a = [](int k) { return k / (Tile::kK / A::kDepth); };
    // L2 always has the latest bytes, so this need not wait. Further steps would hold up the first.
    if (!producer.has_started && work.k < work.end) a.prefetch(in_a(work.k), batch), b.prefetch(work.k, batch);
    auto& stage = producer.stage;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int k = work.k; k < work.end; k += Tile::kK, ++stage) {
      uint64_t* barrier = producer.begin_step(bytes);
      a.load(Stages<A, B>::a(stage.index, stage.ring.bytes), barrier, Tile::sharing_a(), hint_a, in_a(k), work.end, batch);
      b.load(Stages<A, B>::b(stage.index, stage.ring.bytes), barrier, Tile::sharing_b(), kNoHint, k, work.end, batch);
    }
  }
};

// For a sum of two products. The second's K follows the first's, which is rounded up to whole steps.
template <class Tile, class A, class B> struct SummedLoads {
  using First = TiledLoads<Tile, A, B>;
  struct Arguments {
    typename First::Arguments first;
    OperandMaps<A, B> second;
    int border;
  };

  CUTLASS_DEVICE static void prefetch_maps(Arguments const& arguments) { First::prefetch_maps(arguments.first); }

  CUTLASS_DEVICE void load(Arguments const& arguments, Work const& work, Producer<Tile>& producer) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int second = 0; second < 2; ++second) {
      Work part = work;
      if (second) part.k = max(work.k - arguments.border, 0), part.end -= arguments.border;
      else part.end = min(work.end, arguments.border);
      First::load(second ? arguments.second : arguments.first.maps, arguments.first.hint_a, work.width != arguments.first.width,
                  work.batch, part, producer);
    }
  }
};

// For lists of matrices: each group has maps of its own, in a table on the device.
template <class Tile, class A, class B> struct ListedLoads {
  struct Arguments {
    OperandMaps<A, B> const* table;
  };
  int acquired = -1;

  CUTLASS_DEVICE static void prefetch_maps(Arguments const&) {}

  CUTLASS_DEVICE void load(Arguments const& arguments, Work const& work, Producer<Tile>& producer) {
    auto const& maps = arguments.table[work.batch];
    if (work.batch != acquired) {
      for (TensorMap const& map : maps.a) acquire(map);
      for (TensorMap const& map : maps.b) acquire(map);
      acquired = work.batch;
    }
    TiledLoads<Tile, A, B>::load(maps, kNoHint, false, 0, work, producer);
  }
};

}  // namespace cutlass_ops::sm90
