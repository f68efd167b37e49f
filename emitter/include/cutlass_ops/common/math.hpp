// The device functions that a generated formula calls. This needs no other library's headers.
#pragma once
#include "cutlass_ops/common/combining.hpp"
#include "cutlass_ops/common/elements.hpp"

namespace cutlass_ops {

template <class T> __device__ __forceinline__ T sigmoid(T x) { return 1 / (1 + exp(-x)); }
template <class T> __device__ __forceinline__ T silu(T x) { return x / (1 + exp(-x)); }
template <class T> __device__ __forceinline__ T gelu(T x) { return x * T(0.5) * (1 + erf(x * T(0.70710678118654752440))); }

template <class T> __device__ __forceinline__ T gelu_tanh(T x) {
  return T(0.5) * x * (1 + tanh(T(0.79788456080286535588) * (x + T(0.044715) * x * x * x)));
}

template <class T> __device__ __forceinline__ T gelu_slope(T x) {
  return T(0.5) * (1 + erf(x * T(0.70710678118654752440))) + x * exp(T(-0.5) * x * x) * T(0.39894228040143267794);
}

// Integers wrap, and a shift by 64 bits or by a negative count shifts everything out. C++ defines neither.
using Unsigned = unsigned long long;
__device__ __forceinline__ long long wrapping_add(long long a, long long b) { return Unsigned(a) + Unsigned(b); }
__device__ __forceinline__ long long wrapping_sub(long long a, long long b) { return Unsigned(a) - Unsigned(b); }
__device__ __forceinline__ long long wrapping_mul(long long a, long long b) { return Unsigned(a) * Unsigned(b); }
__device__ __forceinline__ long long shift_left(long long a, long long b) { return Unsigned(b) < 64 ? Unsigned(a) << b : 0; }
__device__ __forceinline__ long long shift_right(long long a, long long b) { return a >> (Unsigned(b) < 64 ? b : 63); }

// ptxas takes the result of an `abs` instruction for positive, which that of the least integer is not. The assembly
// keeps the compiler from recognising one.
__device__ __forceinline__ long long wrapping_abs(long long a) {
  long long sign;
  asm("shr.s64 %0, %1, 63;" : "=l"(sign) : "l"(a));
  return wrapping_sub(a ^ sign, sign);
}

// Division and remainder round toward minus infinity, as in Python. An integer over zero is zero.
__device__ __forceinline__ long long truncated_remainder(long long a, long long b) {
  return b == 0 || b == -1 ? 0 : a % b;
}
template <class T> __device__ __forceinline__ T truncated_remainder(T a, T b) { return fmod(a, b); }

template <class T> __device__ __forceinline__ T floored_remainder(T a, T b) {
  T rest = truncated_remainder(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

__device__ __forceinline__ long long floor_divide(long long a, long long b) {
  if (b == 0 || b == -1) return wrapping_mul(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// floor(a / b) would be one too high where the quotient rounds up to a whole number.
template <class T> __device__ __forceinline__ T floor_divide(T a, T b) {
  if (b == 0) return a / b;
  T rest = fmod(a, b), quotient = (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0));
  return quotient == 0 ? copysign(T(0), a / b) : floor(quotient) + T(quotient - floor(quotient) > T(0.5));
}

template <class T> __device__ __forceinline__ T power(T base, T exponent) { return pow(base, exponent); }

__device__ __forceinline__ long long power(long long base, long long exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  unsigned long long result = 1, factor = base;
  for (Unsigned bits = exponent; bits != 0; bits >>= 1, factor *= factor) {
    if (bits & 1) result *= factor;
  }
  return result;
}

static __device__ long long nowhere;

// The element at an offset from an address, or `outside` unless the offset is below `span`. It always loads, since
// behind a branch each of a thread's loads would wait for the one before.
template <class Element, class T> __device__ __forceinline__ T fetch(long long address, long long span, long long offset, T outside) {
  bool is_inside = Unsigned(offset) < Unsigned(span);
  Element const* source = is_inside ? reinterpret_cast<Element const*>(address) + offset : reinterpret_cast<Element const*>(&nowhere);
  __builtin_assume(__isGlobal(source));
  T value = T(*source);
  return is_inside ? value : outside;
}

// A CUDA graph's arguments never change, so there the seed comes from memory.
__device__ __forceinline__ long long seed(long long number, long long address) {
  return wrapping_add(number, fetch<long long>(address, address != 0, 0, 0LL));
}

// The upper half of a SplitMix64 sequence's value at any position.
__device__ __forceinline__ long long random_bits(long long seed, long long position) {
  Unsigned state = Unsigned(seed) + Unsigned(position) * 0x9e3779b97f4a7c15;
  state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
  return (state ^ state >> 27) * 0x94d049bb133111eb >> 32;
}

// Forms built on the special-function unit. docs/epilogues.md states their errors.
namespace fast {

__device__ __forceinline__ float sigmoid(float x) {
  float result = 1.f + exp2(-kLog2E * x);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  return result;
}

__device__ __forceinline__ float silu(float x) { return x * sigmoid(x); }

// The special-function unit bounds this epilogue, and its own tanh needs it once where a sigmoid needs it twice.
__device__ __forceinline__ float gelu_tanh(float x) {
  constexpr float kScale = 0.79788456080286535588f;
  float t = x * fmaf(x * x, kScale * 0.044715f, kScale), half = 0.5f * x;
  asm("tanh.approx.f32 %0, %0;" : "+f"(t));
  return fmaf(half, t, half);
}

// The polynomial is a weighted minimax fit of log2 of the normal distribution's tail. It keeps
// falling past the fitted range [0, 7], so no clamp is needed.
__device__ __forceinline__ float normal_distribution(float x) {
  float t = fabsf(x), p = -0.000339137536f;
  p = fmaf(p, t, 0.0062589352f);
  p = fmaf(p, t, -0.050231833f);
  p = fmaf(p, t, -0.461053669f);
  p = fmaf(p, t, -1.15064728f);
  float tail = exp2(fmaf(p, t, -1.00001621f));
  return x > 0.f ? 1.f - tail : tail;
}

__device__ __forceinline__ float gelu(float x) { return x * normal_distribution(x); }

__device__ __forceinline__ float gelu_slope(float x) {
  constexpr float kLog2OfPeak = -1.32574806473615939900f;  // of the normal density
  return fmaf(x, exp2(fmaf(x * x, -0.5f * kLog2E, kLog2OfPeak)), normal_distribution(x));
}

}  // namespace fast
}  // namespace cutlass_ops
