// Split-K within a cluster, which takes no workspace and no further launch.
#pragma once
#include "cutlass_ops/sm90/stripes.hpp"

namespace cutlass_ops::sm90 {

// Each cluster has one tile, and each of its blocks a stretch of K. Of an elastic tile the first few blocks then own
// an equal share of the columns each, and any other tile is the first block's. An owner adds the sums in the order of K.
//
// They are sent into its stages, which are free by then. Bulk copies would be no faster, and take longer to start.
template <class Tile, bool kIsElastic> struct ClusterSplitK : WholeTiles {
  using Order = Stripes<Tile, kIsElastic>;
  struct Arguments {
    typename Order::Arguments order;
    int parts, owners, share, shares;  // The last counts those of the whole product.
  };
  struct Meeting {
    cutlass::arch::ClusterBarrier ready;  // The owners' warps arrive on it in every block.
    cutlass::arch::ClusterTransactionBarrier arrived;
  };
  static constexpr bool kMayBeEmpty = true, kSplits = true;
  static_assert(Tile::kCluster == 1 && sizeof(Meeting) == kControlBytes - kScheduleBarriers);

  CUTLASS_DEVICE static int part() { return cute::block_rank_in_cluster(); }
  CUTLASS_DEVICE static Meeting& meeting() { return *reinterpret_cast<Meeting*>(shared_memory() + kScheduleBarriers); }

  CUTLASS_DEVICE static Ring ring(Arguments const& arguments, Ring of_whole_tiles) { return Order::ring(arguments.order, of_whole_tiles); }

  CUTLASS_DEVICE static void init(Arguments const& arguments) {
    if (threadIdx.x % 32 == 0) meeting().ready.init(arguments.owners * Tile::kWarps), meeting().arrived.init(1);
  }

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

  // The first block keeps its share in its registers, where the epilogue expects it. Any other has to move its own too.
  template <class Mainloop>
  CUTLASS_DEVICE static void exchange(Arguments const& arguments, Work const&, typename Mainloop::Sums& sums, int thread) {
    constexpr int kWords = Mainloop::kRegisters / 4, kBlocks = Mainloop::kBlocks, kThreads = Tile::Map::kThreads;
    int each = kIsElastic ? unsigned(arguments.share) / (Tile::kN / kWords) : kWords, size = each * kBlocks * kThreads;
    int own = part(), lane = threadIdx.x % 32;
    uint4* words = reinterpret_cast<uint4*>(shared_memory() + kControlBytes) + thread;
    __syncwarp();
    if (own < arguments.owners) meeting().ready.arrive(lane, lane < arguments.parts);
    meeting().ready.wait(0);

    int owner = 0, place = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int word = 0; word < kWords; ++word) {
      auto there = [&](void* address) { return cute::set_block_rank(cute::cast_smem_ptr_to_uint(address), owner); };
      CUTLASS_PRAGMA_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        uint4 sent, *target = words + (own - (owner == 0)) * size + (place * kBlocks + block) * kThreads;
        memcpy(&sent, &sums[block][4 * word], sizeof(sent));
        if (owner != own && owner < arguments.owners) {
          asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(there(target)),
                       "r"(there(&meeting().arrived)), "r"(sent.x), "r"(sent.y), "r"(sent.z), "r"(sent.w) : "memory");
        }
        if (kIsElastic && owner == own && own > 0 && own < arguments.owners) *target = sent;
      }
      if (++place == each && kIsElastic) place = 0, ++owner;
    }
    if (own >= arguments.owners) return;

    if (thread == 0) meeting().arrived.arrive_and_expect_tx((arguments.parts - 1) * size * sizeof(uint4));
    if (kIsElastic && own > 0) Mainloop::clear(sums);
    meeting().arrived.wait(0);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int sender = own == 0; sender < arguments.parts; ++sender, words += size) {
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
