// The order of a persistent kernel's tiles: stripe by stripe, down one and up the next.
//
// CUTLASS's own scheduler pads both sides of the grid to whole stripes with tiles that it computes in full. It also
// cannot leave an elastic kernel's narrow tiles for the last wave.
#pragma once
#include "cutlass_ops/visitor_3x.hpp"

#include "cutlass/gemm/kernel/tile_scheduler.hpp"

namespace cutlass_ops::gemm_3x {

template <int kClusterM, int kClusterN> struct StripeScheduler : cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90 {
  using Stock = PersistentTileSchedulerSm90;

  struct Arguments {
    int max_swizzle_size;             // the most clusters across a stripe
    RasterOrderOptions raster_order;  // a stripe's direction
    int tail;                         // how many last columns of tiles come after all others; needs a single batch
  };

  // Counts are of clusters.
  struct Params {
    static constexpr int log_swizzle_size_ = 0;  // The kernel reads this, and get_grid_shape ignores it.
    RasterOrder raster_order_;
    uint64_t count, striped;  // with the tail, and without
    cutlass::FastDivmodU64 batch, stripe, width, last_width, down;
    int length, last_stripe;
  };

#ifndef __CUDACC_RTC__
  template <class Shape, class Tile, class Cluster>
  static Params to_underlying_arguments(Shape shape, Tile tile, Cluster cluster, cutlass::KernelHardwareInfo const&,
                                        Arguments const& arguments, void*, uint32_t) {
    dim3 tiles = get_tiled_cta_shape_mnl(shape, tile, cluster);
    bool is_along_m = arguments.raster_order == RasterOrderOptions::AlongM;
    uint64_t m = tiles.x / kClusterM, n = tiles.y / kClusterN - arguments.tail;
    uint64_t length = is_along_m ? m : n, breadth = is_along_m ? n : m;
    uint64_t stripes = cute::ceil_div(breadth, uint64_t(arguments.max_swizzle_size)), width = cute::ceil_div(breadth, stripes);
    return {is_along_m ? RasterOrder::AlongM : RasterOrder::AlongN,
            m * (n * tiles.z + arguments.tail), m * n * tiles.z,
            m * n, width * length, width, breadth - (stripes - 1) * width, m,
            int(length), int(stripes - 1)};
  }

  // The clusters lie along y, as many as can run at once.
  template <class Shape, class Tile, class Cluster>
  static dim3 get_grid_shape(Params const& params, Shape, Tile, Cluster cluster, cutlass::KernelHardwareInfo hardware, Arguments) {
    unsigned clusters = cute::min(params.count, uint64_t(hardware.sm_count));
    return Stock::Params::get_grid_shape(dim3(kClusterM, kClusterN, clusters), cutlass::gemm::to_gemm_coord(cluster), hardware, 1,
                                         RasterOrderOptions::AlongN);
  }
  template <class, class, class... Any> static size_t get_workspace_size(Any const&...) { return 0; }
#endif
  CUTLASS_HOST_DEVICE static bool can_implement(Arguments const& arguments) { return arguments.max_swizzle_size > 0; }
  CUTLASS_DEVICE static bool requires_separate_reduction(Params const&) { return false; }
  CUTLASS_DEVICE static bool compute_epilogue(WorkTileInfo const&, Params const&) { return true; }
  template <class... Any> CUTLASS_DEVICE static void fixup(Any const&...) {}

  Params const& params;
  uint64_t index;

  CUTLASS_DEVICE explicit StripeScheduler(Params const& params) : params(params), index(blockIdx.y / kClusterN) {}

  CUTLASS_DEVICE static WorkTileInfo work(int m, int n, int batch) {
    return {m * kClusterM + int(blockIdx.x % kClusterM), n * kClusterN + int(blockIdx.y % kClusterN), batch, true};
  }

  CUTLASS_DEVICE WorkTileInfo get_current_work() const {
    if (index >= params.count) return WorkTileInfo::invalid_work_tile();
    uint64_t in_batch, in_stripe, in_line;
    if (index >= params.striped) {
      int n = params.down.divmod(in_line, index);
      return work(in_line, n, 0);
    }
    int batch = params.batch.divmod(in_batch, index), stripe = params.stripe.divmod(in_stripe, in_batch);
    int along = (stripe == params.last_stripe ? params.last_width : params.width).divmod(in_line, in_stripe);
    int across = stripe * int(params.width.divisor) + int(in_line);
    if (stripe % 2) along = params.length - 1 - along;  // What the stripe before read last is still in L2.
    return params.raster_order_ == RasterOrder::AlongM ? work(along, across, batch) : work(across, along, batch);
  }
  template <class Cluster> CUTLASS_DEVICE WorkTileInfo initial_work_tile_info(Cluster) const { return get_current_work(); }

  // The tiles are dealt out in turn. elastic_3x.hpp relies on that.
  CUTLASS_DEVICE uint64_t after(uint32_t waves) const { return index + waves * (gridDim.y / kClusterN); }
  CUTLASS_DEVICE bool is_last_tile(WorkTileInfo const&, uint32_t waves = 1) const { return after(waves) >= params.count; }
  CUTLASS_DEVICE void advance_to_next_work(uint32_t waves = 1) { index = after(waves); }
  template <class... Any> CUTLASS_DEVICE auto fetch_next_work(Any const&...) {
    advance_to_next_work();
    return cute::make_tuple(get_current_work(), true);
  }
};

struct Stripes {};

}  // namespace cutlass_ops::gemm_3x

template <class Tile, class Cluster, uint32_t kStages>
struct cutlass::gemm::kernel::detail::TileSchedulerSelector<cutlass_ops::gemm_3x::Stripes, cutlass::arch::Sm90, Tile, Cluster, kStages> {
  using Scheduler = cutlass_ops::gemm_3x::StripeScheduler<cute::size<0>(Cluster{}), cute::size<1>(Cluster{})>;
};
