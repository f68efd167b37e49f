// The Hopper kernel: persistent and warp-specialised, on CUTLASS's instruction-level headers.
//
// In the first warpgroup, one warp deals out the work, one loads the operands, one the epilogue's inputs, and one
// copies what TMA cannot. The next two warpgroups multiply and store, and a fourth may gather rows. A Schedule, a way of
// Loads and a Mainloop make it any kind of product.
#pragma once
#include "cutlass_ops/sm90/epilogue.hpp"
#include "cutlass_ops/sm90/mainloop.hpp"
#include "cutlass_ops/sm90/stripes.hpp"

#include "cutlass/arch/reg_reconfig.h"

namespace cutlass_ops::sm90 {

// From the warp that deals out the work to the others, each of which reads every piece.
struct Queue {
  static constexpr int kLength = 4;
  using Position = Stage<kLength>;
  Work pieces[kLength];
  Pipeline<kLength> pipeline;

  CUTLASS_DEVICE void push(Position& position, Work const& work) {
    if (threadIdx.x % 32 == 0) {
      pipeline.acquire(position);
      pieces[position.index] = work;
      pipeline.full[position.index].arrive();
    }
    __syncwarp();
    ++position;
  }

  // For a whole warp, or else for one thread. False after the last piece.
  template <bool kIsWarp> CUTLASS_DEVICE bool pop(Position& position, Work& work) {
    pipeline.wait(position);
    work = pieces[position.index];
    if constexpr (kIsWarp) {
      pipeline.release(position.index);
      // Unless the compiler sees that all lanes take the same branches, it makes each WGMMA wait for the one before.
      work.steps = __shfl_sync(~0u, work.steps, 0), work.width = __shfl_sync(~0u, work.width, 0);
    } else {
      pipeline.empty[position.index].arrive();
    }
    ++position;
    return work.steps >= 0;
  }
};

// The two teams of ping-pong take turns, at the tensor cores and at the epilogue's buffers.
template <int kTeams, int kFirstBarrier> struct Turns {
  CUTLASS_DEVICE static void wait(int team) {
    if constexpr (kTeams > 1) cutlass::arch::NamedBarrier::sync(256, kFirstBarrier + team);
  }
  CUTLASS_DEVICE static void pass(int team) {
    if constexpr (kTeams > 1) cutlass::arch::NamedBarrier::arrive(256, kFirstBarrier + 1 - team);
  }
};

template <class Tile, class Schedule, class Loads, class Mainloop, class Formula, class... Operands> struct Gemm {
  using Epilogue = EpilogueOf<Tile, Formula, Operands...>;
  using Dealing = typename Schedule::Arguments;
  using Multiplying = Turns<Tile::kTeams, 0>;
  using Storing = Turns<Tile::kTeams, 2>;

  struct Control {
    Queue queue;
    typename Mainloop::Barriers stages;
    typename Epilogue::Barriers inputs;
  };
  static_assert(sizeof(Control) <= kScheduleBarriers);
  static constexpr bool kHasCluster = Tile::kCluster > 1 || Schedule::kSplits, kHasFourth = kAssistants<Loads> == 4;
  static constexpr int kSpare = sizeof(typename Mainloop::Sums) > 128 * 4 ? 32 : 40;  // registers, for two warpgroups that only load

  CUTLASS_DEVICE static Control& control() { return *reinterpret_cast<Control*>(shared_memory()); }

  CUTLASS_DEVICE static Ring ring(Dealing const& schedule) { return Schedule::ring(schedule, {Tile::kStages, Mainloop::kStageBytes}); }
  CUTLASS_DEVICE static int subtiles(Dealing const& schedule, Work const& work) {
    return Epilogue::subtiles(Schedule::finished(schedule, work));
  }
  CUTLASS_DEVICE static Site site(Dealing const& schedule, Work const& work, int thread) {
    return Epilogue::site(Schedule::finished(schedule, work), thread);
  }

  CUTLASS_DEVICE static void deal(Dealing const& schedule) {
    auto position = Queue::Position::for_producer();
    Schedule::deal(schedule, [&](Work const& work) { control().queue.push(position, work); });
    control().queue.push(position, {-1});
  }

  // It works out its own pieces where one thread can, which is sooner than the queue would bring the first.
  CUTLASS_DEVICE static void load_operands(Dealing const& schedule, typename Loads::Arguments const& factors, bool is_beside) {
    Producer<Tile> producer{control().stages, is_beside};
    producer.stage.ring = ring(schedule);
    Loads loads;
    if constexpr (Schedule::kReadsGroups) {
      producer.start();
      auto position = Queue::Position::for_consumer();
      for (Work work; control().queue.template pop<false>(position, work);) loads.load(factors, work, producer);
    } else {
      Schedule::deal(schedule, [&](Work const& work) { loads.load(factors, work, producer); });
    }
    // The other blocks of the cluster still arrive on this one's barriers.
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; Tile::kCluster > 1 && i < producer.stage.ring.stages; ++i, ++producer.stage) control().stages.acquire(producer.stage);
  }

  CUTLASS_DEVICE static void assist(typename Loads::Arguments const& factors) {
    auto position = Queue::Position::for_consumer();
    auto stage = Stage<Tile::kStages>::for_producer();
    for (Work work; control().queue.template pop<true>(position, work);) Loads::assist(factors, work, control().stages, stage);
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  CUTLASS_DEVICE static void load_inputs(Dealing const& schedule, typename Operands::Arguments const&... arguments) {
    auto position = Queue::Position::for_consumer();
    auto stage = Epilogue::Position::for_producer();
    for (Work work; control().queue.template pop<false>(position, work);) {
      Epilogue::load(control().inputs, stage, subtiles(schedule, work), Operands(arguments, site(schedule, work, 0), 0)...);
    }
  }

  CUTLASS_DEVICE static void compute(Dealing const& schedule, Work const& work, int team, Mainloop& mainloop, Epilogue& epilogue, Operands... operands) {
    int count = __shfl_sync(~0u, subtiles(schedule, work), 0);
    if (count > 0) epilogue.begin(operands...);
    typename Mainloop::Sums sums;
    // The first instruction ignores what they hold, but unless they are set, ptxas keeps them to the epilogue's end.
    if constexpr ((Operands::kEndsWithStores || ...)) Mainloop::clear(sums);
    Multiplying::wait(team);
    mainloop.template start<Schedule::kMayBeEmpty>(sums, work.width, work.steps);
    Multiplying::pass(team);
    mainloop.finish(sums, work.steps);
    Schedule::template exchange<Mainloop>(schedule, work, sums, epilogue.thread);
    Storing::wait(team);
    if (count > 0) epilogue.template store<Mainloop>(sums, count, operands...);
    if constexpr (Tile::kTeams > 1) Epilogue::drain();
    Storing::pass(team);
  }

  CUTLASS_DEVICE static void consume(int warpgroup, Dealing const& schedule, typename Operands::Arguments const&... arguments) {
    int team = Tile::kTeams > 1 ? warpgroup : 0, thread = (threadIdx.x - 128) % Tile::Map::kThreads;
    Mainloop mainloop{control().stages, Tile::kTeams > 1 ? 0 : 64 * warpgroup};
    mainloop.stage.ring = ring(schedule);
    Epilogue epilogue{{}, control().inputs, thread};
    auto position = Queue::Position::for_consumer();
    if (team == 1) Multiplying::pass(team), Storing::pass(team);
    for (Work work; control().queue.template pop<true>(position, work);) {
      if ((position.index + 1) % Tile::kTeams == team) {
        compute(schedule, work, team, mainloop, epilogue, Operands(arguments, site(schedule, work, thread), team)...);
      } else {
        mainloop.stage.skip(work.steps);
        if constexpr (Epilogue::kHasLoads) epilogue.loads.skip(subtiles(schedule, work));
      }
    }
    Epilogue::drain();
  }

  CUTLASS_DEVICE static void run(Dealing const& schedule, typename Loads::Arguments const& factors, typename Operands::Arguments const&... arguments) {
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    bool is_beside = false;
    if constexpr (kMayRunBeside<Loads>) is_beside = factors.is_beside;
    if (warp == 1) control().inputs.init(Tile::kWarps), Schedule::init(schedule);
    if (warp == 2) control().queue.pipeline.init(8 + Schedule::kReadsGroups + Epilogue::kHasLoads + kAssistants<Loads>);
    if (warp == 3) control().stages.init(Tile::kWarps * Tile::kCluster, 1 + 32 * kAssistants<Loads>);
    cutlass::arch::fence_barrier_init();
    if constexpr (kHasCluster) cute::cluster_arrive_relaxed();
    __syncthreads();

    if (warp < 4) {
      cutlass::arch::warpgroup_reg_dealloc<kHasFourth ? kSpare : 40>();
      if (warp == 0) {
        if (cute::elect_one_sync()) load_operands(schedule, factors, is_beside);
        return;
      }
      if (warp == 2) deal(schedule);
      if constexpr (kHasCluster) cute::cluster_wait();
      wait_for_operands(is_beside);
      if constexpr (Epilogue::kHasLoads) {
        if (warp == 1 && cute::elect_one_sync()) load_inputs(schedule, arguments...);
      }
      if constexpr (kAssistants<Loads> == 1) {
        if (warp == 3) assist(factors);
      }
      if (warp == 3) Schedule::tidy(schedule);
      if (is_beside && warp == 3 && blockIdx.x == 0) wait_for_predecessor();
    } else if (kHasFourth && warp >= 12) {
      if constexpr (kHasFourth) {
        cutlass::arch::warpgroup_reg_dealloc<kSpare>();
        if constexpr (kHasCluster) cute::cluster_wait();
        wait_for_operands(is_beside);
        assist(factors);
      }
    } else {
      if (warp == 4 && cute::elect_one_sync()) Loads::prefetch_maps(factors);
      cutlass::arch::warpgroup_reg_alloc<kHasFourth ? 256 - kSpare : 232>();
      if constexpr (kHasCluster) cute::cluster_wait();
      wait_for_operands(is_beside);
      consume(warp / 4 - 1, schedule, arguments...);
    }
  }
};

}  // namespace cutlass_ops::sm90
