// TMA boxes in plain arithmetic. CuTe derives the same from layouts, which takes most of a kernel's compile time.
#pragma once
#include "cutlass_ops/visitor_3x.hpp"

namespace cutlass_ops::gemm_3x {

// How an elastic kernel cuts the product's `count` columns: into `wide` tiles of `width`, and then a tail of narrow ones.
struct Columns {
  int count, width, wide, tail_width;

  CUTLASS_HOST_DEVICE int width_of(int tile) const { return tile < wide ? width : tail_width; }
  CUTLASS_HOST_DEVICE int start_of(int tile) const { return tile < wide ? tile * width : wide * width + (tile - wide) * tail_width; }
};

// Where byte `offset` of a box lies in shared memory, if its lines have kLineBytes and it starts on 1 KiB.
template <int kLineBytes> CUTLASS_DEVICE unsigned swizzled(unsigned offset) {
  return offset ^ (offset >> 7 & (kLineBytes / 16 - 1)) << 4;
}

#ifndef __CUDACC_RTC__
// The first axis is the contiguous one, and has no stride. A box has `lines` of kLineBytes, swizzled over that width.
template <class Element, int kLineBytes, int kRank>
void encode_boxes(cute::TmaDescriptor& descriptor, void const* data, int64_t const (&extents)[kRank],
                  int64_t const (&strides)[kRank - 1], unsigned lines) {
  constexpr auto kSwizzle = kLineBytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : kLineBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                            : kLineBytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B : CU_TENSOR_MAP_SWIZZLE_NONE;
  cuuint64_t sizes[kRank], steps[kRank - 1];
  cuuint32_t box[kRank], ones[kRank];
  for (int axis = 0; axis < kRank; ++axis) {
    sizes[axis] = extents[axis];
    box[axis] = axis == 0 ? kLineBytes / sizeof(Element) : axis == 1 ? lines : 1;
    ones[axis] = 1;
    if (axis > 0) steps[axis - 1] = strides[axis - 1] * sizeof(Element);
  }
  cuTensorMapEncodeTiled(&descriptor, cute::TMA::to_CUtensorMapDataType<Element>(), kRank, const_cast<void*>(data), sizes,
                         steps, box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, kSwizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}
#endif

struct OwnLoads {};

// A mainloop with the stock pipeline and MMA, whose producer and parameters are replaced.
template <class Base> struct WithOwnLoads : Base, OwnLoads {
  // The kernel reads only the number of steps from these.
  template <class Shape, class Params> CUTLASS_DEVICE auto load_init(Shape const& shape, Params const&) const {
    constexpr int kStep = cute::size<2>(typename Base::TileShape{});
    auto extents = cute::make_shape(1, 1, 1 << 30, (cute::get<2>(shape) + kStep - 1) / kStep, 1 << 30);
    auto tiles = cute::make_tensor(static_cast<char*>(nullptr), extents, cute::make_stride(0, 0, 0, 0, 0));
    return cute::make_tuple(tiles, tiles);
  }

  // The stock MMA never reads its parameters, and naming a member of them would instantiate CuTe's TMA types.
  template <class Pipe, class State, class Accumulators, class Params>
  CUTLASS_DEVICE void mma(Pipe pipe, State state, Accumulators& accumulators, int steps, int thread,
                          typename Base::TensorStorage& shared, Params const& params) {
    Base::mma(pipe, state, accumulators, steps, thread, shared, *reinterpret_cast<typename Base::Params const*>(&params));
  }
};

}  // namespace cutlass_ops::gemm_3x
