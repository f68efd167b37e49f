// Matrices that pass through shared memory by TMA, a subtile at a time, and the visitor nodes for them.
#pragma once
#include "cutlass_ops/boxes_3x.hpp"

namespace cutlass_ops::gemm_3x {

template <class TileMap> struct Subtiles {
  static constexpr int kWidth = 4 * TileMap::kColumns, kFragment = TileMap::kRows * TileMap::kColumns;
  static constexpr int kDown = TileMap::kTileM / TileMap::kSubtileM, kAcross = TileMap::kTileN / kWidth;
  static constexpr int kLoadStages = cute::min(kDown * kAcross, 4), kStoreStages = cute::min(kDown * kAcross, 2);

  static constexpr int kBoxColumns = TileMap::kGranule ? TileMap::kGranule : kWidth;

  struct Place {
    int row, column, batch, width;
  };
  // From the arguments of a callback.
  template <class Context> CUTLASS_DEVICE static Place place(Context const& context) {
    auto const& tile = context.tile_coord_mnkl;
    int width = cute::get<1>(context.tile_shape_mnk);
    return {cute::get<0>(tile) * TileMap::kTileM, TileMap::first_column(context), cute::get<3>(tile), width};
  }
};

// In shared memory a subtile is a row of boxes along the matrix's contiguous axis.
template <class TileMap, class Element, class Layout> struct Staging : Subtiles<TileMap> {
  using Base = Subtiles<TileMap>;
  using Stride = cutlass::gemm::TagToStrideC_t<Layout>;
  using Values = cutlass::Array<Element, Base::kFragment>;
  static constexpr bool kByRows = cute::is_same_v<Layout, cutlass::layout::RowMajor>;
  static constexpr int kAlong = kByRows ? Base::kWidth : TileMap::kSubtileM;
  static constexpr int kLines = kByRows ? TileMap::kSubtileM : Base::kWidth, kBytes = kAlong * kLines * sizeof(Element);
  static constexpr int kLine = cute::min(kByRows ? Base::kBoxColumns : kAlong, int(128 / sizeof(Element)));
  static constexpr int kLineBytes = kLine * sizeof(Element), kBoxLines = kByRows ? kLines : Base::kBoxColumns;

#ifndef __CUDACC_RTC__
  template <class Shape> static void encode(cute::TmaDescriptor& descriptor, void const* data, Shape shape, Stride stride) {
    auto [m, n, k, batches] = shape;
    encode_boxes<cute::uint_byte_t<sizeof(Element)>, kLineBytes>(
        descriptor, data, {kByRows ? n : m, kByRows ? m : n, batches}, {cute::get<!kByRows>(stride), cute::get<2>(stride)}, kBoxLines);
  }
#endif

  CUTLASS_DEVICE static char* at(char* buffer, unsigned row, unsigned column) {
    unsigned along = kByRows ? column : row, line = kByRows ? row : column;
    return buffer + swizzled<kLineBytes>(((along / kLine * kLines + line) * kLine + along % kLine) * sizeof(Element));
  }

  // Between a thread's fragment and shared memory.
  template <bool kWrites> CUTLASS_DEVICE static void move(char* buffer, Values& values, unsigned thread) {
    if constexpr (sizeof(Element) == 2) {
      // These instructions move four squares of 8, and take from each lane the address of one of their lines.
      using Store = cute::conditional_t<kByRows, cute::SM90_U32x4_STSM_N, cute::SM90_U16x8_STSM_T>;
      using Load = cute::conditional_t<kByRows, cute::SM75_U32x4_LDSM_N, cute::SM75_U16x8_LDSM_T>;
      auto* words = reinterpret_cast<uint32_t*>(&values);
      unsigned row = thread / 32 * 16 + (thread & 8) + (kByRows ? thread % 8 : 0);
      unsigned column = (thread & 16) / 2 + (kByRows ? 0 : thread % 8);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Base::kWidth / 4; i += 4) {
        auto& line = *reinterpret_cast<cute::uint128_t*>(at(buffer, row, column + 4 * i));
        if constexpr (kWrites) Store::copy(words[i], words[i + 1], words[i + 2], words[i + 3], line);
        else Load::copy(line, words[i], words[i + 1], words[i + 2], words[i + 3]);
      }
    } else {
      constexpr int kRun = kByRows ? 2 : 1;
      using Run = cute::uint_byte_t<sizeof(Element) * kRun>;
      Corner corner = TileMap::corner(thread, 0, 0);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < TileMap::kRows; ++i) {
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < TileMap::kColumns; j += kRun) {
          auto* shared = reinterpret_cast<Run*>(at(buffer, corner.row + TileMap::row(i), corner.column + TileMap::column(j)));
          char* own = reinterpret_cast<char*>(&values) + TileMap::slot(i, j) * sizeof(Element);
          Run run;
          if constexpr (kWrites) memcpy(&run, own, sizeof(run)), *shared = run;
          else run = *shared, memcpy(own, &run, sizeof(run));
        }
      }
    }
  }

  // Between shared and global memory. A load is counted on `barrier`, and a store has none.
  template <bool kStores>
  CUTLASS_DEVICE static void transfer(void const* descriptor, char* buffer, typename Base::Place tile, int m, int n,
                                      uint64_t* barrier = nullptr) {
    constexpr uint64_t kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    CUTLASS_PRAGMA_UNROLL
    for (int line = 0; line < kLines; line += kBoxLines) {
      CUTLASS_PRAGMA_UNROLL
      for (int along = 0; along < kAlong; along += kLine) {
        int row = m * TileMap::kSubtileM + (kByRows ? line : along), column = n * Base::kWidth + (kByRows ? along : line);
        if (column >= tile.width) return;
        char* box = buffer + (along * kLines + line * kLine) * sizeof(Element);
        int x = kByRows ? tile.column + column : tile.row + row, y = kByRows ? tile.row + row : tile.column + column;
        if constexpr (kStores) {
          cute::SM90_TMA_STORE_3D::copy(descriptor, box, x, y, tile.batch);
        } else {
          cutlass::arch::ClusterTransactionBarrier::expect_transaction(barrier, kBoxLines * kLineBytes);
          cute::SM90_TMA_LOAD_3D::copy(descriptor, barrier, kHint, box, x, y, tile.batch);
        }
      }
    }
  }
};

template <int kStages, int kBytes> struct alignas(1024) Buffers {
  char stages[kStages][kBytes];
};

template <class Matrix, int kStages>
struct TmaOp : ConsumerOp<cute::TmaDescriptor, Buffers<kStages, Matrix::kBytes>> {
  using ConsumerOp<cute::TmaDescriptor, Buffers<kStages, Matrix::kBytes>>::ConsumerOp;
  struct Arguments {
    void const* ptr_aux;
    typename Matrix::Stride dAux;
  };
  template <class Shape> static bool can_implement(Shape const&, Arguments const&) { return true; }
  template <class Shape> static size_t get_workspace_size(Shape const&, Arguments const&) { return 0; }
#ifndef __CUDACC_RTC__
  template <class Shape> static cute::TmaDescriptor to_underlying_arguments(Shape const& shape, Arguments const& a, void*) {
    cute::TmaDescriptor descriptor;
    Matrix::encode(descriptor, a.ptr_aux, shape, a.dAux);
    return descriptor;
  }
#endif

  // The collective gives each callback the stage to use.
  template <class Defaults> struct Access : Defaults {
    cute::TmaDescriptor const* descriptor;
    Buffers<kStages, Matrix::kBytes>* buffers;
    typename Matrix::Place tile;
    int thread;
    typename Matrix::Values values;
  };
  template <class Callbacks, class Context> CUTLASS_DEVICE Callbacks access(Context const& context) {
    return {{{}, this->params, this->storage, Matrix::place(context), context.thread_idx}};
  }
};

// Any input but C that TMA can address.
template <class TileMap, class Element, class Layout, class Matrix = Staging<TileMap, Element, Layout>>
struct TmaLoad : TmaOp<Matrix, Matrix::kLoadStages> {
  using Base = TmaOp<Matrix, Matrix::kLoadStages>;
  using Base::Base;
  CUTLASS_DEVICE bool is_producer_load_needed() const { return true; }

  struct Producer : Base::template Access<fusion::detail::EmptyProducerLoadCallbacks> {
    CUTLASS_DEVICE void step(uint64_t* barrier, int m, int n, int stage, bool is_elected) {
      if (is_elected) Matrix::template transfer<false>(this->descriptor, this->buffers->stages[stage], this->tile, m, n, barrier);
    }
  };
  struct Consumer : Base::template Access<NoCallbacks> {
    CUTLASS_DEVICE void previsit(int, int, int stage, bool) {
      Matrix::template move<false>(this->buffers->stages[stage], this->values, this->thread);
    }
    template <class Accumulators> CUTLASS_DEVICE typename Matrix::Values visit(Accumulators const&, int, int, int) {
      return this->values;
    }
  };
  template <class Context> CUTLASS_DEVICE Producer get_producer_load_callbacks(Context const& context) {
    return this->template access<Producer>(context);
  }
  template <bool, class Context> CUTLASS_DEVICE Consumer get_consumer_store_callbacks(Context const& context) {
    return this->template access<Consumer>(context);
  }
};

// Any output but D that TMA can address.
template <class TileMap, class Element, class Layout, class Matrix = Staging<TileMap, Element, Layout>>
struct TmaStore : TmaOp<Matrix, Matrix::kStoreStages>, Narrowing<Element> {
  using Base = TmaOp<Matrix, Matrix::kStoreStages>;
  using Base::Base;

  struct Consumer : Base::template Access<NoCallbacks> {
    template <class Accumulators>
    CUTLASS_DEVICE Nothing visit(Accumulators const&, int, int, int, typename Matrix::Values const& values) {
      this->values = values;
      return {};
    }
    CUTLASS_DEVICE void postreduce(int, int, int stage, bool) {
      Matrix::template move<true>(this->buffers->stages[stage], this->values, this->thread);
    }
    CUTLASS_DEVICE void tma_store(int m, int n, int stage, bool) {
      Matrix::template transfer<true>(this->descriptor, this->buffers->stages[stage], this->tile, m, n);
    }
  };
  template <bool, class Context> CUTLASS_DEVICE Consumer get_consumer_store_callbacks(Context const& context) {
    return this->template access<Consumer>(context);
  }
};

}  // namespace cutlass_ops::gemm_3x
