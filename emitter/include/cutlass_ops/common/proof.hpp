// Assertions that a struct is laid out as its ctypes mirror is. They speak of the one called `Proved` where they stand.
#pragma once
#ifdef __CUDACC_RTC__
// Inside NVRTC offsetof is not a constant expression.
#define CUTLASS_OPS_OFFSET(Type, member) unsigned(__INTADDR__(&((Type*)0)->member))
#else
#define CUTLASS_OPS_OFFSET(Type, member) unsigned(__builtin_offsetof(Type, member))
#endif

namespace cutlass_ops {

// The type that ctypes holds for a field.
template <class T, bool = __is_enum(T)> struct Mirrored { using type = T; };
template <class T> struct Mirrored<T, true> { using type = __underlying_type(T); };
template <class T> struct Mirrored<T*, false> { using type = void*; };
template <class T> struct Mirrored<T&, false> : Mirrored<T> {};
template <class T> struct Mirrored<T const, false> : Mirrored<T> {};
#ifdef __CUDACC_RTC__
template <> struct Mirrored<unsigned long> { using type = unsigned long long; };  // size_t, and NVRTC's uint64_t
#endif

template <class T, class Other> constexpr bool kIsSame = false;
template <class T> constexpr bool kIsSame<T, T> = true;

// One element of the table that a field points to.
template <class Pointer> struct ElementOf;
template <class T> struct ElementOf<T*> { T element; };

}  // namespace cutlass_ops

#define CUTLASS_OPS_PROVE(member, offset, size)                                                                           \
  static_assert(CUTLASS_OPS_OFFSET(Proved, member) == offset, "mirror mismatch: the offset of " #member " is not " #offset); \
  static_assert(sizeof(((Proved*)0)->member) == size, "mirror mismatch: the size of " #member " is not " #size)

#define CUTLASS_OPS_PROVE_TYPED(member, offset, Type)                                                  \
  CUTLASS_OPS_PROVE(member, offset, sizeof(Type));                                                     \
  static_assert(cutlass_ops::kIsSame<cutlass_ops::Mirrored<decltype(((Proved*)0)->member)>::type, Type>, \
                "mirror mismatch: the type of " #member " is not " #Type)
