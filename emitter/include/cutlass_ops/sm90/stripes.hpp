// The schedules of one product or a batch of them. A schedule deals each cluster its pieces of work.
#pragma once
#include "cutlass_ops/sm90/tile.hpp"

namespace cutlass_ops::sm90 {

// What most schedules leave as it is.
struct WholeTiles {
  static constexpr bool kMayBeEmpty = false;   // whether a piece can have no steps
  static constexpr bool kSplits = false;       // whether the blocks of a cluster each take a stretch of one tile's K
  static constexpr bool kReadsGroups = false;  // whether dealing takes a whole warp, and waits for the launch before

  // For a warp, before the block's threads first meet.
  template <class Arguments> CUTLASS_DEVICE static void init(Arguments const&) {}
  template <class Arguments> CUTLASS_DEVICE static Ring ring(Arguments const&, Ring of_whole_tiles) { return of_whole_tiles; }
  // The columns of a piece whose sums this block has in the end.
  template <class Arguments> CUTLASS_DEVICE static Work finished(Arguments const&, Work const& work) { return work; }
  // Between a piece's mainloop and its epilogue.
  template <class Mainloop, class... Any> CUTLASS_DEVICE static void exchange(Any&...) {}
  // For a warp that has nothing else to do.
  template <class Arguments> CUTLASS_DEVICE static void tidy(Arguments const&) {}
};

// Whole tiles, dealt out in turn: stripe by stripe, down one and up the next.
//
// An elastic launch chooses a width that makes the tiles fill whole waves, so one kernel does the work of a dozen.
// Its last columns may be a tail of narrower tiles, which spreads what is left for the last wave over every SM.
template <class Tile, bool kIsElastic> struct Stripes : WholeTiles {
  struct Arguments {
    cute::tuple<int, int, int, int> shape;  // M, N, K and the batches
    int slice;                              // If it is not 0, each batch takes the next so many of K.
    int width, wide, tail_width, tiles_n;   // `wide` of the tiles across have `width`, and the others `tail_width`
    int stages;                             // It and `stage_bytes` fill gaps, so that all this takes three cache lines.
    // These count clusters.
    int64_t count, striped;  // with the tail, and without
    Divisor batch, stripe, breadth, last_breadth, down;
    int length, last_stripe;
    bool is_along_m;
    int stage_bytes;
  };

  CUTLASS_DEVICE static Ring ring(Arguments const& arguments, Ring of_whole_tiles) {
    return kIsElastic ? Ring{arguments.stages, arguments.stage_bytes} : of_whole_tiles;
  }

  CUTLASS_DEVICE static Work tile(Arguments const& arguments, int64_t index) {
    int64_t m, n, batch = 0;
    if (kIsElastic && index >= arguments.striped) {
      n = arguments.down.divide(index, m);
    } else {
      int64_t in_batch, in_stripe, in_line;
      batch = arguments.batch.divide(index, in_batch);
      int stripe = arguments.stripe.divide(in_batch, in_stripe);
      int along = (stripe == arguments.last_stripe ? arguments.last_breadth : arguments.breadth).divide(in_stripe, in_line);
      int across = stripe * int(arguments.breadth.value) + int(in_line);
      if (stripe % 2) along = arguments.length - 1 - along;  // What the stripe before read last is still in L2.
      m = arguments.is_along_m ? along : across, n = arguments.is_along_m ? across : along;
    }
    int row = (int(m) * Tile::kClusterM + Tile::x()) * Tile::Map::kTileM, tile_n = int(n) * Tile::kClusterN + Tile::y();
    int width = kIsElastic ? arguments.width : Tile::Map::kTileN, column = (kIsElastic ? min(tile_n, arguments.wide) : tile_n) * width;
    if (kIsElastic && tile_n >= arguments.wide) width = arguments.tail_width, column += (tile_n - arguments.wide) * width;
    int k = int(batch) * arguments.slice, length = cute::get<2>(arguments.shape) - k;
    if (arguments.slice > 0) length = max(min(length, arguments.slice), 0);
    return {(length + Tile::kK - 1) / Tile::kK, width, row, column, cute::get<0>(arguments.shape), cute::get<1>(arguments.shape),
            int(batch), 0, k, k + length, tile_n, arguments.tiles_n};
  }

  template <class Push> CUTLASS_DEVICE static void deal(Arguments const& arguments, Push push) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int64_t index = Tile::cluster(); index < arguments.count; index += Tile::clusters()) push(tile(arguments, index));
  }
};

// The steps of the first `shared` tiles are spread evenly over the clusters, and the other tiles stay whole. With a
// cluster for each part of each tile, that is serial split-K.
//
// The blocks that share a tile add their sums in the order of K, so the result is always the same. A block waits
// only for earlier ones, so other work on the GPU cannot make it hang. It takes its pieces from the last to the
// first, so the one that another block waits for comes at once.
template <class Tile> struct StreamK : WholeTiles {
  using Order = Stripes<Tile, false>;
  struct Arguments {
    typename Order::Arguments order;
    int shared;
    uint4* sums;
    int* progress;  // how far along K each warp's sums are. They start as zeros, and are left so.
  };

  template <class Push> CUTLASS_DEVICE static void deal(Arguments const& arguments, Push push) {
    int k = cute::get<2>(arguments.order.shape), depth = (k + Tile::kK - 1) / Tile::kK;
    unsigned total = arguments.shared * depth, each = total / Tile::clusters(), longer = total % Tile::clusters();
    auto start_of = [&](uint64_t cluster) { return int(cluster * each + cluster * longer / Tile::clusters()); };
    int first = start_of(Tile::cluster()), end = start_of(Tile::cluster() + 1);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int64_t whole = arguments.shared + Tile::cluster(); end > first || whole < arguments.order.count;) {
      bool is_shared = end > first;
      int index = is_shared ? (end - 1) / depth : whole, start = max(first, index * depth);
      Work work = Order::tile(arguments.order, index);
      if (is_shared) {
        work.steps = end - start, work.slot = index * Tile::kCluster + Tile::rank();
        work.k = (start - index * depth) * Tile::kK, work.end = min(work.k + work.steps * Tile::kK, k);
        end = start;
      } else {
        whole += Tile::clusters();
      }
      push(work);
    }
  }

  CUTLASS_DEVICE static bool is_last(Arguments const& arguments, Work const& work) {
    return work.end == cute::get<2>(arguments.order.shape);
  }
  CUTLASS_DEVICE static Work finished(Arguments const& arguments, Work work) {
    if (!is_last(arguments, work)) work.width = 0;
    return work;
  }

  // Each warp has its own sums and its own counter, so this needs no barrier.
  template <class Mainloop>
  CUTLASS_DEVICE static void exchange(Arguments const& arguments, Work const& work, typename Mainloop::Sums& sums, int thread) {
    using Register = typename Mainloop::Register;
    constexpr int kPerBlock = Mainloop::kRegisters / 4, kWords = Mainloop::kBlocks * kPerBlock;
    int64_t warp = int64_t(work.slot) * Tile::kWarps + thread / 32;
    uint4* words = arguments.sums + warp * kWords * 32 + thread % 32;
    int* progress = arguments.progress + warp;
    if (work.k > 0) {
      for (int reached = 0; reached != work.k;) {
        asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(reached) : "l"(progress) : "memory");
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kWords; ++i) {
        Fragment<Register, 4> others;
        uint4 word = __ldcg(words + 32 * i);
        memcpy(&others, &word, sizeof(word));
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < 4; ++j) Mainloop::add(sums[i / kPerBlock][i % kPerBlock * 4 + j], others[j]);
      }
    }
    bool hands_over = !is_last(arguments, work);
    if (hands_over) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kWords; ++i) {
        uint4 word;
        memcpy(&word, &sums[i / kPerBlock][i % kPerBlock * 4], sizeof(word));
        __stcg(words + 32 * i, word);
      }
    }
    __syncwarp();
    if (thread % 32 == 0 && (hands_over || work.k > 0)) {
      asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(progress), "r"(hands_over ? work.end : 0) : "memory");
    }
  }
};

}  // namespace cutlass_ops::sm90
