// Python's arithmetic on numbers, for those that an exported function works out before they meet a tensor.
#pragma once
#include <cmath>
#include <cstdint>
#include <functional>

namespace cutlass_ops::exported {

// A float or an int of 64 bits. It is not valid where Python would raise, or would go on with a longer int.
struct Number {
  long double value;
  bool is_float, is_valid;
};

using Working = std::function<Number(long double const* numbers)>;

inline Number real(double value) { return {value, true, true}; }
inline Number whole(long double value) { return {value, false, value >= -0x1p63L && value < 0x1p63L}; }

namespace python {

inline Number provided(bool holds, Number x) { return {x.value, x.is_float, x.is_valid && holds}; }
inline Number as_int64(Number x) { return provided(x.is_valid, whole(std::trunc(x.value))); }

// Two ints are combined exactly, and anything else as doubles.
template <class Function> Number combined(Number a, Number b, Function function) {
  if (!a.is_valid || !b.is_valid) return {0, false, false};
  if (a.is_float || b.is_float) return real(function(double(a.value), double(b.value)));
  return whole(function(a.value, b.value));
}

template <class Function> Number of_ints(Number a, Number b, Function function) {
  bool is_valid = a.is_valid && b.is_valid && !a.is_float && !b.is_float;
  return is_valid ? whole(function(int64_t(a.value), int64_t(b.value))) : Number{0, false, false};
}

template <class T> T floored_remainder(T a, T b) {
  T rest = std::fmod(a, b);
  return rest == 0 ? std::copysign(T(0), b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

inline Number add_(Number a, Number b) { return combined(a, b, std::plus<>()); }
inline Number sub_(Number a, Number b) { return combined(a, b, std::minus<>()); }
inline Number mul_(Number a, Number b) { return combined(a, b, std::multiplies<>()); }
inline Number div_(Number a, Number b) {
  return provided(a.is_valid && b.value != 0, combined(real(a.value), b, std::divides<>()));
}
inline Number remainder_(Number a, Number b) {
  return provided(b.value != 0, combined(a, b, [](auto x, auto y) { return floored_remainder(x, y); }));
}
inline Number floor_divide_(Number a, Number b) {
  return provided(b.value != 0, combined(a, b, [](auto x, auto y) { return std::rint((x - floored_remainder(x, y)) / y); }));
}
inline Number pow_(Number a, Number b) {
  Number power = combined(b.value < 0 ? provided(a.is_valid, real(a.value)) : a, b, [](auto x, auto y) { return std::pow(x, y); });
  return provided(std::isfinite(power.value) || !std::isfinite(a.value) || !std::isfinite(b.value), power);
}
inline Number maximum_(Number a, Number b) { return provided(a.is_valid && b.is_valid, b.value > a.value ? b : a); }
inline Number minimum_(Number a, Number b) { return provided(a.is_valid && b.is_valid, b.value < a.value ? b : a); }
inline Number neg_(Number a) { return mul_(a, whole(-1)); }
inline Number abs_(Number a) { return std::signbit(a.value) ? neg_(a) : a; }
inline Number int_(Number a) { return as_int64(a); }

inline Number bitwise_and_(Number a, Number b) { return of_ints(a, b, std::bit_and<>()); }
inline Number bitwise_or_(Number a, Number b) { return of_ints(a, b, std::bit_or<>()); }
inline Number bitwise_xor_(Number a, Number b) { return of_ints(a, b, std::bit_xor<>()); }
inline Number bitwise_not_(Number a) { return sub_(whole(-1), a); }
inline Number bitwise_left_shift_(Number a, Number b) {
  return provided(b.value >= 0, of_ints(a, b, [](long double x, long double n) { return x * std::exp2(n); }));
}
inline Number bitwise_right_shift_(Number a, Number b) {
  return provided(b.value >= 0, of_ints(a, b, [](int64_t x, uint64_t n) { return x >> (n < 63 ? n : 63); }));
}

#define CUTLASS_OPS_COMPARISON(name, op) \
  inline Number name(Number a, Number b) { return provided(a.is_valid && b.is_valid, whole(a.value op b.value)); }
CUTLASS_OPS_COMPARISON(lt_, <)
CUTLASS_OPS_COMPARISON(le_, <=)
CUTLASS_OPS_COMPARISON(gt_, >)
CUTLASS_OPS_COMPARISON(ge_, >=)
CUTLASS_OPS_COMPARISON(eq_, ==)
CUTLASS_OPS_COMPARISON(ne_, !=)
#undef CUTLASS_OPS_COMPARISON

#define CUTLASS_OPS_FUNCTION(name)                                                         \
  inline Number name##_(Number a) {                                                        \
    double result = std::name(double(a.value));                                            \
    return provided(a.is_valid && (std::isfinite(result) || !std::isfinite(a.value)), real(result)); \
  }
CUTLASS_OPS_FUNCTION(sqrt)
CUTLASS_OPS_FUNCTION(exp)
CUTLASS_OPS_FUNCTION(expm1)
CUTLASS_OPS_FUNCTION(log)
CUTLASS_OPS_FUNCTION(log2)
CUTLASS_OPS_FUNCTION(log10)
CUTLASS_OPS_FUNCTION(log1p)
CUTLASS_OPS_FUNCTION(erf)
CUTLASS_OPS_FUNCTION(tanh)
CUTLASS_OPS_FUNCTION(sin)
CUTLASS_OPS_FUNCTION(cos)
#undef CUTLASS_OPS_FUNCTION

}  // namespace python
}  // namespace cutlass_ops::exported
