// What CUTLASS 4.2.0's headers need before NVRTC accepts them.
#pragma once
// CCCL's type lists are unrolled by macros, which at the usual 16 take longer than all of a Hopper kernel's headers.
#define _CCCL_META_UNROLL_LIMIT 2
#include <cuda/std/cstdint>
#include <cuda/std/initializer_list>
#include <cuda/std/tuple>
#include <cuda/std/type_traits>
#include <cuda/std/utility>

namespace std {
using cuda::std::is_integral_v;
using cuda::std::is_pointer_v;
using cuda::std::void_t;
}  // namespace std

// NVRTC refuses any function marked __host__, even an unused one.
#include "cute/config.hpp"
#undef CUTE_HOST
#define CUTE_HOST inline

// CuTe's own support for structured bindings declares `std::tuple_size` as only CCCL 3.0 does. This replaces it.
#include "cute/util/type_traits.hpp"
#undef CUTE_STL_NAMESPACE_IS_CUDA_STD

namespace cute {
template <class... T> struct tuple;
template <class... T> struct ArithmeticTuple;
template <class T, size_t N> struct array;
template <auto v> struct C;

// Later CCCLs have a `get` for sequences, and so has CuTe. This one fits better than both.
template <size_t I, int... Is> constexpr auto get(cuda::std::integer_sequence<int, Is...>) {
  constexpr int values[] = {Is...};
  return C<values[I]>{};
}
}  // namespace cute

#define CUTLASS_OPS_BINDS(parameters, ...)                                                                             \
  template <parameters> struct tuple_size<__VA_ARGS__> : cuda::std::tuple_size<__VA_ARGS__> {};                        \
  template <size_t I, parameters> struct tuple_element<I, __VA_ARGS__> : cuda::std::tuple_element<I, __VA_ARGS__> {};
#define CUTLASS_OPS_OF_ARRAY class T, size_t N

namespace std {
CUTLASS_OPS_BINDS(class... T, cute::tuple<T...>)
CUTLASS_OPS_BINDS(class... T, const cute::tuple<T...>)
CUTLASS_OPS_BINDS(class... T, cute::ArithmeticTuple<T...>)
CUTLASS_OPS_BINDS(class... T, const cute::ArithmeticTuple<T...>)
CUTLASS_OPS_BINDS(CUTLASS_OPS_OF_ARRAY, cute::array<T, N>)
CUTLASS_OPS_BINDS(CUTLASS_OPS_OF_ARRAY, const cute::array<T, N>)
}  // namespace std
