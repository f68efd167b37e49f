// Fits a visitor node to a grouped kernel, whose tiles are numbered within their group and whose batch is the group.
#pragma once
#include "cutlass_ops/epilogue/fragment.hpp"

namespace cutlass_ops {

// For lists of matrices: each group has arguments of its own, in a table on the device.
template <class Base> struct Listed : Base {
  struct Arguments {
    typename Base::Arguments const* table;
  };
  CUTLASS_DEVICE Listed(Arguments const& arguments, typename Base::Storage* storage, Site site)
      : Base(arguments.table[site.batch], storage, site) {
    this->site.batch = 0;
  }
};

// For groups that are stretches of one matrix's rows: the node sees the rows of the whole, up to its group's last.
template <class Base> struct Stacked : Base {
  struct Arguments {
    typename Base::Arguments whole;
    int const* starts;
  };
  CUTLASS_DEVICE Stacked(Arguments const& arguments, typename Base::Storage* storage, Site site)
      : Base(arguments.whole, storage, site) {
    int start = arguments.starts[site.batch];
    this->site.m += start;
    this->site.row += start;
  }
};

}  // namespace cutlass_ops
