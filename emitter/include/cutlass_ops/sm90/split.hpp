// Split-K within a cluster, which takes no workspace and no further launch.
#pragma once
#include "cutlass_ops/sm90/stripes.hpp"

namespace cutlass_ops::sm90 {

// Each cluster has one tile, and each of its blocks a stretch of K. Of an elastic tile the first few blocks then own
// an equal share of the columns each, and any other tile is the first block's. An owner adds the sums in the order of K.
//
// They travel between the stages, which are free by then, as bulk copies: a store for each word is twice as slow.
template <class Tile, bool kIsElastic> struct ClusterSplitK : WholeTiles {
  using Order = Stripes<Tile, kIsElastic>;
  struct Arguments {
    typename Order::Arguments order;
    int parts, owners, share, shares;  // The last counts those of the whole product.
  };
  struct Meeting {
    cutlass::arch::ClusterBarrier ready, received;  // The owners arrive on these in every block.
    cutlass::arch::ClusterTransactionBarrier arrived;
  };
  static constexpr bool kMayBeEmpty = true, kSplits = true;
  static_assert(Tile::kCluster == 1 && sizeof(Meeting) == kControlBytes - kScheduleBarriers);

  CUTLASS_DEVICE static int part() { return cute::block_rank_in_cluster(); }
  CUTLASS_DEVICE static Meeting& meeting() { return *reinterpret_cast<Meeting*>(shared_memory() + kScheduleBarriers); }

  CUTLASS_DEVICE static void init(Arguments const& arguments) {
    if (threadIdx.x % 32 == 0) meeting().ready.init(arguments.owners), meeting().received.init(arguments.owners), meeting().arrived.init(1);
  }

  // A block has to stay until its sums have been read.
  CUTLASS_DEVICE static void tidy(Arguments const&) { meeting().received.wait(0); }

  template <class Push> CUTLASS_DEVICE static void deal(Arguments const& arguments, Push push) {
    Work work = Order::tile(arguments.order, cute::cluster_id_in_grid().x);
    unsigned steps = work.steps, first = steps * part() / arguments.parts, last = steps * (part() + 1) / arguments.parts;
    work.steps = last - first, work.end = min(work.k + last * Tile::kK, unsigned(work.end)), work.k += first * Tile::kK;
    push(work);
  }

  CUTLASS_DEVICE static Work finished(Arguments const& arguments, Work work) {
    if constexpr (kIsElastic) {
      work.width = arguments.share, work.column += part() * arguments.share;
      work.tile_n = work.tile_n * arguments.owners + part(), work.tiles_n = arguments.shares;
    }
    if (part() >= arguments.owners) work.width = 0;
    return work;
  }

  // An owner's stages hold a share from each other block, and then its own sums. The first keeps its share of those in
  // its registers, where the epilogue expects it.
  template <class Mainloop>
  CUTLASS_DEVICE static void exchange(Arguments const& arguments, Work const&, typename Mainloop::Sums& sums, int thread) {
    constexpr int kWords = Mainloop::kRegisters / 4, kBlocks = Mainloop::kBlocks, kThreads = Tile::Map::kThreads;
    int each = kIsElastic ? unsigned(arguments.share) / (Tile::kN / kWords) : kWords, size = each * kBlocks * kThreads;
    int parts = arguments.parts, owners = arguments.owners, own = part();
    uint4* incoming = reinterpret_cast<uint4*>(shared_memory() + kControlBytes);
    uint4* outgoing = incoming + (own < owners ? parts - 1 - (own == 0) : 0) * size;

    Tile::Map::sync();
    if (own < owners) meeting().ready.arrive(thread, thread < parts);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kWords * kBlocks; ++i) {
      uint4 word;
      memcpy(&word, &sums[i % kBlocks][i / kBlocks * 4], sizeof(word));
      if (i / kBlocks >= (own == 0 ? each : 0) && i / kBlocks < owners * each) outgoing[i * kThreads + thread] = word;
    }
    cutlass::arch::fence_view_async_shared();
    Tile::Map::sync();
    if (thread < 32) meeting().ready.wait(0);
    if (thread < owners && thread != own) {
      auto there = [&](void* address) { return cute::set_block_rank(cute::cast_smem_ptr_to_uint(address), thread); };
      asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(there(incoming + (own - (own > thread)) * size)),
                   "r"(cute::cast_smem_ptr_to_uint(outgoing + thread * size)), "r"(size * 16), "r"(there(&meeting().arrived)) : "memory");
    }
    __syncwarp();
    if (own >= owners) return;

    if (thread == 0) meeting().arrived.arrive_and_expect_tx((parts - 1) * size * 16);
    if (kIsElastic && own > 0) Mainloop::clear(sums);
    meeting().arrived.wait(0);
    meeting().received.arrive(thread, thread < parts);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int sender = own == 0; sender < parts; ++sender) {
      uint4 const* words = (sender == own ? outgoing + own * size : incoming + (sender - (sender > own)) * size) + thread;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kWords * kBlocks; ++i) {
        if (i % (4 * kBlocks) == 0 && i / kBlocks >= each) break;
        Fragment<typename Mainloop::Register, 4> others;
        uint4 word = i / kBlocks < each ? words[i * kThreads] : uint4{};
        memcpy(&others, &word, sizeof(word));
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < 4; ++j) Mainloop::add(sums[i % kBlocks][i / kBlocks * 4 + j], others[j]);
      }
    }
  }
};

}  // namespace cutlass_ops::sm90
