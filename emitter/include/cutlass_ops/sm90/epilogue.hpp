// Hands a tile's accumulators to the operands, a subtile at a time.
#pragma once
#include "cutlass_ops/sm90/staging.hpp"

namespace cutlass_ops::sm90 {

using fused::Accumulator;
using fused::Input;
using fused::Output;

// A subtile's accumulators, in registers of their own.
//
// The loop over subtiles is unrolled only for a short formula, since each copy of a long one takes time to compile.
// Registers cannot be indexed, so each turn of the loop branches to the moves that fetch the next ones.
template <class Tile, class Mainloop> struct Current {
  using Map = typename Tile::Map;
  using Sum = typename Mainloop::Sum;
  using Register = typename Mainloop::Register;
  using Value = cute::conditional_t<cute::is_same_v<Sum, int>, int, float>;
  static constexpr int kValues = Map::kRows * Map::kColumns, kRegisters = kValues * sizeof(Sum) / 4;
  static constexpr int kBranches = Tile::kPairs == kNoPairs ? 1 : 2, kDown = Map::kTileM / Map::kSubtileM;

  static constexpr int kSets = kBranches + Tile::Shifts::size();

  Register registers[kSets * kRegisters];

  // Of every eight columns, lane t of a quad has 2t and 2t + 1. Other distances than eights therefore take a shuffle.
  template <int kDistance> CUTLASS_DEVICE static Register shifted(Register const (&line)[Mainloop::kRegisters], int own) {
    int target = 8 * (own / 4) + own % 2 + kDistance + 256, lanes = target % 8 / 2, lane = threadIdx.x % 4;
    auto from = [&](int eight) { return line[min(max(eight, 0), Mainloop::kRegisters / 4 - 1) * 4 + (own & 2) + target % 2]; };
    if (lanes == 0) return from(target / 8 - 32);
    return __shfl_sync(~0u, lane >= lanes ? from(target / 8 - 32) : from(target / 8 - 31), (lane + lanes) % 4, 4);
  }

  template <int... kDistances>
  CUTLASS_DEVICE void shift(Register const (&line)[Mainloop::kRegisters], int first, cute::int_sequence<kDistances...>) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRegisters; ++i) {
      int set = 0;
      (move(registers[++set * kRegisters + i], shifted<kDistances>(line, first + i)), ...);
    }
  }

  // The compiler would turn plain moves into a chain of selects over all subtiles.
  CUTLASS_DEVICE static void move(Register& target, Register value) {
    if constexpr (cute::is_same_v<Register, float>) asm volatile("mov.f32 %0, %1;" : "=f"(target) : "f"(value));
    else asm volatile("mov.b32 %0, %1;" : "=r"(target) : "r"(value));
  }

  template <int kSubtile> CUTLASS_DEVICE bool fetch(typename Mainloop::Sums const& sums) {
    constexpr int kBlock = kSubtile % kDown, kFirst = kSubtile / kDown * kRegisters;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBranches * kRegisters; ++i) {
      int branch = i / kRegisters, own = kFirst + i % kRegisters;
      Register value = Tile::kPairs == kPairedRows      ? sums[kBlock + branch * kDown][own]
                       : Tile::kPairs == kPairedColumns ? sums[kBlock][own + branch * Mainloop::kRegisters / 2]
                                                        : sums[kBlock][kBranches * kFirst + i];
      if constexpr (kSubtile == 0) registers[i] = value;
      else move(registers[i], value);
    }
    if constexpr (kSets > kBranches) shift(sums[kBlock], kFirst, typename Tile::Shifts{});
    return true;
  }

  template <int... kSubtile>
  CUTLASS_DEVICE void fetch_after(int subtile, typename Mainloop::Sums const& sums, cute::int_sequence<kSubtile...>) {
    (void)((subtile == kSubtile && fetch<kSubtile + 1>(sums)) || ...);
  }

  CUTLASS_DEVICE Value value(int i) const {
    if constexpr (sizeof(Sum) == 2) return float(Sum::bitcast(registers[i / 2] >> i % 2 * 16));
    else return registers[i];
  }

  CUTLASS_DEVICE void unpack(Fragment<Value, kValues> (&branches)[4]) const {
    CUTLASS_PRAGMA_UNROLL
    for (int branch = 0; branch < kSets; ++branch) {
      CUTLASS_PRAGMA_UNROLL
      for (int v = 0; v < kValues; v += 2) {
        if constexpr (Tile::kPairs == kInterleaved) {
          // Adjacent columns are in one thread already, but lane t of a quad then has pairs t and t + 4 of every
          // eight, where the operands expect 2t and 2t + 1. Two shuffles put that right.
          int lane = threadIdx.x % 4, partner = lane % 2 * 2 + lane / 2, source = v / 4 * 8 + v % 4 + branch;
          Value low = value(source), high = value(source + 4);
          Value first = __shfl_sync(~0u, lane % 2 ? high : low, partner, 4);
          Value second = __shfl_sync(~0u, lane % 2 ? low : high, partner ^ 1, 4);
          branches[branch][v] = lane < 2 ? first : second, branches[branch][v + 1] = lane < 2 ? second : first;
        } else {
          branches[branch][v] = value(branch * kValues + v), branches[branch][v + 1] = value(branch * kValues + v + 1);
        }
      }
    }
  }
};

template <class Tile, class Formula, class... Operands> struct EpilogueOf : fused::Epilogue<Formula, Operands...> {
  using Base = fused::Epilogue<Formula, Operands...>;
  using Map = typename Tile::Map;
  using Barriers = Pipeline<kLoadStages<Map>>;
  using Position = Stage<kLoadStages<Map>>;
  static constexpr int kDown = Map::kTileM / Map::kSubtileM;
  static constexpr bool kHasLoads = ((Operands::kIsStaged && Operands::kIsInput) || ...);
  static constexpr bool kHasStores = ((Operands::kIsStaged && !Operands::kIsInput) || ...);
  static constexpr bool kHasVectors = ((Operands::kHasStorage && Operands::kIsInput && !Operands::kIsStaged) || ...);

  // To the operands, the product ends where a narrowed tile does.
  CUTLASS_DEVICE static Site site(Work const& work, int thread) {
    return {work.m, min(work.n, work.column + work.width), work.row, work.column, work.batch, thread, work.tile_n, work.tiles_n};
  }

  // Those that have any of the product.
  CUTLASS_DEVICE static int subtiles(Work const& work) {
    int columns = work.row < work.m ? max(min(work.n - work.column, work.width), 0) : 0;
    return unsigned(columns + Map::kSubtileN - 1) / Map::kSubtileN * kDown;
  }

  template <bool kInputs, class Operand> CUTLASS_DEVICE static void transfer(Operand const& operand, int stage, unsigned subtile, uint64_t* barrier) {
    if constexpr (Operand::kIsStaged && Operand::kIsInput == kInputs) operand.transfer(stage, Map::corner(0, subtile % kDown, subtile / kDown), barrier);
  }

  template <bool kInputs, class Operand> CUTLASS_DEVICE static void prepare(Operand const& operand) {
    if constexpr (Operand::kIsStaged && Operand::kIsInput == kInputs) operand.prepare();
  }

  // The part of the thread that loads the staged inputs.
  CUTLASS_DEVICE static void load(Barriers& pipeline, Position& stage, int count, Operands... operands) {
    (prepare<true>(operands), ...);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int subtile = 0; subtile < count; ++subtile, ++stage) {
      uint64_t* barrier = pipeline.acquire(stage);
      (transfer<true>(operands, stage.index, subtile, barrier), ...);
      pipeline.full[stage.index].arrive();
    }
  }

  Barriers& pipeline;
  int thread;
  Position loads = Position::for_consumer();
  int store_stage = 0;

  // Before the mainloop, so that the loads hide behind the wait for the team's turn or for the first stage.
  CUTLASS_DEVICE void begin(Operands&... operands) {
    if (thread == 0) (prepare<false>(operands), ...);
    Base::begin_inputs(operands...);
  }

  template <class Mainloop> CUTLASS_DEVICE void store(typename Mainloop::Sums const& sums, int count, Operands&... operands) {
    Current<Tile, Mainloop> current;
    current.template fetch<0>(sums);
    Base::begin_outputs(operands...);
    constexpr bool kReusesStage = kHasStores && kStoreStages<Map> == 1;
    if constexpr (kReusesStage) cute::tma_store_wait<0>();
    if constexpr (Tile::kTeams == 1 && (kHasVectors || kReusesStage)) Map::sync();  // Two teams have just met.
    else __syncwarp();
    constexpr int kUnroll = Tile::kUnrolls ? 64 : 1;
#pragma unroll kUnroll
    for (unsigned index = 0; index < kSubtiles<Map>; ++index) {
      if constexpr (kHasLoads) pipeline.wait(loads);
      fused::Subtile<Map, typename Current<Tile, Mainloop>::Value> subtile{Map::corner(thread, index % kDown, index / kDown), loads.index, store_stage};
      current.unpack(subtile.sums);
      Base::visit(subtile, operands...);
      if constexpr (kHasLoads || kHasStores) cutlass::arch::fence_view_async_shared();
      if constexpr (kHasLoads) pipeline.release(loads.index), ++loads;
      if constexpr (kHasStores) {
        cute::tma_store_wait<0>();  // The barrier then also says that the other stage is free.
        Map::sync();
        if (thread == 0) (transfer<false>(operands, store_stage, index, nullptr), ...), cute::tma_store_arrive();
        __syncwarp();
        store_stage ^= kStoreStages<Map> - 1;
      }
      if (index + 1 == count) break;
      current.fetch_after(index, sums, cute::make_int_sequence<kSubtiles<Map> - 1>{});
    }
    if constexpr (kHasVectors && !kHasStores) Map::sync();  // The next tile's must not replace them yet.
    Base::end(operands...);
  }

  // Before another team or another block gets the buffers.
  CUTLASS_DEVICE static void drain() {
    if constexpr (kHasStores) cute::tma_store_wait<0>();
  }
};

}  // namespace cutlass_ops::sm90
