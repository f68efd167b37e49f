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

namespace fast {

constexpr float kLog2E = 1.44269504088896340736f;

__device__ __forceinline__ float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace fast

// A partial result is the maximum so far, beside the sum of the powers of each value less that maximum.
struct Powers : Plainly {
  __device__ __forceinline__ static float top(long long pair) { return __int_as_float(pair >> 32); }
  __device__ __forceinline__ static float sum(long long pair) { return __int_as_float(int(pair)); }

  template <class T> __device__ __forceinline__ static T identity() { return paired(-largest<float>(), 0); }

  // The maximum comes first, so that no power waits for another.
  template <int kCount> __device__ __forceinline__ static long long of(long long const (&pairs)[kCount]) {
    float highest = top(pairs[0]), total = 0;
#pragma unroll
    for (int i = 1; i < kCount; ++i) highest = maximum(highest, top(pairs[i]));
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      // The difference of equal infinities is NaN, which fminf drops.
      total = fmaf(sum(pairs[i]), fast::exp2(fminf((top(pairs[i]) - highest) * fast::kLog2E, 0.f)), total);
    }
    return paired(highest, total);
  }
  __device__ __forceinline__ static long long combine(long long a, long long b) { return of<2>({a, b}); }
};

struct Logsumexp : Powers {
  __device__ __forceinline__ static float finish(long long pair) { return top(pair) + logf(sum(pair)); }
};

template <class Op, class T, int kCount> __device__ __forceinline__ T combined(T const (&partials)[kCount]) {
  if constexpr (__is_base_of(Powers, Op)) {
    return Op::of(partials);
  } else {
    T result = partials[0];
#pragma unroll
    for (int i = 1; i < kCount; ++i) result = Op::combine(result, partials[i]);
    return result;
  }
}

}  // namespace cutlass_ops
