// What CUTLASS 4.2.0's headers need before NVRTC accepts them (with CCCL 13.0).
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

// The visitor nodes use structured bindings on a const cute::tuple.
template <class T> struct tuple_size<const T> : tuple_size<T> {};
template <size_t I, class T> struct tuple_element<I, const T> {
  using type = const typename tuple_element<I, T>::type;
};
}  // namespace std

// NVRTC refuses any function marked __host__, even an unused one.
#include "cute/config.hpp"
#undef CUTE_HOST
#define CUTE_HOST inline
