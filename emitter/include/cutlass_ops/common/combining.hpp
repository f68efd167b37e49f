// The ways to reduce. Each has an identity and combines two partial results, and `finish` makes the result of the last.
#pragma once
#include "cutlass_ops/common/base.hpp"
#include "cutlass_ops/common/extrema.hpp"

namespace cutlass_ops {

template <class T> __device__ __forceinline__ T largest() {
  if constexpr (T(0.5) == T(0)) return 0x7fffffffffffffffLL;
  else return __int_as_float(0x7f800000);
}

struct Plainly {
  template <class T> __device__ __forceinline__ static T finish(T partial) { return partial; }
};

struct Sum : Plainly {
  template <class T> __device__ __forceinline__ static T identity() { return T(0); }
  template <class T> __device__ __forceinline__ static T combine(T a, T b) { return a + b; }
};

struct Max : Plainly {
  // For integers the negation is one short of the lowest value; for infinity the 1 makes no difference.
  template <class T> __device__ __forceinline__ static T identity() { return -largest<T>() - T(1); }
  template <class T> __device__ __forceinline__ static T combine(T a, T b) { return maximum(a, b); }
};

struct Min : Plainly {
  template <class T> __device__ __forceinline__ static T identity() { return largest<T>(); }
  template <class T> __device__ __forceinline__ static T combine(T a, T b) { return minimum(a, b); }
};

// It orders as the float does, with NaN above all. Among equal floats, an earlier position is greater.
__device__ __forceinline__ long long ranked(float x, long long position) {
  int bits = x != x ? 0x7fffffff : x == 0 ? 0 : __float_as_int(x);
  return static_cast<unsigned long long>(bits < 0 ? bits ^ 0x7fffffff : bits) << 32 | ~unsigned(position);
}

struct Argmax : Max {
  __device__ __forceinline__ static long long finish(long long key) { return ~unsigned(key); }
};

__device__ __forceinline__ long long paired(float top, float sum) {
  return static_cast<unsigned long long>(__float_as_uint(top)) << 32 | __float_as_uint(sum);
}

// A partial result is the maximum so far, beside the sum of the powers of each value less that maximum.
struct Powers : Plainly {
  __device__ __forceinline__ static float top(long long pair) { return __int_as_float(pair >> 32); }
  __device__ __forceinline__ static float sum(long long pair) { return __int_as_float(int(pair)); }

  template <class T> __device__ __forceinline__ static T identity() { return paired(-largest<float>(), 0); }
  __device__ __forceinline__ static long long combine(long long a, long long b) {
    float x = top(a), y = top(b), ratio = x == y ? 1.f : __expf(-fabsf(x - y));  // Equal infinities have no difference.
    return paired(maximum(x, y), x > y ? fmaf(sum(b), ratio, sum(a)) : fmaf(sum(a), ratio, sum(b)));
  }
};

struct Logsumexp : Powers {
  __device__ __forceinline__ static float finish(long long pair) { return top(pair) + logf(sum(pair)); }
};

}  // namespace cutlass_ops
