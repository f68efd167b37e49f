// Element types without CUTLASS or CUDA's headers, which would take longer to parse than a small kernel to compile.
#pragma once
#include "cutlass_ops/common/base.hpp"
#include "cutlass_ops/common/casts.hpp"

namespace cutlass_ops::elementwise {

using s8 = signed char;
using u8 = unsigned char;
using s16 = short;
using s32 = int;
using s64 = long long;
using f32 = float;
using f64 = double;

struct f16 {
  unsigned short bits;
  f16() = default;
  __device__ explicit f16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct bf16 {
  unsigned short bits;
  bf16() = default;
  __device__ explicit bf16(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

// The upper byte of an f16.
struct e5m2 {
  unsigned char bits;
  e5m2() = default;
  __device__ explicit e5m2(float x) : bits(f16(round_to_e5m2(x)).bits >> 8) {}
  __device__ operator float() const {
    f16 wide;
    wide.bits = bits << 8;
    return wide;
  }
};

// An f16 that is 256 times smaller has the same exponent and mantissa, one bit further down.
struct e4m3 {
  unsigned char bits;
  e4m3() = default;
  __device__ explicit e4m3(float x) {
    unsigned wide = f16(round_to_e4m3(x) / 256).bits;
    bits = (wide >> 8 & 0x80) | (wide >> 7 & 0x7f);
  }
  __device__ operator float() const {
    f16 wide;
    wide.bits = (bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7;
    return float(wide) * 256;
  }
};

template <int kBytes> struct WordOf { using type = uint4; };
template <> struct WordOf<8> { using type = uint2; };
template <> struct WordOf<4> { using type = unsigned; };
template <> struct WordOf<2> { using type = unsigned short; };
template <> struct WordOf<1> { using type = unsigned char; };

// The compiler splits a vector's store if its parts were computed apart.
template <class Word> __device__ __forceinline__ void store_whole(Word* address, Word word) { *address = word; }
__device__ __forceinline__ void store_whole(uint2* address, uint2 word) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(address)), "r"(word.x), "r"(word.y)
               : "memory");
}
__device__ __forceinline__ void store_whole(uint4* address, uint4 word) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address)), "r"(word.x),
               "r"(word.y), "r"(word.z), "r"(word.w)
               : "memory");
}

// Consecutive elements that move in one access.
template <class Element, int kCount> union Pack {
  using Word = typename WordOf<sizeof(Element) * kCount>::type;
  Word word;
  Element elements[kCount];

  template <class Value> __device__ __forceinline__ void assign(Value const (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      if constexpr (kCount == 1) elements[0] = Element(values[0]);
      else convert(elements + i, values[i], values[i + 1]);
    }
  }

  template <class To, class Value> __device__ __forceinline__ static void convert(To* pair, Value a, Value b) {
    pair[0] = To(a), pair[1] = To(b);
  }
  __device__ __forceinline__ static void convert(f16* pair, float a, float b) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(*reinterpret_cast<unsigned*>(pair)) : "f"(a), "f"(b));
  }
  __device__ __forceinline__ static void convert(bf16* pair, float a, float b) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(*reinterpret_cast<unsigned*>(pair)) : "f"(a), "f"(b));
  }
};

}  // namespace cutlass_ops::elementwise
