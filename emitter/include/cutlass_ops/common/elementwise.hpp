// A formula over tensors of any rank and strides. A thread takes a few consecutive elements of the last axis at a time.
//
// If an operand is contiguous along the axis before that, a block takes a square tile of the two, and that operand
// crosses through shared memory.
#pragma once
#include "cutlass_ops/common/elements.hpp"

namespace cutlass_ops::elementwise {

// A step is one thread's vector, or one block's tile.
template <int kRank> struct Space {
  int64_t steps, rows, columns;
  Divisor along[kRank - 1];  // the steps along each axis but the first
};

template <class Element, int kRank> struct Tensor {
  Element* data;
  int64_t strides[kRank];
};
template <int kRank> struct Counter {
  int64_t first;
  int64_t strides[kRank];
};

// How a tensor's elements lie along the last axis.
enum Pattern { kPacked, kRepeated, kStrided, kCrossing };

constexpr int kSide = 64;

template <int kAxes, int kElements, int kSteps, int kBlock, bool kHasShortVectors> struct WalkOf {
  static constexpr int kRank = kAxes, kVector = kElements, kUnroll = kSteps, kThreads = kBlock;
  static constexpr int kAcross = kSide / kVector, kTileSteps = kSide * kAcross / kThreads;

  struct Site {
    int64_t at[kRank];
    int count;  // of the vector's elements that exist
    int y, x;   // in the tile

    CUTLASS_OPS_DEVICE bool is_whole() const { return !kHasShortVectors || count == kVector; }
    template <int kUnit> CUTLASS_OPS_DEVICE int64_t offset(int64_t const (&strides)[kRank]) const {
      int64_t sum = 0;
#pragma unroll
      for (int axis = 0; axis < kRank; ++axis) sum += axis == kUnit ? at[axis] : at[axis] * strides[axis];
      return sum;
    }
  };

  CUTLASS_OPS_DEVICE static Site locate(Space<kRank> const& space, int64_t step, int height, int width) {
    Site site{};
#pragma unroll
    for (int axis = kRank - 1; axis > 0; --axis) {
      int64_t rest = space.along[axis - 1].quotient(step);
      site.at[axis] = step - rest * space.along[axis - 1].value;
      step = rest;
    }
    site.at[0] = step;
    site.at[kRank - 2] *= height;
    site.at[kRank - 1] *= width;
    site.count = min(space.columns - site.at[kRank - 1], int64_t(kVector));
    return site;
  }

  // This thread's vector in one of the steps over a tile. It runs along the columns, or else down the rows.
  template <bool kDown> CUTLASS_OPS_DEVICE static Site in_tile(Space<kRank> const& space, Site site, int step) {
    int index = step * kThreads + threadIdx.x, line = index / kAcross, place = index % kAcross * kVector;
    site.y = kDown ? place : line, site.x = kDown ? line : place;
    int64_t down = space.rows - (site.at[kRank - 2] += site.y), across = space.columns - (site.at[kRank - 1] += site.x);
    site.count = down <= 0 || across <= 0 ? 0 : min(kDown ? down : across, int64_t(kVector));
    return site;
  }

  // Every step is loaded before the first is stored, so that more bytes are in flight.
  template <class Formula, class... Operands>
  CUTLASS_OPS_DEVICE static void vectors(Space<kRank> const& space, Formula formula, Operands... operands) {
    int64_t first = int64_t(blockIdx.x) * (kThreads * kUnroll) + threadIdx.x;
    Site sites[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      sites[i] = locate(space, min(first + i * kThreads, space.steps - 1), 1, kVector);
      (operands.load(i, sites[i]), ...);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (first + i * kThreads < space.steps) finish(i, sites[i], formula, operands...);
    }
  }

  template <class Formula, class... Operands>
  CUTLASS_OPS_DEVICE static void tiles(Space<kRank> const& space, Formula formula, Operands... operands) {
    Site corner = locate(space, blockIdx.x, kSide, kSide);
    (operands.enter(space, corner), ...);
    __syncthreads();
#pragma unroll kUnroll
    for (int step = 0; step < kTileSteps; ++step) {
      Site site = in_tile<false>(space, corner, step);
      if (site.count == 0) continue;
      (operands.load(0, site), ...);
      finish(0, site, formula, operands...);
    }
    (operands.leave(space, corner), ...);
  }

  template <class Formula, class... Operands>
  CUTLASS_OPS_DEVICE static void finish(int i, Site const& site, Formula formula, Operands&... operands) {
#pragma unroll
    for (int j = 0; j < kVector; ++j) formula(operands.at(i, j)...);
    (operands.store(site), ...);
  }
};

struct Operand {
  template <class... Unused> CUTLASS_OPS_DEVICE void enter(Unused const&...) {}
  template <class... Unused> CUTLASS_OPS_DEVICE void load(Unused const&...) {}
  template <class... Unused> CUTLASS_OPS_DEVICE void store(Unused const&...) {}
  template <class... Unused> CUTLASS_OPS_DEVICE void leave(Unused const&...) {}
};

template <class Value> struct Number : Operand {
  Value value;

  CUTLASS_OPS_DEVICE Value at(int, int) const { return value; }
};

template <class Walk> struct Index : Operand {
  Counter<Walk::kRank> const& counter;
  int64_t firsts[Walk::kUnroll];

  CUTLASS_OPS_DEVICE void load(int i, typename Walk::Site const& site) {
    firsts[i] = counter.first + site.template offset<-1>(counter.strides);
  }
  CUTLASS_OPS_DEVICE int64_t at(int i, int j) const { return firsts[i] + j * counter.strides[Walk::kRank - 1]; }
};

// kNumber gives each tensor shared memory of its own.
template <class Walk, class Element, Pattern kPattern, int kNumber> struct Memory : Operand {
  static constexpr int kRank = Walk::kRank, kVector = Walk::kVector;
  static constexpr int kUnit = kPattern == kPacked ? kRank - 1 : kPattern == kCrossing ? kRank - 2 : -1;
  using Site = typename Walk::Site;
  using Elements = Pack<Element, kVector>;
  using Type = Element;
  using Word = typename Elements::Word;

  Tensor<Element, kRank> const& tensor;

  CUTLASS_OPS_DEVICE Element* address(Site const& site) const { return tensor.data + site.template offset<kUnit>(tensor.strides); }
  CUTLASS_OPS_DEVICE int64_t stride() const { return kUnit < 0 ? tensor.strides[kRank - 1] : 1; }

  CUTLASS_OPS_DEVICE Elements read(Site const& site) const {
    Elements pack{};
    if (kUnit >= 0 && site.is_whole()) {
      pack.word = *reinterpret_cast<Word const*>(address(site));
    } else {
#pragma unroll
      for (int j = 0; j < (kPattern == kRepeated ? 1 : kVector); ++j) {
        if (site.is_whole() || j < site.count) pack.elements[j] = address(site)[j * stride()];
      }
    }
    return pack;
  }

  CUTLASS_OPS_DEVICE void write(Site const& site, Elements const& pack) const {
    if (kUnit >= 0 && site.is_whole()) {
      store_whole(reinterpret_cast<Word*>(address(site)), pack.word);
    } else {
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        if (site.is_whole() || j < site.count) address(site)[j * stride()] = pack.elements[j];
      }
    }
  }

  // The tile is stored by columns. Their vectors are permuted, so that walking along a row also meets every bank.
  CUTLASS_OPS_DEVICE static Elements& shared(int y, int x) {
    __shared__ Elements tile[kSide][Walk::kAcross];
    return tile[x][(y / kVector) ^ (x / kVector)];
  }
};

template <class Walk, class Element, Pattern kPattern, int kNumber> struct Load : Memory<Walk, Element, kPattern, kNumber> {
  using Site = typename Walk::Site;
  using Elements = Pack<Element, Walk::kVector>;
  Elements packs[Walk::kUnroll];

  CUTLASS_OPS_DEVICE void enter(Space<Walk::kRank> const& space, Site const& corner) {
    if constexpr (kPattern == kCrossing) {
      Elements lines[Walk::kTileSteps] = {};
#pragma unroll
      for (int step = 0; step < Walk::kTileSteps; ++step) {
        Site site = Walk::template in_tile<true>(space, corner, step);
        if (site.count > 0) lines[step] = this->read(site);
      }
#pragma unroll
      for (int step = 0; step < Walk::kTileSteps; ++step) {
        Site site = Walk::template in_tile<true>(space, corner, step);
        this->shared(site.y, site.x).word = lines[step].word;
      }
    }
  }

  CUTLASS_OPS_DEVICE void load(int i, Site const& site) {
    if constexpr (kPattern == kCrossing) {
#pragma unroll
      for (int j = 0; j < Walk::kVector; ++j) {
        packs[i].elements[j] = this->shared(site.y, site.x + j).elements[site.y % Walk::kVector];
      }
    } else {
      packs[i] = this->read(site);
    }
  }
  CUTLASS_OPS_DEVICE Element at(int i, int j) const { return packs[i].elements[kPattern == kRepeated ? 0 : j]; }
};

template <class Walk, class Element, Pattern kPattern, int kNumber, class Value>
struct Store : Memory<Walk, Element, kPattern, kNumber> {
  using Site = typename Walk::Site;
  Value values[Walk::kVector];

  CUTLASS_OPS_DEVICE Value& at(int, int j) { return values[j]; }

  CUTLASS_OPS_DEVICE void store(Site const& site) {
    Pack<Element, Walk::kVector> pack;
    pack.assign(values);
    if constexpr (kPattern == kCrossing) {
#pragma unroll
      for (int j = 0; j < Walk::kVector; ++j) {
        this->shared(site.y, site.x + j).elements[site.y % Walk::kVector] = pack.elements[j];
      }
    } else {
      this->write(site, pack);
    }
  }

  CUTLASS_OPS_DEVICE void leave(Space<Walk::kRank> const& space, Site const& corner) {
    if constexpr (kPattern == kCrossing) {
      __syncthreads();
#pragma unroll
      for (int step = 0; step < Walk::kTileSteps; ++step) {
        Site site = Walk::template in_tile<true>(space, corner, step);
        if (site.count > 0) this->write(site, this->shared(site.y, site.x));
      }
    }
  }
};

}  // namespace cutlass_ops::elementwise
