// What `x.to(dtype)` does to a value that stays in a register.
#pragma once

// A formula that is compiled apart from its kernel cannot be `inline`. The linker then inlines it.
#if defined(CUTLASS_OPS_LINKED)
#define CUTLASS_OPS_FORMULA __device__ __attribute__((always_inline))
#elif defined(__CUDACC__)
#define CUTLASS_OPS_FORMULA __device__ __forceinline__
#else
#define CUTLASS_OPS_FORMULA
#endif

namespace cutlass_ops {

// Floats are cut toward zero and saturate, and NaN becomes 0. Integers wrap, except into 8 bits.
template <class Integer, class T> __device__ __forceinline__ long long to_integer(T x) {
  constexpr bool kFromFloat = T(0.5) != T(0) && T(0.5) != T(1);
  if constexpr (sizeof(Integer) == 8 && kFromFloat) {
    return x == x ? static_cast<long long>(x) : 0;
  } else if constexpr (sizeof(Integer) == 4 && kFromFloat) {
    return x == x ? static_cast<int>(x) : 0;
  } else if constexpr (sizeof(Integer) == 1 || kFromFloat) {
    constexpr int kValues = 1 << 8 * sizeof(Integer);
    constexpr int kLowest = Integer(-1) < Integer(0) ? -kValues / 2 : 0, kHighest = kLowest + kValues - 1;
    long long whole = kFromFloat ? to_integer<int>(x) : static_cast<long long>(x);
    return whole < kLowest ? kLowest : whole > kHighest ? kHighest : whole;
  } else {
    return static_cast<Integer>(x);
  }
}

#ifdef __CUDACC__
__device__ __forceinline__ float round_to_f16(float x) {
  asm("{ .reg .f16 h; cvt.rn.f16.f32 h, %0; cvt.f32.f16 %0, h; }" : "+f"(x));
  return x;
}

__device__ __forceinline__ float round_to_bf16(float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return __uint_as_float(unsigned(bits) << 16);
}

// In software, because GPUs before sm_89 have no fp8 conversions. Adding and taking away a number
// whose last place is the target's rounds to nearest even.
template <int kMantissaBits, int kMinExponent> __device__ __forceinline__ float round_to_fp8(float x, float largest) {
  float magnitude = fminf(fabsf(x), largest);
  int exponent = max(__float_as_int(magnitude) >> 23, kMinExponent + 127);
  float shifter = __int_as_float((exponent + 23 - kMantissaBits) << 23);
  return x == x ? copysignf(__fsub_rn(__fadd_rn(magnitude, shifter), shifter), x) : x;
}

__device__ __forceinline__ float round_to_e4m3(float x) { return round_to_fp8<3, -6>(x, 448.f); }
__device__ __forceinline__ float round_to_e5m2(float x) { return round_to_fp8<2, -14>(x, 57344.f); }
#endif

}  // namespace cutlass_ops
