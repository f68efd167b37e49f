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

  template <class... Factors> CUTLASS_DEVICE static void issue(Partials& partials, bool adds, Factors... factors) {
    Base::template issue<Atom>(cute::make_int_sequence<kPartials>{}, partials, adds, factors...);
  }

  CUTLASS_DEVICE static uint32_t from_nibbles(uint32_t word, uint32_t zero) {
    asm("lop3.b32 %0, %0, 0x000f000f, %1, 0xea;" : "+r"(word) : "r"(kWhole));
    if constexpr (kMultiply == kToF16) asm("sub.f16x2 %0, %0, %1;" : "+r"(word) : "r"(zero));
    else asm("sub.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(zero));
    return word;
  }

  CUTLASS_DEVICE static uint32_t from_e4m3(uint16_t pair) {
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    if constexpr (kMultiply == kToF16) return halves;
    float low, high;
    asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }" : "=f"(low), "=f"(high) : "r"(halves));
    return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
  }

  // 16 bytes of a 4-bit row hold 32 codes, packed so that each lane of a quad needs one word. Of each 32 columns, a
  // thread gets a word of its first row and then one of its second.
  CUTLASS_DEVICE static void load_words(uint32_t (&words)[kGroup / 16], char const* a, int row, int k) {
    unsigned lane = threadIdx.x % 32, line = row + threadIdx.x % 128 / 32 * 16 + lane % 16;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kGroup / 16; i += 4) {
      unsigned byte = k / 2 + 8 * i + (kGroup > 32 ? lane & 16 : 0);
      auto const& source = *reinterpret_cast<cute::uint128_t const*>(a + swizzled<A::kLineBytes>(A::offset(line, byte)));
      if constexpr (kGroup > 32) cute::SM75_U32x4_LDSM_N::copy(source, words[i], words[i + 1], words[i + 2], words[i + 3]);
      else cute::SM75_U32x2_LDSM_N::copy(source, words[0], words[1]);
    }
  }

  CUTLASS_DEVICE static void decode_and_multiply(Partials& partials, char const* a, int row, uint64_t b, int k, uint32_t const (&zeros)[2]) {
    uint32_t words[kGroup / 16];
    if constexpr (kCodes == kUint4) load_words(words, a, row, k);
    CUTLASS_PRAGMA_UNROLL
    for (int piece = 0; piece < kGroup; piece += kPiece) {
      uint32_t values[kPiece / 16][4];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kPiece / 4; ++i) {
        int own = piece + i / 4 * 16;
        uint32_t& value = values[i / 4][i % 4];
        if constexpr (kCodes == kUint4) value = from_nibbles(words[own / 32 * 2 + i % 2] >> i % 8 / 2 * 4, zeros[i % 2]);
        else if constexpr (kCodes == kInt8) value = Base::fetch(a, row, k + own, i % 4);
        else value = from_e4m3(*reinterpret_cast<uint16_t const*>(Base::locate(a, row, k + own, i % 4)));
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kPiece / 4; ++i) cute::warpgroup_fence_operand(values[i / 4][i % 4]);
      cute::warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kPiece / 16; ++i) {
        issue(partials, piece + i > 0, values[i][0], values[i][1], values[i][2], values[i][3], Base::moved(b, B::offset(0, k + piece + 16 * i)));
      }
    }
  }

  // Waits for the partial sums, and adds them times the scales of their rows and of their columns.
  template <class Column> CUTLASS_DEVICE static void promote(float* sums, Partials& partials, float const (&rows)[2], Column column) {
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPartials; ++i) cute::warpgroup_fence_operand(partials[i]);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPartials; ++i) sums[i] = fmaf(partials[i], rows[i / 2 % 2] * column(i / 4 * 8 + i % 2), sums[i]);
  }

  CUTLASS_DEVICE void add_group(float* sums, uint64_t a, uint64_t b, int group, int block, int chunk) const {
    int stage = this->stage.index, k = group * kGroup, row = this->row + block * Tile::Map::kSubtileM;
    int own = row + Tile::Map::corner(threadIdx.x % 128, 0, 0).row;
    float rows[2] = {AScales::of(stage, group)[own], AScales::of(stage, group)[own + 8]};
    b = Base::moved(b, B::offset(2 * kPartials * chunk, 0));
    Partials partials;
    if constexpr (kCodes == kBothE4m3) {
      float const* columns = BScales::of(stage, group) + (BScales::kSpan == 1 ? threadIdx.x % 4 * 2 : 0);
      float first = columns[2 * kPartials * chunk / BScales::kSpan], last = columns[(2 * kPartials * (chunk + 1) - 1) / BScales::kSpan];
      cute::warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kGroup; i += 32) {
        issue(partials, i > 0, Base::moved(a, A::offset(block * Tile::Map::kSubtileM, k + i)), Base::moved(b, B::offset(0, k + i)));
      }
      promote(sums, partials, rows, [&](int j) { return BScales::kSpan == 1 ? columns[2 * kPartials * chunk + j] : j < BScales::kSpan ? first : last; });
    } else {
      uint32_t zeros[2] = {kWhole + 0x80008, kWhole + 0x80008};
      if constexpr (cute::is_same_v<typename Zeros::Value, int>) {
        for (int i = 0; i < 2; ++i) zeros[i] = kWhole + 0x10001 * Zeros::of(stage, group)[own + 8 * i];
      }
      decode_and_multiply(partials, Stages<A, B>::a(stage), row, b, k, zeros);
      promote(sums, partials, rows, [](int) { return 1.f; });
      if constexpr (cute::is_same_v<typename Zeros::Value, float>) {
        // No 16-bit float holds a code less such a zero. What it differs from 8 multiplies the sums of B's columns.
        for (int i = 0; i < 2; ++i) rows[i] *= 8 - Zeros::of(stage, group)[own + 8 * i];
        uint32_t ones[4] = {kOnes, kOnes, kOnes, kOnes};
        for (uint32_t& pair : ones) cute::warpgroup_fence_operand(pair);
        cute::warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kGroup; i += 16) issue(partials, i > 0, ones[0], ones[1], ones[2], ones[3], Base::moved(b, B::offset(0, k + i)));
        promote(sums, partials, rows, [](int) { return 1.f; });
      }
    }
  }

  template <bool> CUTLASS_DEVICE void start(Sums& sums, int, int steps) {
    Base::clear(sums);
    uint64_t first_a = Base::template describe<A>(Stages<A, B>::a(0) + A::offset(this->row, 0));
    uint64_t first_b = Base::template describe<B>(Stages<A, B>::b(0));
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < steps; ++step, ++this->stage) {
      unsigned bytes = this->stage.index * Stages<A, B>::kBytes;
      this->pipeline.wait(this->stage);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < AScales::kGroups * Base::kBlocks * kChunks; ++i) {
        int chunk = i % kChunks, block = i / kChunks % Base::kBlocks;
        add_group(sums[block] + chunk * kPartials, Base::moved(first_a, bytes), Base::moved(first_b, bytes), i / kChunks / Base::kBlocks, block, chunk);
      }
      Base::release(this->pipeline, this->stage.index);
    }
  }

  CUTLASS_DEVICE void finish(Sums&, int) {}
};

}  // namespace cutlass_ops::sm90
