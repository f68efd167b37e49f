// A tuple whose elements are base classes, as cute::tuple's were up to CUTLASS 3.5. For tests only.
#pragma once
#include <type_traits>
#include <utility>

namespace ebo {

template <int> struct Int {};

template <std::size_t, class T, bool = std::is_empty_v<T>> struct Slot {
  Slot() : value() {}
  T value;
};
template <std::size_t I, class T> struct Slot<I, T, true> {};

template <class Indices, class... T> struct Slots;
template <std::size_t... I, class... T> struct Slots<std::index_sequence<I...>, T...> : Slot<I, T>... {};

template <class... T> struct tuple : Slots<std::index_sequence_for<T...>, T...> {};

template <std::size_t I, class T> T& value_of(Slot<I, T, false>& slot) { return slot.value; }

template <std::size_t I, class... T> auto& get(tuple<T...>& whole) {
  return value_of<I>(static_cast<Slots<std::index_sequence_for<T...>, T...>&>(whole));
}

}  // namespace ebo
