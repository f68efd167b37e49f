// Visitor nodes that read and write a full matrix straight from registers, whatever its strides.
// They use vector accesses wherever the pointer and the strides allow, so alignment needs no new kernel.
#pragma once
#include "cutlass_ops/epilogue/loads.hpp"

namespace cutlass_ops {

template <class Map, class Element> struct MatrixNode : Node<Map, Strided<Element>> {
  using Node<Map, Strided<Element>>::Node;
  using Plain = cute::remove_const_t<Element>;
  using Value = ValueType<Plain>;
  using Values = Fragment<Value, Map::kRows * Map::kColumns>;
  static constexpr int kRunBytes = Map::kRun * sizeof(Element);
  struct alignas(kRunBytes < 16 ? kRunBytes : 16) Run {
    Fragment<Plain, Map::kRun> elements;
  };

  // Calls access(slot, pointer, count, whole) for each run. Its first `count` elements are in bounds, and
  // `whole` says that they are all there, adjacent and aligned.
  template <class Access> CUTLASS_DEVICE void for_each_run(Corner corner, Access access) {
    auto* data = this->arguments.data;
    Strides const& strides = this->arguments.strides;
    Site const& site = this->site;
    uint64_t addresses = reinterpret_cast<uint64_t>(data) | (cute::get<kBatch>(strides) | cute::get<kRow>(strides)) * sizeof(Element);
    bool aligned = cute::get<kColumn>(strides) == 1 && addresses % alignof(Run) == 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Map::kRows; ++i) {
      int row = site.row + corner.row + Map::row(i);
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < Map::kColumns; j += Map::kRun) {
        int column = site.column + corner.column + Map::column(j);
        int count = data != nullptr && row < site.m ? site.n - column : 0;
        access(Map::slot(i, j), data + offset_of(strides, site.batch, row, column), count, aligned && count >= Map::kRun);
      }
    }
  }
};

template <class Map, class Element> struct MatrixLoad : MatrixNode<Map, Element const> {
  using Base = MatrixNode<Map, Element const>;
  using Base::Base;
  static constexpr bool kLoadsFromGlobal = true;

  CUTLASS_DEVICE auto load(Corner corner) {
    typename Base::Values values;
    this->for_each_run(corner, [&](int slot, Element const* pointer, int count, bool whole) {
      typename Base::Run run;
      if (whole) {
        run = *reinterpret_cast<typename Base::Run const*>(pointer);
      } else {
        CUTLASS_PRAGMA_UNROLL
        for (int e = 0; e < Map::kRun; ++e) {
          run.elements[e] = e < count ? pointer[e * cute::get<kColumn>(this->arguments.strides)] : Element{};
        }
      }
      auto widened = convert<typename Base::Value>(run.elements);
      CUTLASS_PRAGMA_UNROLL
      for (int e = 0; e < Map::kRun; ++e) values[slot + e] = widened[e];
    });
    return values;
  }
};

template <class Map, class Element> struct MatrixStore : MatrixNode<Map, Element> {
  using Base = MatrixNode<Map, Element>;
  using Base::Base;

  CUTLASS_DEVICE void store(Corner corner, typename Base::Values const& values) {
    auto narrowed = convert<Element>(values);
    this->for_each_run(corner, [&](int slot, Element* pointer, int count, bool whole) {
      typename Base::Run run;
      CUTLASS_PRAGMA_UNROLL
      for (int e = 0; e < Map::kRun; ++e) run.elements[e] = narrowed[slot + e];
      if (whole) {
        *reinterpret_cast<typename Base::Run*>(pointer) = run;
      } else {
        CUTLASS_PRAGMA_UNROLL
        for (int e = 0; e < Map::kRun; ++e) {
          if (e < count) pointer[e * cute::get<kColumn>(this->arguments.strides)] = run.elements[e];
        }
      }
    });
  }
};

template <class Element> struct WindowArguments {
  Strided<Element> rows;  // with a column stride of 0
  int64_t head_stride, column_stride;
};

// Stores only kHeads stretches of kWidth columns, which start at kFirst and are kPeriod apart.
template <class Map, class Element, int kFirst, int kHeads, int kWidth, int kPeriod>
struct WindowStore : Node<Map, WindowArguments<Element>> {
  using Node<Map, WindowArguments<Element>>::Node;
  using Value = ValueType<Element>;
  using Run = typename MatrixNode<Map, Element>::Run;
  static constexpr bool kHasWholeRuns = (kFirst | kWidth | kPeriod) % Map::kRun == 0;

  CUTLASS_DEVICE void store(Corner corner, Fragment<Value, Map::kRows * Map::kColumns> const& values) {
    Strided<Element> const& rows = this->arguments.rows;
    int64_t head_stride = this->arguments.head_stride, column_stride = this->arguments.column_stride;
    Site const& site = this->site;
    if (site.column + Map::kTileN <= kFirst || site.column >= kFirst + kHeads * kPeriod) return;
    auto narrowed = convert<Element>(values);
    uint64_t steps = cute::get<kBatch>(rows.strides) | cute::get<kRow>(rows.strides) | head_stride;
    bool is_aligned = kHasWholeRuns && column_stride == 1 && (reinterpret_cast<uint64_t>(rows.data) | steps * sizeof(Element)) % alignof(Run) == 0;
    auto put = [&](int i, int j, auto const& piece) {
      int row = site.row + corner.row + Map::row(i);
      unsigned column = site.column + corner.column + Map::column(j) - kFirst, head = column / kPeriod, place = column % kPeriod;
      Element* target = rows.data + offset_of(rows.strides, site.batch, row, 0) + head * head_stride + place * column_stride;
      if (row < site.m && head < kHeads && place < kWidth) *reinterpret_cast<cute::remove_cvref_t<decltype(piece)>*>(target) = piece;
    };
    if (is_aligned) {
      CUTLASS_PRAGMA_UNROLL
      for (int e = 0; e < Map::kRows * Map::kColumns; e += Map::kRun) {
        Run run;
        CUTLASS_PRAGMA_UNROLL
        for (int k = 0; k < Map::kRun; ++k) run.elements[k] = narrowed[Map::slot(e / Map::kColumns, e % Map::kColumns) + k];
        put(e / Map::kColumns, e % Map::kColumns, run);
      }
    } else {
      CUTLASS_PRAGMA_UNROLL
      for (int e = 0; e < Map::kRows * Map::kColumns; ++e) {
        put(e / Map::kColumns, e % Map::kColumns, narrowed[Map::slot(e / Map::kColumns, e % Map::kColumns)]);
      }
    }
  }
};

}  // namespace cutlass_ops
