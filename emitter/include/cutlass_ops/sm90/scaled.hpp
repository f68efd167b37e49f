// The mainloop for quantised operands.
//
// The tensor cores multiply the codes of one group along K, which is exact. Those partial sums are then scaled and added
// to f32 sums, so no weight is ever rounded. While one warpgroup does that, the other has the tensor cores.
#pragma once
#include "cutlass_ops/sm90/copies.hpp"
#include "cutlass_ops/sm90/mainloop.hpp"

namespace cutlass_ops::sm90 {

// Of A. All but the first are decoded in registers, to B's 16-bit type.
enum Codes { kBothE4m3, kE4m3, kInt8, kUint4 };

// In place of a kind of Scales.
struct Absent {
  using Value = void;
};

// The atom may be narrower than the tile, so that the partial sums take fewer registers.
template <class Tile, class A, class B, Multiply kMultiply, Codes kCodes, class AScales, class Zeros, class BScales, class Atom>
struct ScaledMainloop : MainloopOf<Tile, A, B, float, kMultiply> {
  using Base = MainloopOf<Tile, A, B, float, kMultiply>;
  using Sums = typename Base::Sums;
  static constexpr int kPartials = sizeof(typename Atom::CRegisters) / 4, kChunks = Base::kRegisters / kPartials;
  static constexpr int kGroup = Tile::kK / AScales::kGroups;
  static constexpr int kPiece = kGroup < 64 ? kGroup : 64;  // of K. One is decoded while the one before multiplies.
  using Partials = float[kPartials];

  // A pair of floats whose last place is 1, so that a whole number can be put into their mantissas.
  static constexpr uint32_t kWhole = kMultiply == kToF16 ? 0x64006400 : 0x43004300, kOnes = kMultiply == kToF16 ? 0x3c003c00 : 0x3f803f80;

  template <class... Operands> CUTLASS_DEVICE static void issue(Partials& partials, bool adds, Operands... operands) {
    Base::template issue<Atom>(cute::make_int_sequence<kPartials>{}, partials, adds, operands...);
  }

  CUTLASS_DEVICE static uint32_t from_nibbles(uint32_t word, uint32_t zero) {
    asm("lop3.b32 %0, %0, 0x000f000f, %1, 0xea;" : "+r"(word) : "r"(kWhole));
    if constexpr (kMultiply == kToF16) asm("sub.f16x2 %0, %0, %1;" : "+r"(word) : "r"(zero));
    else asm("sub.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(zero));
    return word;
  }

  // In bf16 only seven bits fit, so the eighth goes into what is taken away.
  CUTLASS_DEVICE static uint32_t from_int8(uint16_t pair) {
    uint32_t wide = __byte_perm(pair, kWhole, 0x5150), result;
    if constexpr (kMultiply == kToF16) asm("sub.f16x2 %0, %1, %2;" : "=r"(result) : "r"(wide ^ 0x00800080), "r"(kWhole | 0x00800080));
    else asm("sub.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(wide & 0xff7fff7f), "r"(wide & 0xff80ff80));
    return result;
  }

  CUTLASS_DEVICE static uint32_t from_e4m3(uint16_t pair) {
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    if constexpr (kMultiply == kToF16) return halves;
    float low, high;
    asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }" : "=f"(low), "=f"(high) : "r"(halves));
    return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
  }

  // A stage is cut into units, each of which is one group along K of one chunk of a block of rows.
  static constexpr int kUnits = AScales::kGroups * Base::kBlocks * kChunks;
  CUTLASS_DEVICE static constexpr int group_of(int unit) { return unit / kChunks / Base::kBlocks; }
  CUTLASS_DEVICE static constexpr int block_of(int unit) { return unit / kChunks % Base::kBlocks; }
  CUTLASS_DEVICE static constexpr int column_of(int unit) { return unit % kChunks * 2 * kPartials; }
  // The first of a warp's 16.
  CUTLASS_DEVICE unsigned row_of(int unit) const { return this->row + block_of(unit) * Tile::Map::kSubtileM + threadIdx.x % 128 / 32 * 16; }

  // What a unit starts from.
  struct Factors {
    uint64_t a, b;
    uint32_t codes[kGroup / (kCodes == kUint4 ? 16 : 4)], zeros[2];
  };

  CUTLASS_DEVICE void fetch(Factors& factors, int unit) const {
    int stage = this->stage.index, k = group_of(unit) * kGroup;
    unsigned bytes = stage * Stages<A, B>::kBytes, lane = threadIdx.x % 32, row = row_of(unit);
    char const* a = Stages<A, B>::a(stage);
    factors.b = Base::moved(Base::template describe<B>(Stages<A, B>::b(0)), bytes + B::offset(column_of(unit), k));
    if constexpr (kCodes == kBothE4m3) {
      factors.a = Base::moved(Base::template describe<A>(Stages<A, B>::a(0) + A::offset(this->row, 0)), bytes + A::offset(block_of(unit) * Tile::Map::kSubtileM, k));
    } else if constexpr (kCodes == kUint4) {
      // 16 bytes of a row hold 32 codes, packed so that each lane of a quad needs one word. Of each 32 columns, a thread
      // gets a word of its first row and then one of its second.
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kGroup / 16; i += 4) {
        unsigned byte = k / 2 + 8 * i + (kGroup > 32 ? lane & 16 : 0);
        auto const& source = *reinterpret_cast<cute::uint128_t const*>(a + swizzled<A::kLineBytes>(A::offset(row + lane % 16, byte)));
        uint32_t* words = factors.codes + i;
        if constexpr (kGroup > 32) cute::SM75_U32x4_LDSM_N::copy(source, words[0], words[1], words[2], words[3]);
        else cute::SM75_U32x2_LDSM_N::copy(source, words[0], words[1]);
      }
      for (int i = 0; i < 2; ++i) {
        if constexpr (cute::is_same_v<typename Zeros::Value, int>) factors.zeros[i] = Zeros::of(stage, group_of(unit))[row + lane / 4 + 8 * i];
        else factors.zeros[i] = 8;
      }
    } else {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kGroup / 4; ++i) {  // An instruction's four registers share the swizzle's arithmetic.
        int own = k + i / 4 * 16;
        char const* first = a + ((row + lane / 4) * 128 + lane / 4 * 16 + lane % 4 * 2 ^ own % 128);
        factors.codes[i] = *reinterpret_cast<uint16_t const*>(first + A::offset(i % 2 * 8, own / 128 * 128 + i % 4 / 2 * 8));
      }
    }
  }

  CUTLASS_DEVICE static uint32_t decoded(Factors const& factors, int i) {
    if constexpr (kCodes == kUint4) return from_nibbles(factors.codes[i / 8 * 2 + i % 2] >> i % 8 / 2 * 4, kWhole + 0x10001 * factors.zeros[i % 2]);
    else return kCodes == kInt8 ? from_int8(factors.codes[i]) : from_e4m3(factors.codes[i]);
  }

  // Left alone, two warpgroups that share a tile would decode at the same time, and then multiply at the same time.
  // Turns gain nothing where there is little to decode.
  static constexpr bool kTakesTurns = Tile::kTeams == 1 && kCodes != kBothE4m3 && (kCodes != kUint4 || Tile::kN >= 64);
  CUTLASS_DEVICE void wait_for_turn() const {
    if constexpr (kTakesTurns) cutlass::arch::NamedBarrier::sync(256, this->row / 64);
  }
  CUTLASS_DEVICE void pass_turn() const {
    if constexpr (kTakesTurns) cutlass::arch::NamedBarrier::arrive(256, 1 - this->row / 64);
  }

  CUTLASS_DEVICE void multiply(Partials& partials, Factors const& factors) const {
    if constexpr (kCodes == kBothE4m3) {
      wait_for_turn();
      cute::warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int k = 0; k < kGroup; k += 32) issue(partials, k > 0, Base::moved(factors.a, A::offset(0, k)), Base::moved(factors.b, B::offset(0, k)));
    } else {
      CUTLASS_PRAGMA_UNROLL
      for (int piece = 0; piece < kGroup; piece += kPiece) {
        uint32_t values[kPiece / 4];
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kPiece / 4; ++i) values[i] = decoded(factors, piece / 4 + i);
        CUTLASS_PRAGMA_UNROLL
        for (uint32_t& value : values) cute::warpgroup_fence_operand(value);
        if (piece == 0) wait_for_turn();
        cute::warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kPiece / 4; i += 4) {
          issue(partials, piece + i > 0, values[i], values[i + 1], values[i + 2], values[i + 3], Base::moved(factors.b, B::offset(0, piece + 4 * i)));
        }
      }
    }
    cute::warpgroup_commit_batch();
  }

  // A unit's scales. A chunk lies in two of B's spans at most, unless each column has its own.
  struct UnitScales {
    float rows[2], first, last;
    float const* columns;
  };

  CUTLASS_DEVICE UnitScales scales_of(int stage, int unit) const {
    float const* rows = AScales::of(stage, group_of(unit)) + row_of(unit) + threadIdx.x % 32 / 4;
    UnitScales scales{{rows[0], rows[8]}};
    if constexpr (kCodes == kBothE4m3) {
      scales.columns = BScales::of(stage, group_of(unit)) + (BScales::kSpan == 1 ? threadIdx.x % 4 * 2 : 0);
      scales.first = scales.columns[column_of(unit) / BScales::kSpan];
      scales.last = scales.columns[(column_of(unit) + 2 * kPartials - 1) / BScales::kSpan];
    }
    return scales;
  }

  // The products of two scales are needed so soon that the compiler would put their loads among the instructions.
  static constexpr bool kIsEarly = kCodes == kBothE4m3 && kUnits <= 2;
  CUTLASS_DEVICE void fetch(UnitScales (&every)[kUnits]) const {
    CUTLASS_PRAGMA_UNROLL
    for (int unit = 0; kIsEarly && unit < kUnits; ++unit) every[unit] = scales_of(this->stage.index, unit);
  }

  // Waits for the partial sums, and adds them times their scales.
  CUTLASS_DEVICE static void promote(Sums& sums, Partials& partials, UnitScales const& scales, int unit) {
    cute::warpgroup_wait<0>();
    CUTLASS_PRAGMA_UNROLL
    for (float& partial : partials) cute::warpgroup_fence_operand(partial);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPartials; ++i) {
      float scale = scales.rows[i / 2 % 2], &sum = sums[block_of(unit)][column_of(unit) / 2 + i];
      if constexpr (kCodes == kBothE4m3) {
        int column = column_of(unit) + i / 4 * 8 + i % 2;
        scale *= BScales::kSpan == 1 ? scales.columns[column] : column / BScales::kSpan == column_of(unit) / BScales::kSpan ? scales.first : scales.last;
      }
      sum = fmaf(partials[i], scale, sum);
    }
  }

  // No 16-bit float holds a code less a zero that is not whole. What that differs from 8 multiplies B's column sums.
  CUTLASS_DEVICE void add_fractions(Sums& sums, Partials& partials, UnitScales scales, uint64_t b, int stage, int unit) const {
    for (int i = 0; i < 2; ++i) scales.rows[i] *= 8 - Zeros::of(stage, group_of(unit))[row_of(unit) + threadIdx.x % 32 / 4 + 8 * i];
    uint32_t ones[4] = {kOnes, kOnes, kOnes, kOnes};
    for (uint32_t& pair : ones) cute::warpgroup_fence_operand(pair);
    cute::warpgroup_arrive();
    CUTLASS_PRAGMA_UNROLL
    for (int k = 0; k < kGroup; k += 16) issue(partials, k > 0, ones[0], ones[1], ones[2], ones[3], Base::moved(b, B::offset(0, k)));
    cute::warpgroup_commit_batch();
    promote(sums, partials, scales, unit);
  }

  // Shared memory is slow to answer while the tensor cores read it. So all that reads it comes while a unit multiplies.
  template <bool> CUTLASS_DEVICE void start(Sums& sums, int, int steps) {
    Base::clear(sums);
    if (steps == 0) return;
    Factors factors;
    UnitScales every[kUnits];
    this->pipeline.wait(this->stage);
    fetch(factors, 0), fetch(every);
    if (this->row > 0) pass_turn();
    CUTLASS_PRAGMA_NO_UNROLL
    for (; steps > 0; --steps) {
      int stage = this->stage.index;
      CUTLASS_PRAGMA_UNROLL
      for (int unit = 0; unit < kUnits; ++unit) {
        bool is_last = unit == kUnits - 1, has_next = !is_last || steps > 1;
        uint64_t b = factors.b;
        Partials partials;
        multiply(partials, factors);
        if (has_next || this->row == 0) pass_turn();
        UnitScales scales = kIsEarly ? every[unit] : scales_of(stage, unit);
        if (is_last) ++this->stage;
        if (is_last && has_next) this->pipeline.wait(this->stage), fetch(every);
        if (has_next || kCodes == kBothE4m3) fetch(factors, (unit + 1) % kUnits);
        promote(sums, partials, scales, unit);
        if constexpr (cute::is_same_v<typename Zeros::Value, float>) add_fractions(sums, partials, scales, b, stage, unit);
      }
      Base::release(this->pipeline, stage);
    }
  }

  CUTLASS_DEVICE void finish(Sums&, int) {}
};

}  // namespace cutlass_ops::sm90
