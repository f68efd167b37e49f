// Fits a node to a convolution's tensor whose pixels are not evenly spaced, such as a crop, a value for each
// image, or one phase of a strided gradient. A row of the product is the pixel (image, line, position).
#pragma once
#include "cutlass_ops/epilogue/matrices.hpp"

namespace cutlass_ops {

template <class Map> struct OneRowOf : Map {
  static constexpr int kRows = 1;
  CUTLASS_DEVICE static constexpr int row(int) { return 0; }
  CUTLASS_DEVICE static constexpr int slot(int, int j) { return j; }
};

template <class Whole> struct PixelArguments {
  Whole whole;  // with a row stride of 0
  int64_t strides[3];
  int lines, positions;
};

template <class Element> CUTLASS_DEVICE void move(Strided<Element>& arguments, int64_t offset) {
  if (arguments.data != nullptr) arguments.data += offset;
}
CUTLASS_DEVICE void move(IndexArguments& arguments, int64_t offset) { arguments.first += offset; }

template <class Plain> struct Pixels;

template <template <class...> class Plain, class Map, class... Rest>
struct Pixels<Plain<Map, Rest...>> : Node<Map, PixelArguments<typename Plain<Map, Rest...>::Arguments>> {
  using Node<Map, PixelArguments<typename Plain<Map, Rest...>::Arguments>>::Node;
  using Row = Plain<OneRowOf<Map>, Rest...>;
  using Value = ValueType<typename cute::tuple_element<0, cute::tuple<Rest..., int>>::type>;
  static constexpr bool kLoadsFromGlobal = Row::kLoadsFromGlobal;

  CUTLASS_DEVICE auto at(int row) const {
    auto const& arguments = this->arguments;
    unsigned pixel = this->site.row + row, line = pixel / arguments.positions, image = line / arguments.lines;
    auto moved = arguments.whole;
    move(moved, image * arguments.strides[0] + (line - image * arguments.lines) * arguments.strides[1] +
                    (pixel - line * arguments.positions) * arguments.strides[2]);
    return moved;
  }

  CUTLASS_DEVICE auto load(Corner corner) {
    Fragment<Value, Map::kRows * Map::kColumns> values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Map::kRows; ++i) {
      int row = corner.row + Map::row(i);
      auto moved = at(row);
      auto line = Row(moved, nullptr, this->site).load({row, corner.column});
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < Map::kColumns; ++j) values[Map::slot(i, j)] = line[j];
    }
    return values;
  }

  CUTLASS_DEVICE void store(Corner corner, Fragment<Value, Map::kRows * Map::kColumns> const& values) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Map::kRows; ++i) {
      Fragment<Value, Map::kColumns> line;
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < Map::kColumns; ++j) line[j] = values[Map::slot(i, j)];
      int row = corner.row + Map::row(i);
      auto moved = at(row);
      Row(moved, nullptr, this->site).store({row, corner.column}, line);
    }
  }
};

}  // namespace cutlass_ops
