// Visitor nodes that bring in values which do not vary along both axes, or are not in memory at all.
// Strides are run-time values, and a null pointer reads as zeros.
#pragma once
#include "cutlass_ops/epilogue/fragment.hpp"

namespace cutlass_ops {

template <class Element> struct Strided {
  Element* data;
  Strides strides;
};

template <class Map, class T, class Function> CUTLASS_DEVICE auto tabulate(Function element) {
  Fragment<T, Map::kRows * Map::kColumns> values;
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < Map::kRows; ++i) {
    CUTLASS_PRAGMA_UNROLL
    for (int j = 0; j < Map::kColumns; ++j) values[Map::slot(i, j)] = element(Map::row(i), Map::column(j));
  }
  return values;
}

template <class T> struct NumberArguments {
  T value;
};

template <class Map, class T> struct Number : Node<Map, NumberArguments<T>> {
  using Node<Map, NumberArguments<T>>::Node;
  CUTLASS_DEVICE auto load(Corner) {
    return tabulate<Map, ValueType<T>>([&](int, int) { return this->arguments.value; });
  }
};

struct IndexArguments {
  int64_t first;
  Strides strides;
};

template <class Map> struct Index : Node<Map, IndexArguments> {
  using Node<Map, IndexArguments>::Node;
  CUTLASS_DEVICE auto load(Corner corner) {
    Site const& site = this->site;
    Strides const& strides = this->arguments.strides;
    int64_t first = this->arguments.first + offset_of(strides, site.batch, site.row + corner.row, site.column + corner.column);
    return tabulate<Map, long long>([&](int i, int j) { return first + offset_of(strides, 0, i, j); });
  }
};

template <class Map, class Element> struct ScalarLoad : Node<Map, Strided<Element const>> {
  using Node<Map, Strided<Element const>>::Node;
  ValueType<Element> value{};

  CUTLASS_DEVICE void begin() {
    auto* data = this->arguments.data;
    Strides const& strides = this->arguments.strides;
    if (data != nullptr) value = static_cast<ValueType<Element>>(data[this->site.batch * cute::get<kBatch>(strides)]);
  }
  CUTLASS_DEVICE auto load(Corner) {
    return tabulate<Map, ValueType<Element>>([&](int, int) { return value; });
  }
};

template <class T, int N> struct alignas(16) Line {
  T values[N];
};

// A row or a column. The tile's stretch of it is converted once and kept in shared memory.
template <class Map, class Element, bool kIsRow, int kLength = kIsRow ? Map::kTileN : Map::kTileM>
struct VectorLoad : Node<Map, Strided<Element const>, Line<ValueType<Element>, kLength>> {
  using Value = ValueType<Element>;
  using Node<Map, Strided<Element const>, Line<Value, kLength>>::Node;

  CUTLASS_DEVICE void begin() {
    auto* data = this->arguments.data;
    Strides const& strides = this->arguments.strides;
    Site const& site = this->site;
    int first = kIsRow ? site.column : site.row, extent = kIsRow ? site.n : site.m;
    int64_t step = kIsRow ? cute::get<kColumn>(strides) : cute::get<kRow>(strides);
    CUTLASS_PRAGMA_UNROLL
    for (int start = 0; start < kLength; start += Map::kThreads) {
      int i = start + site.thread;
      if (i < kLength) {
        bool present = data != nullptr && first + i < extent;
        this->storage->values[i] =
            present ? static_cast<Value>(data[site.batch * cute::get<kBatch>(strides) + (first + i) * step]) : Value{};
      }
    }
  }
  CUTLASS_DEVICE auto load(Corner corner) {
    Value const* values = this->storage->values + (kIsRow ? corner.column : corner.row);
    return tabulate<Map, Value>([&](int i, int j) { return values[kIsRow ? j : i]; });
  }
};

template <class Map, class Element> using RowLoad = VectorLoad<Map, Element, true>;
template <class Map, class Element> using ColumnLoad = VectorLoad<Map, Element, false>;

}  // namespace cutlass_ops
