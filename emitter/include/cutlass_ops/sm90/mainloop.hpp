// A consumer's loop along K, on CuTe's WGMMA atoms.
#pragma once
#include "cutlass_ops/sm90/operands.hpp"

#include "cute/arch/mma_sm90_desc.hpp"
#include "cute/arch/mma_sm90_gmma.hpp"

namespace cutlass_ops::sm90 {

namespace gmma = cute::SM90::GMMA;

enum Multiply {
  kFromShared,
  kPromoting,    // The tensor cores keep too few bits of an fp8 sum, so each step's is added to an f32 one.
  kToF16,        // The last three take A through registers: int8 to be converted,
  kToBf16,       //
  kTransposing,  // and tf32 that is not K-major, which WGMMA cannot read.
};

// An instruction has at most 256 columns, so a wider tile takes two.
template <class Left, class Right> struct SideBySide {
  using CRegisters = char[sizeof(typename Left::CRegisters) + sizeof(typename Right::CRegisters)];
};

// There is an atom for each width that a launch can give its tiles.
template <class Tile, class A, class B, class Sum_, Multiply kMultiply, class... Atoms> struct MainloopOf {
  using Sum = Sum_;
  using Register = cute::conditional_t<cute::is_same_v<Sum, float>, float, uint32_t>;
  static constexpr int kBlocks = Tile::kBlocks, kRegisters = Tile::kN * sizeof(Sum) / 8;
  using Sums = Register[kBlocks][kRegisters];
  using Barriers = Pipeline<Tile::kStages>;
  static constexpr int kStageBytes = Stages<A, B>::kBytes;
  // An instruction takes 32 bytes of B along K.
  static constexpr int kSlices = B::kRowBytes / 32, kSlice = Tile::kK / kSlices;
  template <class Atom> static constexpr int kColumns = 2 * sizeof(typename Atom::CRegisters) / sizeof(Sum);

  template <class Operand> CUTLASS_DEVICE static uint64_t describe(char const* start) {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.start_address_ = cute::cast_smem_ptr_to_uint(start) >> 4;
    descriptor.bitfield.leading_byte_offset_ = Operand::kIsKMajor ? 1 : Operand::kBoxBytes >> 4;
    descriptor.bitfield.stride_byte_offset_ = 8 * Operand::kLineBytes >> 4;
    descriptor.bitfield.layout_type_ = uint8_t(Operand::kLineBytes == 128  ? gmma::LayoutType::B128
                                               : Operand::kLineBytes == 64 ? gmma::LayoutType::B64 : gmma::LayoutType::B32);
    return descriptor;
  }

  // Only a descriptor's low word holds an address.
  CUTLASS_DEVICE static uint64_t moved(uint64_t descriptor, unsigned bytes) {
    return descriptor >> 32 << 32 | uint32_t(descriptor) + (bytes >> 4);
  }

  // Every block of a cluster may have loaded a part of the stage.
  CUTLASS_DEVICE static void release(Barriers& pipeline, int index) {
    int lane = threadIdx.x % 32;
    if constexpr (kMultiply >= kToF16) __syncwarp();
    if constexpr (Tile::kCluster > 1) pipeline.empty[index].arrive(lane, lane < Tile::kCluster);
    else if (lane == 0) pipeline.empty[index].arrive();
  }

  CUTLASS_DEVICE static void fence(Sums& sums) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBlocks * kRegisters; ++i) cute::warpgroup_fence_operand(sums[i / kRegisters][i % kRegisters]);
  }

  CUTLASS_DEVICE static void clear(Sums& sums) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBlocks * kRegisters; ++i) sums[i / kRegisters][i % kRegisters] = 0;
    fence(sums);
  }

  CUTLASS_DEVICE static void add(Register& sum, Register other) {
    if constexpr (sizeof(Sum) == 2) asm("add.f16x2 %0, %0, %1;" : "+r"(sum) : "r"(other));
    else sum += other;
  }

  // One of the four registers that a thread has of an instruction's A.
  CUTLASS_DEVICE static uint32_t fetch(char const* stage, int row, int k, int index) {
    unsigned lane = threadIdx.x % 32, along = k + (lane % 4 + index / 2 * 4) * kSlice / 8;
    char const* address = stage + swizzled<A::kLineBytes>(A::offset(row + threadIdx.x % 128 / 32 * 16 + lane / 4 + index % 2 * 8, along));
    if constexpr (kMultiply == kTransposing) {
      return *reinterpret_cast<uint32_t const*>(address);
    } else {
      // Each byte goes into the mantissa of a float whose last place is 1, and what that adds is taken away.
      uint32_t pair = __byte_perm(*reinterpret_cast<uint16_t const*>(address), 0, 0x4140), result;
      if constexpr (kMultiply == kToF16) {
        asm("sub.f16x2 %0, %1, %2;" : "=r"(result) : "r"(pair ^ 0x64806480), "r"(0x64806480));
      } else {
        asm("sub.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(pair & 0x007f007f | 0x43004300), "r"(pair & 0x00800080 | 0x43004300));
      }
      return result;
    }
  }

  // A narrower instruction takes the same descriptors, and the first of the same accumulators.
  template <class Atom, int... kIndices, class... Factors>
  CUTLASS_DEVICE static void issue(cute::int_sequence<kIndices...>, Register* sums, bool adds, Factors... factors) {
    Atom::fma(factors..., sums[kIndices]..., gmma::ScaleOut(adds));
  }

  template <class Atom> CUTLASS_DEVICE static void issue(Atom, Register* sums, bool adds, uint64_t a, uint64_t b) {
    issue<Atom>(cute::make_int_sequence<sizeof(typename Atom::CRegisters) / 4>{}, sums, adds, a, b);
  }
  template <class Left, class Right> CUTLASS_DEVICE static void issue(SideBySide<Left, Right>, Register* sums, bool adds, uint64_t a, uint64_t b) {
    issue(Left{}, sums, adds, a, b);
    issue(Right{}, sums + sizeof(typename Left::CRegisters) / 4, adds, a, moved(b, B::offset(kColumns<Left>, 0)));
  }

  template <class Atom> CUTLASS_DEVICE static void from_shared(Sums& sums, uint64_t a, uint64_t b, bool adds) {
    cute::warpgroup_arrive();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSlices * kBlocks; ++i) {
      int k = i / kBlocks * kSlice, block = i % kBlocks;
      issue(Atom{}, sums[block], adds || k > 0, moved(a, A::offset(block * Tile::Map::kSubtileM, k)), moved(b, B::offset(0, k)));
    }
    cute::warpgroup_commit_batch();
  }

  // Half of a step, so that its registers can be filled while the other half multiplies.
  template <class Atom, int kHalf> CUTLASS_DEVICE static void from_registers(Sums& sums, char const* a, int row, uint64_t b, bool adds) {
    constexpr int kCount = kSlices / 2 * kBlocks;
    uint32_t values[kCount][4];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) {
      int k = (kHalf * kCount + i / 4) / kBlocks * kSlice;
      values[i / 4][i % 4] = fetch(a, row + i / 4 % kBlocks * Tile::Map::kSubtileM, k, i % 4);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) cute::warpgroup_fence_operand(values[i / 4][i % 4]);
    cute::warpgroup_arrive();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      int k = (kHalf * kCount + i) / kBlocks * kSlice;
      issue<Atom>(cute::make_int_sequence<sizeof(typename Atom::CRegisters) / 4>{}, sums[i % kBlocks], adds || k > 0,
                  values[i][0], values[i][1], values[i][2], values[i][3], moved(b, B::offset(0, k)));
    }
    cute::warpgroup_commit_batch();
  }

  Barriers& pipeline;
  int row;  // the warpgroup's first
  Stage<Tile::kStages> stage = Stage<Tile::kStages>::for_consumer();
  int last = 0;

  template <class Atom> CUTLASS_DEVICE bool multiply(Sums& sums, int width, int steps) {
    if (sizeof...(Atoms) > 1 && width != kColumns<Atom>) return false;
    uint64_t first_a = describe<A>(Stages<A, B>::a(0) + A::offset(row, 0)), first_b = describe<B>(Stages<A, B>::b(0));
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < steps; ++step, last = stage.index, ++stage) {
      uint64_t a = moved(first_a, stage.index * stage.ring.bytes), b = moved(first_b, stage.index * stage.ring.bytes);
      pipeline.wait(stage);
      if constexpr (kMultiply == kPromoting) {
        Sums partial;
        from_shared<Atom>(partial, a, b, false);
        cute::warpgroup_wait<0>();
        fence(partial);
        release(pipeline, stage.index);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kBlocks * kRegisters; ++i) sums[i / kRegisters][i % kRegisters] += partial[i / kRegisters][i % kRegisters];
      } else {
        if constexpr (kMultiply == kFromShared) from_shared<Atom>(sums, a, b, step > 0);
        else from_registers<Atom, 0>(sums, Stages<A, B>::a(stage.index, stage.ring.bytes), row, b, step > 0);
        cute::warpgroup_wait<1>();
        if (step > 0) release(pipeline, last);
        if constexpr (kMultiply != kFromShared) {
          from_registers<Atom, 1>(sums, Stages<A, B>::a(stage.index, stage.ring.bytes), row, b, true);
          cute::warpgroup_wait<1>();
        }
      }
    }
    return true;
  }

  // Issues all of a tile's instructions. The last ones are still running when it returns.
  template <bool kMayBeEmpty> CUTLASS_DEVICE void start(Sums& sums, int width, int steps) {
    if constexpr (kMayBeEmpty || kMultiply == kPromoting) clear(sums);
    (multiply<Atoms>(sums, width, steps) || ...);
  }

  CUTLASS_DEVICE void finish(Sums& sums, int steps) {
    if constexpr (kMultiply != kPromoting) {
      cute::warpgroup_wait<0>();
      fence(sums);
      if (steps > 0) release(pipeline, last);
    }
  }
};

}  // namespace cutlass_ops::sm90
