// CUTLASS's SM90 pointer-array kernel with our visitor. Sizes, addresses and strides are in tables on the device.
#pragma once
#include "cutlass_ops/gated_3x.hpp"
#include "cutlass_ops/groups.hpp"

#include "cutlass/gemm/group_array_problem_shape.hpp"

namespace cutlass_ops::gemm_3x {

namespace builder = cutlass::epilogue::collective::detail;

using GroupShapes = cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>;

// Only the stock epilogue moves its descriptors from group to group.
template <class TileMap, int kTileK, class ElementC, class ElementD>
using StagesOf = builder::EpilogueDescriptor<
    cute::Shape<cute::Int<TileMap::kTileM>, cute::Int<TileMap::kTileN>, cute::Int<kTileK>>, typename TileMap::Subtile,
    ElementC, cute::conditional_t<cute::is_void_v<ElementD>, cutlass::half_t, ElementD>,
    cute::conditional_t<TileMap::kThreads == 256, cutlass::epilogue::TmaWarpSpecializedCooperative,
                        cutlass::epilogue::TmaWarpSpecialized>>;

template <class TileMap, int kTileK, class ElementC, class LayoutC, class ElementD, class LayoutD, class VisitorType,
          class Stages = StagesOf<TileMap, kTileK, ElementC, ElementD>>
using GroupedEpilogueOf = typename builder::Sm90TmaBuilderImpl<
    typename Stages::TileShape, typename Stages::EpilogueTile, float, float, ElementC, LayoutC*, 16, ElementD, LayoutD*,
    16, VisitorType,
    cutlass::epilogue::Sm90PtrArrayTmaWarpSpecialized<Stages::StagesC, Stages::StagesD, Stages::DispatchPolicy::FragmentSize,
                                                      Stages::DispatchPolicy::ReuseSmemC && !cute::is_void_v<ElementD>,
                                                      false, 2>>::CollectiveOp;

// The stock mainloop leaves the accumulators of a group with K = 0 as it found them.
template <class Base> struct Cleared : Base {
  template <class Pipe, class State, class Accumulators, class... Rest>
  CUTLASS_DEVICE void mma(Pipe pipe, State state, Accumulators& accumulators, Rest&&... rest) {
    cute::clear(accumulators);
    Base::mma(pipe, state, accumulators, rest...);
  }
};

using GroupedHalvesKMajor = cute::Stride<cute::Stride<int64_t, int64_t>, cute::_1, cute::_0>;
using GroupedHalvesNMajor = cute::Stride<cute::Stride<cute::_1, int64_t>, int64_t, cute::_0>;

// The grouped scheduler and the updates of TMA descriptors take N only as one number. It is the whole width,
// and this shows it to TMA as (n, 2).
template <class Base> struct InHalves : Base {
  using Params = typename Base::Params;
  struct Shapes {
    using UnderlyingProblemShape = cute::Shape<int, cute::Shape<int, int>, int>;
  };

  static Params to_underlying_arguments(GroupShapes, typename Base::Arguments const& arguments, void* workspace) {
    return Base::to_underlying_arguments(Shapes{}, arguments, workspace);
  }

  // These coordinates serve every group, and a tile index past their end would wrap round.
  template <class Shape> CUTLASS_DEVICE auto load_init(Shape const& shape, Params const& params) const {
    auto widest = cute::make_shape(1 << 30, cute::_2{});
    return Base::load_init(cute::make_shape(cute::get<0>(shape), widest, cute::get<2>(shape), 1), params);
  }

  template <class Element, class Tma, class Shape, class Stride>
  CUTLASS_DEVICE static void resize(cute::TmaDescriptor& descriptor, Tma const& tma, Shape shape, Stride stride) {
    cute::array<uint32_t, 5> extents = {1, 1, 1, 1, 1};
    cute::array<uint64_t, 5> steps = {};
    cute::detail::fill_tma_gmem_shape_stride(tma, cute::make_tensor(static_cast<Element const*>(nullptr), shape, stride),
                                             extents, steps);
    for (uint64_t& step : steps) step *= sizeof(Element);
    cute::tma_descriptor_replace_dims_strides_in_shared_mem(descriptor, extents, steps);
  }

  template <class Descriptors, class Shape>
  CUTLASS_DEVICE void tensormaps_perform_update(typename Base::TensorMapStorage& shared, Params const& params,
                                                Descriptors const&, Shape shape, int group) {
    if (!cute::elect_one_sync()) return;
    int m = cute::get<0>(shape), n = cute::get<1>(shape) / 2, k = cute::get<2>(shape);
    Base::tensormaps_replace_global_address(shared, params, group);
    resize<typename Base::ElementA>(shared.smem_tensormap_A, params.tma_load_a, cute::make_shape(m, k, 1), params.dA[group]);
    resize<typename Base::ElementB>(shared.smem_tensormap_B, params.tma_load_b,
                                    cute::make_shape(cute::make_shape(n, 2), k, 1), params.dB[group]);
  }
};

// On the host the shapes are unknown, so they need no narrowing there.
template <class Base, class TileMap, class Pairing> struct GroupedGated : Gated<Base, TileMap, Pairing> {
  using Wide = Gated<Base, TileMap, Pairing>;
  using Wide::Wide;
  using Base::get_workspace_size;
  using Base::to_underlying_arguments;

  template <bool kIsLoad, class Shape>
  CUTLASS_DEVICE void tensormaps_perform_update(typename Base::TensorMapStorage& shared, typename Base::Params const& params,
                                                cute::TmaDescriptor const* descriptor, Shape shape, int group, int consumer) {
    Base::template tensormaps_perform_update<kIsLoad>(shared, params, descriptor, Wide::narrowed(shape), group, consumer);
  }
};

template <class KernelType> struct GroupedLauncherOf : LauncherOf<KernelType> {
  using Params = typename KernelType::Params;
  struct Arguments : KernelType::Arguments {
    Region workspace;  // for each block's TMA descriptors
  };

  // Unlike the dense kernels, this one does not wait by itself, and it starts by reading the tables.
  CUTLASS_DEVICE static void run(Params const& params, char* shared) {
    wait_for_predecessor();
    KernelType{}(params, shared);
  }

#ifndef __CUDACC_RTC__
  // The kernel reads group 0 even if there is none.
  static bool accepts(Arguments const& arguments) {
    return arguments.problem_shape.num_groups > 0 && KernelType::get_workspace_size(arguments) <= arguments.workspace.bytes;
  }
  static Params params(Arguments const& arguments) {
    return KernelType::to_underlying_arguments(arguments, arguments.workspace.data);
  }
#endif
};

}  // namespace cutlass_ops::gemm_3x
